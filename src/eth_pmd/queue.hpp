#pragma once

#include <atomic>

#include "base/cpu.hpp"
#include "eth_pmd/ethdev.hpp"
#include "rings/ring.hpp"

namespace railyard::eth {

using Packets = std::span<rte_mbuf*>;
using Burst = std::array<rte_mbuf*, burst_size>;

/// Frees what the ring holds.
void discard_all(Ring<rte_mbuf>& ring);

/// One receive and one transmit queue of a NIC, under a lock for which nobody waits. A worker that
/// has the pair to itself is its owner, and locks it with plain stores. Any other thread is a
/// guest, and pays for both sides' barriers. The slow path is one while the owner is not polled.
class alignas(cache_line) Queue : Immovable {
 public:
  enum class Role : bool { guest, owner };

  /// It converts to false if another thread has the lock.
  class TryLock : Immovable {
   public:
    TryLock(Queue& queue, Role role)
        : flag_(role == Role::owner ? queue.enter_as_owner() : queue.enter_as_guest()) {}
    ~TryLock() {
      if (flag_ != nullptr) {
        flag_->store(false, std::memory_order_release);
      }
    }
    explicit operator bool() const { return flag_ != nullptr; }

   private:
    std::atomic<bool>* flag_;
  };

  Queue(const Ethdev& ethdev, std::uint16_t index, Ring<rte_mbuf> outbox);
  ~Queue();

  [[nodiscard]] std::uint16_t index() const { return index_; }
  /// The owner says when it begins and ceases to poll.
  void set_owned(bool owned) { owned_ = owned; }

  /// Takes as many of the first `packets` as it can, and says how many.
  std::size_t send(Packets packets, Role role);
  /// Any thread may post. The packet leaves at the next poll, or is dropped if too many wait.
  void post(Packet packet);

  // These need the lock.

  Packets receive(Burst& burst) const;
  /// Returns false if the NIC has no room for all that has been posted.
  bool send_posted() { return (unsent_.empty() && outbox_.empty()) || drain_outbox(); }
  /// Records that a worker has polled the queue.
  void note_poll() {
    polls_.store(polls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  /// The slow path asks at each tick whether it must poll the queue itself.
  bool is_unattended();

 private:
  std::atomic<bool>* enter_as_owner() {
    owner_inside_.store(true, std::memory_order_relaxed);
    waker_barrier(guests_pay_);
    if (guest_inside_.load(std::memory_order_acquire)) [[unlikely]] {
      owner_inside_.store(false, std::memory_order_release);
      return nullptr;
    }
    return &owner_inside_;
  }
  std::atomic<bool>* enter_as_guest();
  std::size_t transmit(Packets packets) const;
  bool drain_outbox();

  const std::uint16_t port_;
  const std::uint16_t index_;
  const bool offloads_checksums_;
  const bool guests_pay_ = has_membarrier();
  std::atomic<bool> owned_ = false;
  std::atomic<bool> owner_inside_ = false;
  std::atomic<bool> guest_inside_ = false;
  std::atomic<unsigned> polls_ = 0;
  Ring<rte_mbuf> outbox_;
  Packets unsent_;  ///< within `from_outbox_`
  Burst from_outbox_{};

  // Only the slow path uses these.
  unsigned polls_seen_ = 0;
  unsigned ticks_unpolled_ = 0;
};

}  // namespace railyard::eth
