// Hardware sees a store to a register at once, and a model cannot. So it wraps the entries of the
// public verbs function tables that lead to one. The provider's own function still does all the
// work.
#pragma once

#include <infiniband/verbs.h>

#include "core/engine.hpp"

namespace vnic {

/// The provider's functions for one context.
struct ProviderCalls {
  decltype(ibv_context_ops::poll_cq) poll_cq = nullptr;
  decltype(ibv_context_ops::req_notify_cq) req_notify_cq = nullptr;
  decltype(ibv_context_ops::post_send) post_send = nullptr;

  /// Wraps them, unless that has been done.
  void trap(ibv_context& context);
};

/// Follows the calls on one CQ or QP, which must be given handle() as its kernel handle.
class Trap {
 public:
  static constexpr std::uint32_t max_handles = 1 << 15;

  /// `on_arm` runs under the engine's lock, after ibv_req_notify_cq has written its register.
  Trap(Engine& engine, const ProviderCalls& calls, std::function<void()> on_arm = {});
  Trap(const Trap&) = delete;
  Trap& operator=(const Trap&) = delete;
  ~Trap();

  /// In a forked child, whose objects are its parent's.
  static void forget_engine();

  // A provider fills these tables only after the command that makes the object.
  void cover(ibv_cq_ex& cq);
  void cover(ibv_qp_ex& qp);

  [[nodiscard]] std::uint32_t handle() const { return handle_; }
  /// How many completions the program has taken.
  [[nodiscard]] std::uint32_t polled() const { return polled_; }

 private:
  friend ProviderCalls;

  static Trap& before_poll(std::uint32_t handle);
  int count(int poll_result);
  [[nodiscard]] int rang(int post_result) const;

  static int poll_cq(ibv_cq* cq, int most, ibv_wc* completions);
  static int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes);
  static int next_poll(ibv_cq_ex* cq);
  static int req_notify_cq(ibv_cq* cq, int solicited_only);
  static int post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** bad);
  static int wr_complete(ibv_qp_ex* qp);

  Engine* engine_;
  ProviderCalls calls_;
  std::function<void()> on_arm_;
  decltype(ibv_cq_ex::start_poll) start_poll_ = nullptr;
  decltype(ibv_cq_ex::next_poll) next_poll_ = nullptr;
  decltype(ibv_qp_ex::wr_complete) wr_complete_ = nullptr;
  std::uint32_t handle_;
  std::atomic<std::uint32_t> polled_ = 0;
};

}  // namespace vnic
