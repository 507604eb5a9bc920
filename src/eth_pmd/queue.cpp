#include "eth_pmd/queue.hpp"

#include <rte_ethdev.h>

namespace railyard::eth {
namespace {

// This is longer than a worker sleeps, because polling an owner's queue for it interrupts every
// running thread.
constexpr unsigned unattended_ticks = 5;

}  // namespace

void discard_all(Ring<rte_mbuf>& ring) {
  while (rte_mbuf* const packet = ring.pop()) {
    rte_pktmbuf_free(packet);
  }
}

Queue::Queue(const Ethdev& ethdev, std::uint16_t index, Ring<rte_mbuf> outbox)
    : port_(ethdev.id),
      index_(index),
      offloads_checksums_(ethdev.offloads_checksums),
      outbox_(std::move(outbox)) {
  // Drop the packets that were meant for the port's previous rail.
  Burst burst;
  for (unsigned round = 0; round < 2 * ring_size / burst_size; ++round) {
    const Packets stale = receive(burst);
    rte_pktmbuf_free_bulk(stale.data(), static_cast<unsigned>(stale.size()));
  }
}

Queue::~Queue() {
  send_posted();  // The last packets tell peers that their lanes have closed.
  rte_pktmbuf_free_bulk(unsent_.data(), static_cast<unsigned>(unsent_.size()));
  discard_all(outbox_);
}

std::atomic<bool>* Queue::enter_as_guest() {
  if (guest_inside_.load(std::memory_order_relaxed) || guest_inside_.exchange(true)) {
    return nullptr;
  }
  if (owned_) {
    sleeper_barrier();
  }
  if (owner_inside_.load(std::memory_order_acquire)) {
    guest_inside_.store(false, std::memory_order_release);
    return nullptr;
  }
  return &guest_inside_;
}

std::size_t Queue::send(Packets packets, Role role) {
  if (const TryLock lock(*this, role); lock) [[likely]] {
    return send_posted() ? transmit(packets) : 0;
  }
  const auto refused =
      std::ranges::find_if_not(packets, [this](rte_mbuf* packet) { return outbox_.push(packet); });
  return static_cast<std::size_t>(refused - packets.begin());
}

void Queue::post(Packet packet) {
  if (outbox_.push(packet.get())) {
    std::ignore = packet.release();
  }
}

Packets Queue::receive(Burst& burst) const {
  return Packets(burst).first(rte_eth_rx_burst(port_, index_, burst.data(), burst_size));
}

std::size_t Queue::transmit(Packets packets) const {
  auto count = static_cast<std::uint16_t>(packets.size());
  if (offloads_checksums_) {
    // NICs differ in what they expect to find in the UDP checksum.
    count = rte_eth_tx_prepare(port_, index_, packets.data(), count);
    if (count == 0) [[unlikely]] {
      rte_pktmbuf_free(packets.front());  // It would hold up the rest for ever.
      return 1;
    }
  }
  return rte_eth_tx_burst(port_, index_, packets.data(), count);
}

bool Queue::drain_outbox() {
  for (unsigned round = 0; round <= ring_size / burst_size; ++round) {
    unsent_ = unsent_.empty() ? outbox_.pop(from_outbox_) : unsent_;
    if (unsent_.empty()) {
      return true;
    }
    unsent_ = unsent_.subspan(transmit(unsent_));
    if (!unsent_.empty()) {
      break;
    }
  }
  return false;
}

bool Queue::is_unattended() {
  const unsigned polls = polls_.load(std::memory_order_relaxed);
  ticks_unpolled_ = std::exchange(polls_seen_, polls) == polls ? ticks_unpolled_ + 1 : 0;
  return ticks_unpolled_ != 0 && (!owned_ || ticks_unpolled_ % unattended_ticks == 0);
}

}  // namespace railyard::eth
