#include "ib_pmd/send_queue.hpp"

#include "ib_pmd/lane.hpp"

namespace railyard::ib {

void SendQueue::start(SendPool& pool, Function<void(int)> on_refusal) {
  pool_ = &pool;
  on_refusal_ = std::move(on_refusal);
  return_cq_quota();
}

bool SendQueue::send_token(Destination destination) {
  flush();
  if (!has_room(1)) {
    return false;
  }
  last_ = issued_++;
  signal_at_ = 0;
  if (direct()) {
    ring_->add_send(last_, destination, {});
    ring();
    return true;
  }
  ibv_send_wr request{};
  request.wr_id = issued_;
  request.opcode = IBV_WR_SEND_WITH_IMM;
  request.send_flags = take_signal() ? unsigned{IBV_SEND_SIGNALED} : 0U;
  request.imm_data = htobe32(destination.token);
  request.qp_type.xrc.remote_srqn = destination.srq;
  return post(request) == 0;
}

void SendQueue::on_failure(std::uint64_t number, ibv_wc_status status) {
  if (failure_ != IBV_WC_SUCCESS || status == IBV_WC_WR_FLUSH_ERR) {
    return;
  }
  failure_ = status;
  const Batch& oldest = batches_[batches_completed_ % batches_.size()];
  const bool of_memory = status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_REM_ACCESS_ERR;
  if (of_memory && batches_completed_ != batches_posted_ && oldest.first <= number) {
    failed_lane_ = oldest.lane;
  }
}

void SendQueue::stop() {
  stopped_ = true;
  limit_ = 0;
  rung_ = issued_;
}

bool SendQueue::post_marker() {
  last_ = issued_++;
  marker_ = issued_;
  if (direct()) {
    ring_->add_nothing(last_);
    ring_->ask_for_completion(last_);
    ring_->ring(last_, issued_, false);
    rung_ = issued_;
    return true;
  }
  ibv_send_wr request{};
  request.wr_id = marker_;
  request.opcode = IBV_WR_RDMA_WRITE;
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(pair_, &request, &refused) == 0;
}

void SendQueue::finish() {
  for (SendList* const list : {&unposted_, &in_flight_}) {
    while (list->front() != nullptr) {
      give_back(list->pop_front());
    }
  }
  while (batches_completed_ != batches_posted_) {
    batches_[batches_completed_++ % batches_.size()].lane->on_batch_abandoned();
  }
  completed_ = issued_;
  return_cq_quota();
  finished_ = true;
}

}  // namespace railyard::ib
