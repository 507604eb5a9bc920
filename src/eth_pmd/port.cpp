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
  thread_local const LcoreId lcore_id;
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  own->port_ = this;
  own->user_ = &user;
  queue_.set_owned(role_ == Queue::Role::owner);
  const LaneKey key = own->key();
  return *(lanes_[key] = std::move(own));
}

void Port::leave_queue() {
  for (rte_mbuf* const packet : Packets(tx_buffer_).first(std::exchange(tx_count_, 0))) {
    queue_.post(Packet(packet));
  }
  queue_.set_owned(false);
}

/// Only the slow path knows whether its lane has gone, or has yet to be attached.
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
    lanes_.erase(lane->key());
  }
  if (lanes_.empty()) {
    leave_queue();
  }
  return ended;
}

}  // namespace railyard::eth
