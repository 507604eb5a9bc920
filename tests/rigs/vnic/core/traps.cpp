#include "core/traps.hpp"

#include <algorithm>

namespace vnic {
namespace {

/// By handle. An entry is set before the program learns of its object, so reading needs no lock.
constinit std::array<Trap*, Trap::max_handles> traps{};

template <class Function>
void wrap(Function*& entry, Function*& original, Function* wrapper) {
  if (entry && entry != wrapper) {
    original = entry;
    std::atomic_ref(entry).store(wrapper);
  }
}

}  // namespace

void ProviderCalls::trap(ibv_context& context) {
  wrap(context.ops.poll_cq, poll_cq, Trap::poll_cq);
  wrap(context.ops.req_notify_cq, req_notify_cq, Trap::req_notify_cq);
  wrap(context.ops.post_send, post_send, Trap::post_send);
}

Trap::Trap(Engine& engine, const ProviderCalls& calls, std::function<void()> on_arm)
    : engine_(&engine),
      calls_(calls),
      on_arm_(std::move(on_arm)),
      handle_(static_cast<std::uint32_t>(std::ranges::find(traps, nullptr) - traps.begin())) {
  require(handle_ < max_handles, ENOMEM);
  traps[handle_] = this;
}

Trap::~Trap() { traps[handle_] = nullptr; }

void Trap::forget_engine() {
  for (Trap* trap : traps) {
    if (trap) {
      trap->engine_ = nullptr;
    }
  }
}

void Trap::cover(ibv_cq_ex& cq) {
  wrap(cq.next_poll, next_poll_, next_poll);
  wrap(cq.start_poll, start_poll_, start_poll);
}

void Trap::cover(ibv_qp_ex& qp) { wrap(qp.wr_complete, wr_complete_, wr_complete); }

Trap& Trap::before_poll(std::uint32_t handle) {
  Trap& trap = *traps[handle];
  if (trap.engine_) {
    trap.engine_->on_poll();
  }
  return trap;
}

// An entry that the provider rejects has still been taken.
int Trap::count(int poll_result) {
  if (poll_result != ENOENT) {
    ++polled_;
  }
  return poll_result;
}

int Trap::rang(int post_result) const {
  if (engine_) {
    engine_->on_doorbell();
  }
  return post_result;
}

int Trap::poll_cq(ibv_cq* cq, int most, ibv_wc* completions) {
  Trap& trap = before_poll(cq->handle);
  const int result = trap.calls_.poll_cq(cq, most, completions);
  trap.polled_ += static_cast<std::uint32_t>(result < 0 ? 1 : result);
  return result;
}

int Trap::start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  Trap& trap = before_poll(cq->handle);
  return trap.count(trap.start_poll_(cq, attributes));
}

int Trap::next_poll(ibv_cq_ex* cq) {
  Trap& trap = *traps[cq->handle];
  return trap.count(trap.next_poll_(cq));
}

int Trap::req_notify_cq(ibv_cq* cq, int solicited_only) {
  const Trap& trap = *traps[cq->handle];
  const int result = trap.calls_.req_notify_cq(cq, solicited_only);
  if (result == 0 && trap.engine_) {
    const Engine::Lock lock(*trap.engine_);
    trap.on_arm_();
    trap.engine_->on_arm();
  }
  return result;
}

int Trap::post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** bad) {
  const Trap& trap = *traps[qp->handle];
  return trap.rang(trap.calls_.post_send(qp, first, bad));
}

int Trap::wr_complete(ibv_qp_ex* qp) {
  const Trap& trap = *traps[qp->qp_base.handle];
  return trap.rang(trap.wr_complete_(qp));
}

}  // namespace vnic
