#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "pmd/rail.hpp"
#include "rings/numa_memory.hpp"
#include "slowpath/inbox.hpp"
#include "verbs/device.hpp"
#include "verbs/waker.hpp"

namespace railyard::verbs {

/// How many buffers a port starts with. Together they pin 776 KiB.
inline constexpr unsigned first_send_buffers = 32;
inline constexpr unsigned first_receive_buffers = 64;

/// Where a queue's buffers come from.
struct BufferSource {
  std::shared_ptr<Device> device;
  int numa_node = -1;
  std::size_t buffer_size = pmd::standard_frame_size;
  // These two may be null if the queue starts with all its buffers.
  std::shared_ptr<Inbox> slow_path{};
  std::shared_ptr<Waker> waker{};
};

/// Owns the registered buffers of one pool, and so must outlive the queues that they are posted to.
/// A registration can take milliseconds, so the pool's worker only asks for more. The slow path
/// registers them, and wakes the worker. None is freed before the end, because a posted receive
/// cannot be taken back.
class BufferSupply : Immovable, public std::enable_shared_from_this<BufferSupply> {
 public:
  /// Registers `first` buffers, or `most` if that is less.
  static Result<std::shared_ptr<BufferSupply>> create(BufferSource source, unsigned first,
                                                      unsigned most);
  BufferSupply(BufferSource source, unsigned most) : source_(std::move(source)), most_(most) {}

  [[nodiscard]] unsigned most() const { return most_; }
  /// A byte for reads whose result nobody wants.
  [[nodiscard]] const ibv_sge& scratch() const { return scratch_; }

  /// Asks for `count` buffers in all, up to `most`. Asking again costs nothing.
  void grow_to(unsigned count) {
    if (std::min(count, most_) > asked_for_.load(std::memory_order_relaxed)) {
      ask_for(std::min(count, most_));
    }
  }
  /// The buffers that have been registered since the last call.
  std::vector<ibv_sge> take_new();

 private:
  /// The buffers of one registration.
  struct Slab {
    NumaMemory memory;
    MemoryRegion region;
  };

  void ask_for(unsigned count);
  Status register_up_to(unsigned count);
  void on_refused(const Error& reason);

  const BufferSource source_;
  const unsigned most_;
  ibv_sge scratch_{};
  std::atomic<unsigned> asked_for_ = 0;
  std::atomic<Deadline> ask_again_at_{};

  // Only the slow path uses these two.
  std::vector<Slab> slabs_;
  unsigned registered_ = 0;

  std::mutex mutex_;
  std::vector<ibv_sge> new_;
};

inline std::byte* data_of(const ibv_sge& buffer) {
  return reinterpret_cast<std::byte*>(buffer.addr);
}

}  // namespace railyard::verbs
