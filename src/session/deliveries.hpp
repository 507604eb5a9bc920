#pragma once

#include "session/op.hpp"
#include "session/parcels.hpp"
#include "session/paths.hpp"
#include "session/shared_range.hpp"

namespace railyard {

struct TargetJob;

/// Bytes on their way into device memory: from a bounce buffer, or from a peer's device.
struct Delivery : Parcel {
  std::size_t size = 0;
  DeviceLease bounce;
  std::shared_ptr<SharedRange> shared;
  std::uint64_t shared_offset = 0;
  LaneId lane = 0;
  std::uint64_t stamp = 0;  ///< stands while `shared` may be read

  // A put's place is looked up only when its copy starts, since its key may be revoked until then.
  TargetJob* job = nullptr;
  KeyName key{};
  std::uint64_t offset = 0;

  // A get's.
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

/// Copies what a session receives into device memory, in order and without waiting. Each delivery
/// is paid for by credits until it ends, or counted by the initiator, which bounds them.
class Deliveries : Immovable {
 public:
  /// The most that one delivery from a peer's device moves.
  static constexpr std::size_t longest_shared = 64 * mib;

  Deliveries(SessionCore& session, const Paths& paths) : session_(session), paths_(paths) {}

  [[nodiscard]] bool idle() const { return due_.empty() && copying_.empty(); }
  [[nodiscard]] std::size_t count() const { return count_; }

  /// Where a frame's bytes land instead of `place`.
  Result<DeviceLease> take_bounce(const DevicePlace& place, std::size_t size);
  /// It waits until `start`, which may be when its frame's turn comes. Null, with the session
  /// aborted, if the system is out of memory.
  Delivery* add(std::size_t size);
  void start(Delivery& delivery) { due_.push_back(delivery); }
  void drop(Delivery& delivery);

  /// Ends those that have been copied, and starts more.
  void pump();
  /// On return the operation's buffers are left alone.
  void abandon(const Op& op);
  void clear();

 private:
  /// What a session needs only while it has deliveries.
  struct Engine {
    Bounces bounces;
    CopyBatch batch;
    CopyLine line;
  };

  Engine& engine();
  [[nodiscard]] bool stands(const Delivery& delivery) const;
  void locate(Delivery& delivery, const KeyTable::Reader& keys);
  void wipe_if_late(Delivery& delivery);
  void end_copied();
  bool start_batch();
  void end(Delivery& delivery);

  SessionCore& session_;
  const Paths& paths_;
  Parcels<Delivery> waiting_;
  Parcels<Delivery> due_;
  Parcels<Delivery> copying_;
  std::size_t count_ = 0;
  std::unique_ptr<Engine> engine_;  ///< last, so that its copies end before their buffers go
};

}  // namespace railyard
