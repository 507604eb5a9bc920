#pragma once

#include <memory>
#include <vector>

#include "memory/borrower.hpp"
#include "session/deliveries.hpp"
#include "session/link.hpp"
#include "session/read_ahead.hpp"

namespace railyard {

struct TargetJob
    : Parcel {  // `bytes` is what is left of the request's pieces, or the key to look up
  wire::Kind kind = wire::Kind::put;
  std::uint64_t operation = 0;
  std::uint64_t lane = 0;
  unsigned credits = 0;
  unsigned deliveries = 0;  ///< that have yet to end
  bool last = false;
  bool began = false;
  bool resend = false;
  bool stale = false;
  std::optional<Errc> refusal;
  std::size_t offset = 0;  ///< into the first piece
};

/// Serves the peer's puts, gets and key look-ups, in order. A request keeps its credits until it
/// has been answered, which bounds the queue. Keys are checked again for each slice that is moved.
class Target : Immovable {
 public:
  Target(SessionCore& session, Link& link) : session_(session), link_(link) {}

  [[nodiscard]] bool idle() const { return jobs_.empty() && recall_groups_ == 0; }

  /// `get`, `put_from`, `put_shared` or `look_up`.
  void on_request(const Arrival& arrival);
  /// A `put` frame has landed, or failed to.
  void on_put(const Landing& landing, bool last, unsigned credits);
  void on_recalled();
  /// Answers what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();
  /// The last lane has closed, so the peer can reach nothing any more.
  void on_all_fenced();
  void clear() {
    ahead_.reset();
    jobs_.clear();
  }

  static void on_delivered(const Delivery& delivery);
  /// Lets the peer, which is on this host, read a key's device memory until it is recalled.
  std::optional<wire::Share> share(Path& path, KeyEntry& entry);

 private:
  class LaneBorrower;
  using Job = TargetJob;

  Job* add(wire::Kind kind, Bytes bytes, unsigned credits);
  std::optional<std::size_t> send_piece(Job& job);
  std::size_t read_pieces(Job& job);
  bool answer(Job& job);
  bool send_grant(const wire::LookUp& question);
  void lend(Path& path, KeyEntry& entry);

  // target_devices.cpp.
  Result<Source> stage(const KeyTable::Reader& keys, const ReadAhead::Run& first);
  void on_shared_put(Job& job, Decoder body);
  void deliver(Job& job, const KeyName& key, std::uint64_t offset, Delivery& delivery);
  void note_nic_writes_to(const std::shared_ptr<Device>& device);
  std::optional<Errc> flush_devices();

  SessionCore& session_;
  Link& link_;
  Parcels<Job> jobs_;
  std::unique_ptr<ReadAhead> ahead_;
  std::vector<std::weak_ptr<Device>> to_flush_;

  // One recall is on its way at a time; the next gathers here.
  pmd::GroupMask recall_groups_ = 0;
  std::vector<Confirmation> to_recall_;
  std::optional<std::vector<Confirmation>> recalling_;
};

}  // namespace railyard
