#pragma once

// The data half of the driver contract, part one: a lane. docs/drivers.md explains the whole.

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>

#include <railyard/result.hpp>

#include "base/immovable.hpp"
#include "pmd/remote_memory.hpp"

namespace railyard::pmd {

/// From this size on, a payload is worth a call to `Lane::copy_in`.
inline constexpr std::size_t long_payload_size = 1024;

class SameHost;
class Tails;

/// Fixed once the lane is connected. The optional parts that it names live as long as the lane.
struct Capabilities {
  /// The longest frame. Both ends agree on it.
  std::size_t frame_size = 0;
  /// The longest tail that can follow a frame; 0 if the lane has no tails.
  std::size_t tail_size = 0;
  Tails* tails = nullptr;
  /// Not 0 if the network drops what it cannot carry, so that the sender must hold itself back.
  /// A longer frame than this travels as several packets, and is lost with any of them.
  std::size_t packet_size = 0;
  bool ordered = false;
  bool lossless = false;
  /// Whether it waits twice as long after each loss, so that congestion can silence it for seconds.
  bool backs_off = false;
  /// Whether it can fail only with its peer. Then frames need not be kept for replay.
  bool durable = false;
  /// Whether the link checks its bytes from end to end. If not, frames always carry a checksum.
  bool checked = false;
  /// Whether it was given `LaneKeys`, and uses them. Then its user sees only what the peer sent.
  bool encrypted = false;
  /// Whether `read` and `write` can ever work. Each `RemoteMemory` has the last word.
  bool reads = false;
  bool writes = false;
  /// A put of fewer bytes is quicker in frames.
  std::size_t shortest_write = 0;
  /// Null unless the lane shares memory with a peer on this host.
  SameHost* same_host = nullptr;
};

/// What a lane tells its user, always from inside `Port::poll`. The user may call the lane from
/// any of these.
class LaneUser : Immovable {
 public:
  /// `frame` is aligned to 8 bytes and valid during the call. It may lie in memory that the peer
  /// can still change, so read each field once.
  virtual void on_frame(Bytes frame) = 0;
  /// A batch that `read` or `write` posted has completed. Batches complete in any order. What was
  /// written has reached the peer's memory, which a NIC's acknowledgement alone need not mean.
  virtual void on_copied(std::uint64_t cookie) = 0;
  /// The last call, made exactly once: after `Lane::close`, or when the lane has failed or the
  /// peer has closed it. Posted batches are abandoned, and neither the lane nor the peer will touch
  /// local memory again, save for pages that the peer has mapped. The port then destroys the lane.
  virtual void on_closed(const Error& reason) = 0;
  /// An encrypted lane has dropped a record that was altered, repeated or cut short.
  virtual void on_rejected_record() {}

 protected:
  LaneUser() = default;
  ~LaneUser() = default;
};

enum class Flush : bool { later, now };

/// One path between two workers. The slow path builds it; from `Port::attach` on, only the port's
/// worker uses it. No call blocks, allocates in steady state, or calls the user back, and none
/// keeps a pointer that it was given, except a posted copy.
class Lane : Immovable {
 public:
  virtual ~Lane() = default;

  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }

  /// Room, aligned to 8 bytes, in which to build the next frame; null if there is none now, or the
  /// lane is closing. `size` is from 1 to `frame_size`. A claim that is not committed has no
  /// effect. When room returns, the port counts that as work and wakes for it.
  std::byte* claim(std::size_t size) { return is_ready_for(size) ? ready_ : make_room(size); }
  /// Whether `claim` would succeed without a call into the driver.
  [[nodiscard]] bool is_ready_for(std::size_t size) const {
    return ready_end_ - ready_ >= static_cast<std::ptrdiff_t>(size);
  }
  /// Copies a payload of at least `long_payload_size` bytes into the last claim.
  virtual void copy_in(std::byte* to, Bytes payload) {
    std::memcpy(to, payload.data(), payload.size());
  }
  /// Sends the first `size` bytes (at least 1) of the last claim. With `Flush::later` the driver
  /// may hold the frame back until `flush`, to share a system call or a doorbell.
  virtual void commit(std::size_t size, Flush flush) = 0;
  virtual void flush() = 0;

  /// The peer may now have this many frames on their way, beyond the few that every peer may. A
  /// driver that posts its receives can make room before they come.
  virtual void expect_frames(unsigned /*count*/) {}

  // One-sided copies.

  /// Describes local memory to the peer. Nothing, if the peer cannot reach it this way.
  virtual std::optional<RemoteMemory> expose(const LocalMemory& /*memory*/) { return {}; }
  /// Makes usable what the peer exposed. Each exposure of `shared_file` memory must be imported,
  /// in order.
  virtual std::optional<Import> import(const RemoteMemory& /*memory*/, std::size_t /*size*/) {
    return {};
  }
  /// Each takes all of up to `max_copies` copies, of 1 to `max_copy_size` bytes each, or none.
  virtual CopyState read(std::span<const Copy> /*copies*/, std::uint64_t /*cookie*/) {
    return CopyState::refused;
  }
  virtual CopyState write(std::span<const Copy> /*copies*/, std::uint64_t /*cookie*/) {
    return CopyState::refused;
  }
  /// Once it has closed with `mapping_failed` (local memory), `bad_key`, or `rejected` (the peer's
  /// NIC failed a request): the cookie of the batch at fault. Nothing means the oldest, as on a NIC
  /// that works in order.
  [[nodiscard]] virtual std::optional<std::uint64_t> batch_at_fault() const { return {}; }
  /// Null if the lane exposes nothing.
  virtual std::shared_ptr<Gate> gate() { return {}; }

  /// Whether the driver has retried in vain, for longer than congestion or a pause explains. If the
  /// lane `backs_off`, two retries are enough, and its path is then checked by other means. Asked
  /// only of a lane that has been silent for a while, so it may make a system call.
  virtual bool is_cut() { return false; }

  /// Fences the lane: no frame is given to the user after this, and `on_closed` follows without
  /// waiting for the peer. Frames still on their way may be lost. Calling it again does nothing.
  virtual void close() = 0;
  /// `close` may wait out a pause of the link, to spare lanes that share a queue pair. This does
  /// not, also if it follows `close`.
  virtual void abort() { close(); }

 protected:
  explicit Lane(const Capabilities& capabilities) : capabilities_(capabilities) {}

  /// `claim`, when the ready room is too short.
  virtual std::byte* make_room(std::size_t size) = 0;

  // A driver that knows where its next frame goes keeps that room here, so that a send is one call
  // into it. `ready_` may pass `ready_end_`. The room must be empty while a claim would fail.
  std::byte* ready_ = nullptr;
  std::byte* ready_end_ = nullptr;

 private:
  Capabilities capabilities_;
};

}  // namespace railyard::pmd
