#pragma once

#include <atomic>
#include <memory>

#include "base/fd.hpp"
#include "pmd/rail.hpp"
#include "rings/eal_memory.hpp"
#include "verbs/device.hpp"

namespace railyard::ib {

// A queue pair that fails completes every work request, signalled or not, and a completion queue
// that overruns is ruined. Rather than size it for all send queues being full, each lane owns a few
// entries and borrows the rest from its port.

/// The most work requests that a lane has outstanding, besides its drain marker.
inline constexpr unsigned send_queue_depth = 255;
inline constexpr unsigned own_entries = 16;
inline constexpr unsigned shared_entries = 4096;

/// Lets any thread tell a port's worker to look over its lanes.
class Bell : Immovable {
 public:
  Bell();

  void ring();
  [[nodiscard]] bool rung() const { return rung_.load(std::memory_order_relaxed); }
  /// What was done before `ring` is visible after this.
  void answer() { rung_.exchange(false); }

  [[nodiscard]] int fd() const { return signal_.get(); }
  /// Makes `fd` unreadable until the next `ring`.
  void clear_fd() const;

 private:
  std::atomic<bool> rung_ = false;
  Fd signal_;
};

/// The device's side of a port. Its queue pairs share it, so it lasts until they have all gone.
struct Queues : Immovable {
  static Result<std::shared_ptr<Queues>> create(std::shared_ptr<verbs::Device> device,
                                                const pmd::PortSpec& spec, unsigned max_lanes);

  /// Receive buffers come first, then send buffers.
  [[nodiscard]] ibv_sge buffer(unsigned index) const;

  std::shared_ptr<verbs::Device> device;
  unsigned receive_buffers = 0;
  unsigned send_buffers = 0;
  unsigned max_lanes = 0;
  EalMemory memory;
  verbs::MemoryRegion region;
  verbs::CompletionChannel channel;
  verbs::CompletionQueue completions;
  verbs::SharedReceiveQueue receives;
  Bell bell;
  /// Readable when `channel` or `bell` is.
  Fd epoll;
  std::atomic<unsigned> lanes = 0;
};

/// An RC queue pair, and its share of the completion queue.
class QueuePair : Immovable {
 public:
  static Result<std::unique_ptr<QueuePair>> create(std::shared_ptr<Queues> queues);
  QueuePair(std::shared_ptr<Queues> queues, verbs::QueuePair pair, unsigned inline_size);
  ~QueuePair();

  [[nodiscard]] ibv_qp* get() const { return pair_.get(); }
  [[nodiscard]] Queues& queues() const { return *queues_; }
  [[nodiscard]] unsigned inline_size() const { return inline_size_; }

 private:
  std::shared_ptr<Queues> queues_;
  verbs::QueuePair pair_;
  unsigned inline_size_;
};

}  // namespace railyard::ib
