#include "efa_pmd/rdma_qp.hpp"

#include <algorithm>

namespace railyard::efa {
namespace {

constexpr unsigned wanted_rdma_qp_depth = 512;

}  // namespace

RdmaQp::RdmaQp(std::shared_ptr<const Nic> nic, std::shared_ptr<verbs::Waker> waker)
    : nic_(std::move(nic)),
      waker_(std::move(waker)),
      depth_(std::min(wanted_rdma_qp_depth, nic_->max_sends)) {}

Result<RdmaQp::Advertisement> RdmaQp::advertise(LaneUse& rdma_use) {
  const std::scoped_lock lock(mutex_);
  if (const Status opened = rdma_use.revoked ? Error(Errc::closed) : open(); !opened) {
    return opened.error();
  }
  rdma_use.advertised = generation_;
  return Advertisement{srd_->address(), nic_->reserved_numbers.reserve(srd_->address().number)};
}

bool RdmaQp::revoke(LaneUse& rdma_use) {
  const std::scoped_lock lock(mutex_);
  rdma_use.revoked = true;
  return rdma_use.advertised == generation_;
}

void RdmaQp::fence(LaneUse& rdma_use, bool both_ways) {
  const std::scoped_lock lock(mutex_);
  rdma_use.revoked = true;
  if (rdma_use.advertised == generation_ || rdma_use.read_for_peer == generation_ ||
      (both_ways && rdma_use.posted == generation_)) {
    replace();
  }
}

void RdmaQp::shut() {
  const std::scoped_lock lock(mutex_);
  shut_ = true;
  retire();
}

Status RdmaQp::open() {
  if (shut_) {
    return Error(Errc::closed);
  }
  if (!srd_) {
    auto made = Srd::create(nic_, {.sends = depth_, .copies = true});
    if (Status watched = made ? waker_->watch((*made)->fd()) : made.error(); !watched) {
      return watched;
    }
    srd_ = std::move(*made);
  }
  return {};
}

void RdmaQp::replace() {
  retire();
  std::ignore = open();  // If this fails, the next use tries again.
}

void RdmaQp::retire() {
  ++generation_;
  if (srd_) {
    waker_->unwatch(srd_->fd());
  }
  srd_.reset();
}

}  // namespace railyard::efa
