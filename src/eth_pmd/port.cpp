#include "eth_pmd/port.hpp"

#include <rte_lcore.h>

namespace railyard::eth {
namespace {

/// DPDK keeps a cache of mbufs only for a thread that has an lcore id.
class LcoreId : Immovable {
 public:
  LcoreId() = default;
  ~LcoreId() {
    if (is_ours_) {
      rte_thread_unregister();
    }
  }

 private:
  bool is_ours_ = rte_lcore_id() == LCORE_ID_ANY && rte_thread_register() == 0;
};

}  // namespace

Port::Port(std::shared_ptr<Nic> nic, WorkerSlot slot)
    : nic_(std::move(nic)),
      queue_(nic_->queue_of(slot)),
      inbox_(nic_->inbox_of(slot)),
      role_(nic_->role_of_workers()),
      slot_(slot),
      offloads_checksums_(nic_->ethdev().offloads_checksums) {}

Port::~Port() {
  leave_queue();
  lanes_.clear();
  rte_pktmbuf_free_bulk(spare_mbufs_.data(), static_cast<unsigned>(spare_count_));
  nic_->leave_slot(slot_);
}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  // The pool has mbufs for one cache for each worker, however many threads take turns at it.
  if (!std::exchange(gave_lcore_id_, true)) {
    thread_local const LcoreId lcore_id;
  }
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  own->port_ = this;
  own->user_ = &user;
  queue_.set_owned(role_ == Queue::Role::owner);
  const LaneKey key = own->key();
  return *(lanes_[key] = std::move(own));
}

void Port::enqueue(const HeaderTemplate& header_template, std::size_t size, std::uint8_t fragment,
                   std::uint16_t frame) {
  rte_mbuf* const packet = spare_mbufs_[--spare_count_];
  header_template.write_headers(*packet, offloads_checksums_, Type::frame, size, fragment, frame);
  if (header_template.is_local()) [[unlikely]] {
    nic_->pass_on(Packet(packet));  // A NIC does not hand back what it sends.
  } else {
    tx_buffer_[tx_count_++] = packet;
  }
}

bool Port::make_room(std::size_t count) {
  if (tx_count_ + count > tx_buffer_.size()) {
    flush();
  }
  if (spare_count_ < count &&
      rte_pktmbuf_alloc_bulk(nic_->ethdev().pool, &spare_mbufs_[spare_count_],
                             static_cast<unsigned>(count - spare_count_)) == 0) {
    spare_count_ = count;
  }
  const bool has_room = spare_count_ >= count && tx_count_ + count <= tx_buffer_.size();
  wanted_ = has_room ? wanted_ : count;
  return has_room;
}

void Port::flush() {
  if (tx_count_ == 0) {
    return;
  }
  const Packets tx_buffer = Packets(tx_buffer_).first(tx_count_);
  const std::size_t sent = queue_.send(tx_buffer, role_);
  tx_count_ -= sent;
  if (tx_count_ != 0 && sent != 0) [[unlikely]] {
    std::ranges::copy(tx_buffer.subspan(sent), tx_buffer.begin());
  }
}

Lane* Port::find(LaneKey key) {
  if (latest_ == nullptr || latest_->key() != key) {
    const auto found = lanes_.find(key);
    latest_ = found == lanes_.end() ? nullptr : found->second.get();
  }
  return latest_;
}

std::size_t Port::poll(Deadline /*now*/) {
  claimant_ = nullptr;
  Burst burst;
  Packets packets;
  if (!lanes_.empty()) {
    flush();
    packets = nic_->receive(queue_, role_, slot_, burst);
  }
  if (packets.empty() && !inbox_.empty()) {
    packets = inbox_.pop(burst);
  }
  for (rte_mbuf* const received : packets) {
    Packet packet(received);
    if (Lane* const lane = find(headers_of(*packet).lane)) [[likely]] {
      lane->on_packet(*packet);
    } else {
      on_stray(std::move(packet));
    }
  }
  std::size_t work = packets.size();
  if (!closing_.empty()) [[unlikely]] {
    work += end_lanes();
  }
  if (wanted_ != 0 && reserve(wanted_)) [[unlikely]] {
    wanted_ = 0;
    ++work;
  }
  return work;
}

void Port::leave_queue() {
  for (rte_mbuf* const packet : Packets(tx_buffer_).first(std::exchange(tx_count_, 0))) {
    queue_.post(Packet(packet));
  }
  queue_.set_owned(false);
}

/// Only the slow path knows whether the packet's lane has gone, or has yet to be attached.
[[gnu::noinline]] void Port::on_stray(Packet packet) {
  if (headers_of(*packet).type == Type::frame) {
    stray_frames_.add();
    nic_->pass_to_slow_path(std::move(packet));
  }
}

[[gnu::noinline]] std::size_t Port::end_lanes() {
  std::size_t ended = 0;
  for (; Lane* const lane = closing_.pop_front(); ++ended) {
    lane->user_->on_closed(*lane->reason_);
    latest_ = nullptr;
    reassembly_.forget(lane->key());
    lanes_.erase(lane->key());
  }
  if (lanes_.empty()) {
    leave_queue();
  }
  return ended;
}

}  // namespace railyard::eth
