#pragma once

#include <set>
#include <vector>

#include "rma/grants.hpp"

namespace railyard {

/// The memory that this side lets the peer reach one-sided: it answers look-ups with grants, and
/// recalls them when their keys are revoked.
class Exports : Immovable {
 public:
  Exports(Stream& stream, LaneGrants& grants) : stream_(stream), grants_(grants) {}

  [[nodiscard]] bool idle() const { return recall_groups_ == 0 && recall_ids_.empty(); }
  [[nodiscard]] bool awaits_answer() const { return recalling_.has_value(); }
  /// Sends the recall that is due, if there is room.
  void pump();

  /// Returns false if the grant could not be sent yet, and must be tried again before any other.
  bool send_grant(const wire::LookUp& question);
  /// Lets the peer, which is on this host, read a key's device memory until it is recalled.
  std::optional<wire::Share> share(LaneState& lane, KeyEntry& entry);
  /// Makes visible what the peer's NIC has written to devices that need that.
  std::optional<Errc> flush_devices();

  void on_recalled();
  /// The last lane has closed, so the peer can reach nothing any more.
  void on_all_fenced();

 private:
  class LaneImporter;

  /// How far the answer to the oldest look-up has got.
  struct Described {
    std::size_t bytes = 0;
    std::size_t extents = 0;
    bool needs_flush = false;
    bool refused = false;  ///< by the driver
  };

  Result<bool> has_leading_extent(const LaneState& lane, const KeyEntry& entry) const;
  bool send_extents(LaneState& lane, const KeyEntry& entry);
  std::optional<pmd::RemoteMemory> expose(LaneState& lane, const KeyEntry& entry,
                                          const KeyRange& extent);
  void lend(LaneState& lane, KeyEntry& entry);
  void recall(LaneId lane, Recall keys, const Confirmation& confirmation);
  void note_nic_writes_to(const std::shared_ptr<Device>& device);

  Stream& stream_;
  LaneGrants& grants_;
  Described described_;
  std::vector<std::weak_ptr<Device>> to_flush_;
  std::set<std::weak_ptr<Registrations>, std::owner_less<>> to_flush_by_nic_;
  // One recall is on its way at a time; the next gathers here.
  pmd::GroupMask recall_groups_ = 0;
  std::vector<std::uint64_t> recall_ids_;
  std::vector<Confirmation> to_recall_;
  std::optional<std::vector<Confirmation>> recalling_;
};

}  // namespace railyard
