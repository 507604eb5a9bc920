#pragma once

#include "rma/flushes.hpp"
#include "rma/readers.hpp"
#include "rma/slicer.hpp"

namespace railyard {

/// A session's own puts and gets: whose turn it is to issue a slice, what must be issued again, and
/// when each ends.
class Initiator : Immovable {
 public:
  Initiator(Operations& ops, LaneGrants& grants, Exports& exports, DeviceWrites& writes,
            LateWrites& late_writes, Flushes& flushes)
      : stream_(ops.stream()),
        ops_(ops),
        grants_(grants),
        writes_(writes),
        late_writes_(late_writes),
        flushes_(flushes),
        devices_(stream_, grants, exports, writes) {}

  [[nodiscard]] bool idle() const { return transfers_ == 0 && !owes_recalled_; }
  Readers& readers() { return readers_; }
  GpuLanes& gpu_lanes() { return slicer_.gpu_lanes(); }

  template <Transfer::Direction direction>
  bool copy_now(const Range& range) {
    const bool copied = slicer_.copy_now<direction>(range);
    started_since_tick_ = started_since_tick_ || copied;
    return copied;
  }
  void start(Op& op);
  /// The transfer may issue slices.
  void resume(Op& op);
  /// Issues what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();
  /// Says whether a transfer has started since the last tick: one-sided ones need no frames.
  bool on_tick() {
    late_writes_.review();
    return std::exchange(started_since_tick_, false);
  }

  /// Where the remaining bytes of a `get_data` frame go.
  MutableBytes place(DataFrame& frame);
  void on_data(const DataFrame& frame);
  void on_written(const DeviceWrite& write);
  void on_done(const wire::Done& done);
  void on_recall(Decoder& body);
  void on_copied(LaneState& lane, std::uint64_t cookie);

  /// The operation has failed. It ends as soon as the NIC and the peer have let go of its buffers.
  void abandon(Op& op);
  /// Fails the transfers whose local region has been destroyed.
  void fail_lost();
  /// Closes the lanes whose NICs have held on to a failed operation's buffers for too long. That
  /// may be only congestion, so it costs no health.
  void fence(const Op& op);
  /// A NIC that fails a copy is to blame, unless that was to reach a device.
  [[nodiscard]] Error explain(const LaneState& lane, const Error& reason) const;
  /// The lane's posted copies are to be made again. True if a write was among them.
  bool on_lane_closed(const LaneState& lane, const Error& reason);
  void fail_all(const Error& reason);

 private:
  Op* overtaker();
  Step issue(Op& op);
  Op* find(std::uint64_t id);
  void on_readers_gone();
  void settle(Op& op);
  void end(Op& op);

  Stream& stream_;
  Operations& ops_;
  LaneGrants& grants_;
  DeviceWrites& writes_;
  LateWrites& late_writes_;
  Flushes& flushes_;
  DeviceTransfers devices_;
  PostedCopies posted_;
  Slicer slicer_{ops_, grants_, late_writes_, devices_, posted_};
  Readers readers_{stream_.worker(), [this] { on_readers_gone(); }};
  List<Op> held_back_;
  List<Op> issuing_;
  List<Op> transferring_;
  std::size_t transfers_ = 0;
  std::size_t shortest_ = SIZE_MAX;  ///< none in `issuing_` is shorter
  std::size_t overtaken_by_ = 0;     ///< bytes that shorter transfers are ahead of the oldest
  bool started_since_tick_ = false;
  bool owes_recalled_ = false;
};

}  // namespace railyard
