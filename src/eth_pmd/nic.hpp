#pragma once

#include <deque>

#include "eth_pmd/queue.hpp"

namespace railyard::eth {

/// What a rail, its ports and its lanes share: the queues of a DPDK port, and the rings by which a
/// packet reaches its worker or the slow path, whoever received it. Any thread may use it.
class Nic : Immovable {
 public:
  static Result<std::shared_ptr<Nic>> create(Ethdev::Lease ethdev, Ip ip, unsigned workers);
  Nic(Ethdev::Lease ethdev, Ip ip);
  ~Nic();

  [[nodiscard]] const Ethdev& ethdev() const { return *ethdev_; }
  [[nodiscard]] const Endpoint& endpoint() const { return endpoint_; }
  [[nodiscard]] std::size_t packet_size() const { return packet_size_for(ethdev_->mtu); }
  [[nodiscard]] pmd::PacketDrops drops() const;

  /// Gives nothing if all slots are taken.
  std::optional<WorkerSlot> take_slot();
  void leave_slot(WorkerSlot slot);
  Ring<rte_mbuf>& inbox_of(WorkerSlot slot) { return slots_[slot].inbox; }
  Queue& queue_of(WorkerSlot slot) { return queues_[slot % queues_.size()]; }
  [[nodiscard]] Queue::Role role_of_workers() const {
    return slots_.size() <= queues_.size() ? Queue::Role::owner : Queue::Role::guest;
  }

  /// Polls `queue` for the worker at `slot`, unless another thread has it. Returns that worker's
  /// packets, unless they would overtake its inbox, and passes on the rest.
  Packets receive(Queue& queue, Queue::Role role, WorkerSlot slot, Burst& burst);
  /// Passes a packet to its worker, or to the slow path.
  void pass_on(Packet packet);
  void pass_to_slow_path(Packet packet) { push(for_slow_path_, std::move(packet)); }
  void count_damaged() { ++damaged_; }
  void count_foreign() { ++foreign_; }

  /// Gives null if the pool is empty.
  [[nodiscard]] Packet new_packet() const { return Packet(rte_pktmbuf_alloc(ethdev_->pool)); }
  /// Sends a control packet, which may be lost. Its payload is padded with zeros to `padded_size`.
  void post(const HeaderTemplate& header_template, Type type, Bytes payload = {},
            std::size_t padded_size = 0);

  // For the slow path.

  /// Serves the queues that no worker is polling.
  void poll_unattended_queues();
  Packet next_for_slow_path() { return Packet(for_slow_path_.pop()); }

 private:
  struct SlotState {
    Ring<rte_mbuf> inbox;
    std::atomic<bool> taken = false;
  };

  /// Moves the packets for `slot` to the front and returns them. Passes on the rest.
  Packets sort(Packets packets, const Queue& queue, std::optional<WorkerSlot> slot);
  void push(Ring<rte_mbuf>& ring, Packet packet);

  Ethdev::Lease ethdev_;
  Endpoint endpoint_;
  std::deque<Queue> queues_;
  std::deque<SlotState> slots_;  ///< by `WorkerSlot`
  Ring<rte_mbuf> for_slow_path_;

  alignas(cache_line) std::atomic<std::uint64_t> foreign_ = 0;
  std::atomic<std::uint64_t> damaged_ = 0;
  std::atomic<std::uint64_t> missed_ = 0;
};

/// The queue that received a packet, which `Nic` notes in it.
inline std::uint32_t& arrival_queue(rte_mbuf& packet) { return packet.hash.usr; }

}  // namespace railyard::eth
