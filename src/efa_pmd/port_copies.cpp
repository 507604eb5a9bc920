// The port's side of one-sided copies: its door, and the fence that replaces it.

#include "base/errors.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

// How long the copies of healthy lanes may hold up a fence.
constexpr auto time_to_finish_copies = std::chrono::milliseconds(20);

}  // namespace

void Port::catch_up(const RdmaQp::Access& access) {
  if (std::exchange(rdma_qp_generation_, access.generation()) == access.generation()) [[likely]] {
    return;
  }
  // Those that were fetched ended before the old door did.
  List<CopyRequest> ended;
  for (const Completion& completion : fetched_copies_) {
    ended.push_back(*reinterpret_cast<CopyRequest*>(completion.id));
  }
  while (CopyRequest* const request = copies_in_flight_.front()) {
    ++rdma_qp_slots_;
    request->lane->on_copy_lost(*request);
  }
  copies_in_flight_.take_all(ended);
  replace_rdma_qp_by_ = no_deadline;
  schedule_all();
}

std::size_t Port::poll_copies(Deadline now) {
  if (fetched_copies_.empty()) {
    const RdmaQp::Access access(*rdma_qp_);
    catch_up(access);
    if (copies_in_flight_.empty()) {
      return 0;
    }
    fetched_copies_ = access.srd()->poll(copy_completions_);
  }
  const std::size_t count = fetched_copies_.size();
  bool failed_here = false;
  // One at a time, since a callback may post a copy, and so catch up.
  while (!fetched_copies_.empty()) {
    const Completion completion = fetched_copies_.front();
    fetched_copies_ = fetched_copies_.subspan(1);
    auto& request = *reinterpret_cast<CopyRequest*>(completion.id);
    ++rdma_qp_slots_;
    failed_here = failed_here || is_local(completion.error);
    request.lane->on_copy_done(request, completion.error, now);
  }
  if (failed_here) [[unlikely]] {
    RdmaQp::Access access(*rdma_qp_);
    if (access.srd() != nullptr && !access.srd()->works()) {
      access.replace();
    }
    catch_up(access);
  }
  if (count != 0 && (std::exchange(short_of_slots_, false) || replace_rdma_qp_by_ != no_deadline)) {
    schedule_all();
  }
  return count;
}

void Port::replace_rdma_qp_soon(Deadline now) {
  if (replace_rdma_qp_by_ == no_deadline) {
    replace_rdma_qp_by_ = now + time_to_finish_copies;
    service_at_ = {};
  }
}

void Port::replace_rdma_qp_if_ready(Deadline now) {
  const CopyRequest* healthy = copies_in_flight_.front();
  while (healthy != nullptr && !healthy->lane->is_open()) {
    healthy = copies_in_flight_.next(*healthy);
  }
  if (healthy == nullptr || now >= replace_rdma_qp_by_) {
    RdmaQp::Access access(*rdma_qp_);
    access.replace();
    catch_up(access);
  }
}

}  // namespace railyard::efa
