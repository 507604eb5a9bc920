#pragma once

#include "rma/device_writes.hpp"
#include "rma/exports.hpp"
#include "rma/read_ahead.hpp"

namespace railyard {

/// A request of the peer's. Its `bytes` are what is left of its pieces, or the key to look up.
struct TargetJob : FrameBuffer {
  wire::Kind kind = wire::Kind::put;
  std::uint64_t operation = 0;
  std::uint64_t lane = 0;
  unsigned credits = 0;
  unsigned device_writes = 0;  ///< that have yet to end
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
  Target(Stream& stream, LaneGrants& grants, Exports& exports, DeviceWrites& writes)
      : stream_(stream), grants_(grants), exports_(exports), writes_(writes) {}

  [[nodiscard]] bool idle() const { return jobs_.empty(); }

  /// Takes a `get`, `put_from`, `put_shared` or `look_up`.
  void on_request(const Arrival& arrival);
  /// Where the next bytes of a `put` frame go.
  MutableBytes place(DataFrame& frame, const KeyTable::Reader& keys);
  /// A `put` frame has landed, or failed to.
  void on_put(const DataFrame& frame);
  static void on_written(const DeviceWrite& write);
  /// Answers what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();
  void clear() {
    ahead_.reset();
    jobs_.clear();
  }

 private:
  using Job = TargetJob;

  Job* add(wire::Kind kind, Bytes bytes, unsigned credits);
  std::optional<std::size_t> send_piece(Job& job);
  std::size_t read_pieces(Job& job);
  bool answer(Job& job);
  Result<Source> stage(const KeyTable::Reader& keys, const ReadAhead::Run& first);
  void on_shared_put(Job& job, Decoder body);
  DeviceWrite* add_write(Job& job, const KeyName& key, std::uint64_t offset, std::size_t size);

  Stream& stream_;
  LaneGrants& grants_;
  Exports& exports_;
  DeviceWrites& writes_;
  FrameList<Job> jobs_;
  std::unique_ptr<ReadAhead> ahead_;
};

}  // namespace railyard
