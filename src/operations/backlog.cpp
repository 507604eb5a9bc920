// The operations that wait for room in their session, instead of being refused. Each is in the
// table, so that its deadline and `cancel` find it, but no part of the session has seen it.

#include "operations/operations.hpp"

namespace railyard {

Operations::NewOp Operations::make_for_backlog() {
  unsigned count = backlog_.load(std::memory_order_relaxed);
  do {
    if (count >= worker_.settings().backlog) {
      return nullptr;
    }
  } while (!backlog_.compare_exchange_weak(count, count + 1, std::memory_order_relaxed));
  Op& op = pool_.make_extra(*this);
  op.in_backlog = true;
  return NewOp(&op);
}

void Operations::join_backlog(Op& op) {
  // One that found room may yet come behind another thread's that did not.
  if (!std::exchange(op.in_backlog, true)) {
    ++backlog_;
    load_.add(-1, Caller::owner);
  }
  pool_.make_findable(op);
  enter(op);
  op.stage = Stage::waiting;
  worker_.counters().backlog_operations.add();
  if (shut_) {
    leave_backlog(op);
    start(op);
    return;
  }
  waiting_.push_back(op);
  stream_.close_window();
  stream_.schedule();
  worker_.note_activity();
  if (op.lost_memory(worker_.memory())) {
    fail(op, op.loss());
  }
}

void Operations::leave_backlog(Op& op) {
  List<Op>::remove(op);
  op.in_backlog = false;
  load_.add(1, Caller::owner);
  --backlog_;
  worker_.counters().backlog_operations.subtract();
}

void Operations::start_waiting() {
  while (may_start_waiting()) {
    Op& op = *waiting_.front();
    leave_backlog(op);
    start(op);
  }
}

void Operations::fail_lost_waiting() {
  // Failing one may destroy its precondition, and so run code that ends others.
  std::vector<OperationId> lost;
  for (Op& op : waiting_) {
    if (op.lost_memory(worker_.memory())) {
      lost.push_back(op.id);
    }
  }
  for (const OperationId id : lost) {
    if (Op* const op = find(id)) {
      fail(*op, op->loss());
    }
  }
}

void Operations::fail_all_waiting(const Error& reason) {
  while (Op* const op = waiting_.front()) {
    fail(*op, reason);
  }
}

}  // namespace railyard
