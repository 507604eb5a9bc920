#include "eth_pmd/nic.hpp"

#include <rte_ethdev.h>

namespace railyard::eth {
namespace {

constexpr unsigned max_slots = UINT8_MAX + 1;

}  // namespace

Result<std::shared_ptr<Nic>> Nic::create(Ethdev::Lease ethdev, Ip ip, unsigned workers) {
  const unsigned slots = std::min(workers, max_slots);
  std::vector<Ring<rte_mbuf>> rings;
  while (rings.size() < 1 + ethdev->queues + slots) {
    auto ring = Ring<rte_mbuf>::create(ring_size, Consumers::one, ethdev->pool->socket_id);
    if (!ring) {
      return ring.error();
    }
    rings.push_back(std::move(*ring));
  }
  auto next = std::make_move_iterator(rings.begin());
  auto nic = std::make_shared<Nic>(std::move(ethdev), ip);
  nic->for_slow_path_ = *next++;
  for (std::uint16_t index = 0; index < nic->ethdev_->queues; ++index) {
    nic->queues_.emplace_back(*nic->ethdev_, index, *next++);
  }
  while (nic->slots_.size() < slots) {
    nic->slots_.emplace_back().inbox = *next++;
  }
  return nic;
}

Nic::Nic(Ethdev::Lease ethdev, Ip ip) : ethdev_(std::move(ethdev)), endpoint_{ethdev_->mac, ip} {}

Nic::~Nic() {
  discard_all(for_slow_path_);
  for (SlotState& place : slots_) {
    discard_all(place.inbox);
  }
}

pmd::PacketDrops Nic::drops() const {
  rte_eth_stats stats{};
  rte_eth_stats_get(ethdev_->id, &stats);
  return {foreign_, damaged_ + stats.ierrors, missed_ + stats.imissed};
}

std::optional<WorkerSlot> Nic::take_slot() {
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (!slots_[slot].taken.exchange(true)) {
      return static_cast<WorkerSlot>(slot);
    }
  }
  return std::nullopt;
}

void Nic::leave_slot(WorkerSlot slot) {
  discard_all(slots_[slot].inbox);
  slots_[slot].taken = false;
}

Packets Nic::receive(Queue& queue, Queue::Role role, WorkerSlot slot, Burst& burst) {
  const Queue::TryLock lock(queue, role);
  if (!lock) {
    return {};
  }
  queue.note_poll();
  queue.send_posted();
  const Packets packets = queue.receive(burst);
  return packets.empty()
             ? packets
             : sort(packets, queue, inbox_of(slot).empty() ? std::optional(slot) : std::nullopt);
}

Packets Nic::sort(Packets packets, const Queue& queue, std::optional<WorkerSlot> slot) {
  std::size_t kept = 0;
  for (rte_mbuf* const packet : packets) {
    const Verdict verdict = inspect(*packet, endpoint_);
    arrival_queue(*packet) = queue.index();
    if (verdict == Verdict::ours) [[likely]] {
      const Headers& headers = headers_of(*packet);
      if (headers.type < Type::ping && headers.to_slot == slot) [[likely]] {
        packets[kept++] = packet;
      } else {
        pass_on(Packet(packet));
      }
    } else if (verdict == Verdict::arp) {
      pass_to_slow_path(Packet(packet));
    } else {
      ++(verdict == Verdict::foreign ? foreign_ : damaged_);
      rte_pktmbuf_free(packet);
    }
  }
  return packets.first(kept);
}

void Nic::pass_on(Packet packet) {
  const Headers& headers = headers_of(*packet);
  const bool for_worker = headers.type < Type::ping && headers.to_slot < slots_.size() &&
                          slots_[headers.to_slot].taken.load(std::memory_order_relaxed);
  push(for_worker ? inbox_of(headers.to_slot) : for_slow_path_, std::move(packet));
}

void Nic::push(Ring<rte_mbuf>& ring, Packet packet) {
  if (ring.push(packet.get())) {
    std::ignore = packet.release();
  } else {
    ++missed_;
  }
}

void Nic::post(const HeaderTemplate& header_template, Type type, Bytes payload,
               std::size_t padded_size) {
  Packet packet = new_packet();
  if (!packet) {
    return;
  }
  const std::size_t size = std::max(payload.size(), padded_size);
  std::fill_n(room_in(*packet), size, std::byte{0});
  copy_bytes(room_in(*packet), payload);
  header_template.write_headers(*packet, ethdev_->offloads_checksums, type, size);
  if (header_template.is_local()) {
    pass_on(std::move(packet));
  } else {
    queue_of(header_template.headers().from_slot).post(std::move(packet));
  }
}

void Nic::poll_unattended_queues() {
  for (Queue& queue : queues_) {
    if (!queue.is_unattended()) {
      continue;
    }
    if (const Queue::TryLock lock(queue, Queue::Role::guest); lock) {
      queue.send_posted();
      Burst burst;
      for (unsigned round = 0; round < ring_size / burst_size; ++round) {
        const Packets packets = queue.receive(burst);
        if (packets.empty()) {
          break;
        }
        sort(packets, queue, std::nullopt);
      }
    }
  }
}

}  // namespace railyard::eth
