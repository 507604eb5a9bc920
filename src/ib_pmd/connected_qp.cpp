#include "ib_pmd/connected_qp.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard::ib {

std::shared_ptr<ConnectedQp> ConnectedQp::create(std::unique_ptr<QueuePair> pair, verbs::CmId id,
                                                 std::shared_ptr<Inbox> slow_path) {
  return {new ConnectedQp(std::move(pair), std::move(id)),
          [inbox = std::move(slow_path)](ConnectedQp* qp) {
            inbox->post([owner = std::unique_ptr<ConnectedQp>(qp)] {});
          }};
}

ConnectedQp::ConnectedQp(std::unique_ptr<QueuePair> pair, verbs::CmId id)
    : id_(std::move(id)), pair_(std::move(pair)) {
  if (id_) {
    id_.report_to(*this);
  }
  pair_->get()->qp_context = this;
}

void ConnectedQp::add_waker(const std::shared_ptr<verbs::Waker>& waker) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(wakers_, waker) == wakers_.end()) {
    wakers_.push_back(waker);
  }
}

void ConnectedQp::stop() {
  // The lock is held throughout, so that a second caller also waits until the lane is fenced.
  const std::scoped_lock lock(mutex_);
  if (stopped_) {
    return;
  }
  // These fail only if the connection was never made or the device has gone.
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_ERR;
  ibv_modify_qp(pair_->get(), &attributes, IBV_QP_STATE);
  stopped_ = true;
  if (id_) {
    pair_->device().settle_carrier();
    rdma_disconnect(id_.get());
  } else if (send_closed) {
    send_closed();
  }
  for (const auto& waker : wakers_) {
    waker->wake();
  }
}

void ConnectedQp::fail(Error reason) {
  if (const std::scoped_lock lock(mutex_); !reason_) {
    reason_ = std::move(reason);
  }
  stop();
}

std::optional<Error> ConnectedQp::reason() const {
  const std::scoped_lock lock(mutex_);
  return reason_;
}

void ConnectedQp::on_peer_closed() {
  // A shared queue pair is closed to fence one lane, which is no fault of the other lanes' rails.
  fail(pair_->is_shared() ? Error(Errc::closed, "the peer closed a shared XRC connection")
                          : Error(Errc::peer_lost, "the peer closed the RDMA connection"));
}

void ConnectedQp::follow(rdma_cm_event_type event) {
  switch (event) {
    case RDMA_CM_EVENT_DISCONNECTED:
      on_peer_closed();
      break;
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
      fail({Errc::peer_lost, "the peer did not complete the RDMA connection"});
      break;
    case RDMA_CM_EVENT_ADDR_CHANGE:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      fail(railyard::fail(Errc::unreachable, "{} no longer serves the connection's address",
                          pair_->device().name()));
      break;
    default:
      break;
  }
}

void ConnectedQp::on_cm_event(verbs::CmEvent& event) {
  if (!stopped_) {
    follow(event.type);
  }
  const bool established = event.type == RDMA_CM_EVENT_ESTABLISHED;
  if (established && stopped_) {
    rdma_disconnect(id_.get());  // `stop` came too early to disconnect.
  }
  if (on_established && (established || stopped_)) {
    std::exchange(on_established, {})(!stopped_);
  }
}

void ConnectedQp::on_device_event(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      receives_ended_ = true;
      stop();  // The device may have failed the queue pair by itself.
      break;
    case IBV_EVENT_COMM_EST:
      if (id_) {
        rdma_notify(id_.get(), type);
      }
      break;
    case IBV_EVENT_QP_ACCESS_ERR:
      fail({Errc::bad_key,
            "the peer used a key after its region was deregistered; revoke keys first"});
      break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
      fail(railyard::fail(Errc::system, "the queue pair on {} failed: {}", pair_->device().name(),
                          ibv_event_type_str(type)));
      break;
    default:
      break;
  }
}

}  // namespace railyard::ib
