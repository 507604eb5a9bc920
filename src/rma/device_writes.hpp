#pragma once

#include "operations/op.hpp"
#include "rma/shared_range.hpp"
#include "stream/frame_list.hpp"
#include "stream/stream.hpp"

namespace railyard {

struct TargetJob;

/// Bytes on their way into device memory: from a bounce buffer, or from a peer's device.
struct DeviceWrite : FrameBuffer {
  std::size_t size = 0;
  DeviceLease bounce;
  std::shared_ptr<SharedRange> shared;
  std::uint64_t source_offset = 0;
  LaneId lane = 0;
  std::uint64_t stamp = 0;  ///< stands while `shared` may be read

  // A put's place is looked up only when its copy starts, since its key may be revoked until then.
  TargetJob* job = nullptr;
  std::uint64_t operation = 0;
  KeyName key{};
  std::uint64_t offset = 0;

  // A get's destination is known from the start.
  Op* op = nullptr;
  const RegionCore* region = nullptr;
  std::byte* to = nullptr;
  unsigned credits = 0;

  bool unreachable = false;  ///< `shared` cannot be opened for its place
  std::optional<Error> error;
  bool stale = false;
  bool in_batch = false;
  bool ends_batch = false;
};

/// Copies what a session receives into device memory, in order and without waiting. Each write
/// is paid for by credits until it ends, or counted by the initiator, which bounds them.
class DeviceWrites : Immovable {
 public:
  /// The most that one write from a peer's device moves.
  static constexpr std::size_t longest_shared = 64 * mib;

  using OnWritten = Function<void(const DeviceWrite&)>;

  DeviceWrites(Stream& stream, OnWritten on_written)
      : stream_(stream), on_written_(std::move(on_written)) {}

  [[nodiscard]] bool idle() const { return count_ == 0; }
  [[nodiscard]] std::size_t count() const { return count_; }

  /// Where the next bytes of a frame for `range` land: there, or if that is on a device, in a
  /// bounce.
  MutableBytes place(DataFrame& frame, const KeyRange& range);
  /// Adds a blank write. If the system is out of memory, it aborts the session and returns null.
  DeviceWrite* add(std::size_t size);

  /// Ends the writes that have been copied, and starts more.
  void pump();
  /// Once this returns, no write touches the operation's buffers.
  void abandon(const Op& op);
  void clear();

 private:
  /// What a session needs only while it has writes.
  struct Engine {
    BounceAllocator bounces;
    CopyBatch batch;
    CopyQueue queue;
  };

  Engine& engine();
  [[nodiscard]] bool stands(const DeviceWrite& write) const;
  void split(DeviceWrite& write, std::size_t size);
  void locate(DeviceWrite& write, const KeyTable::Reader& keys);
  void wipe_if_late(DeviceWrite& write);
  void end_copied();
  bool start_batch();
  void end(DeviceWrite& write);

  Stream& stream_;
  OnWritten on_written_;
  FrameList<DeviceWrite> due_;
  FrameList<DeviceWrite> copying_;
  std::size_t count_ = 0;
  std::unique_ptr<Engine> engine_;  ///< last, so that its copies end before their buffers go
};

}  // namespace railyard
