#include "soak/random/caller.hpp"

#include <thread>

#include "soak/protocol.hpp"

namespace railyard::soak {

void Operation::on_end(Function<void(const Status&)> action) {
  const std::lock_guard lock(mutex_);
  on_end_ = std::move(action);
}

void Operation::end(const Status& status) {
  const std::lock_guard lock(mutex_);
  require(!ended_, name_ + " ended twice");
  if (on_end_) {
    on_end_(status);
  }
  status_ = status;
  overdue_ = Clock::now() >= deadline;
  ended_ = true;
}

const Status& Operation::verdict(Stage stage) const {
  if (!status_) {
    const Errc code = status_.error().code();
    const bool cut_short =
        stage == Stage::breaking || (stage == Stage::draining && !accepted_in_time);
    const bool has_reason =
        expected_errors.contains(code) || cut_short || (code == Errc::timed_out && overdue_);
    require(has_reason && code != Errc::protocol,
            name_ + " failed with no reason to: " + status_.error().message());
  }
  return status_;
}

SharedOperation Caller::new_operation(std::string name) {
  return std::make_shared<Operation>(std::move(name),
                                     dice.one_in(6) ? after(dice.moment()) : no_deadline);
}

void Caller::submit(Operation& operation, const Function<Result<OperationId>()>& attempt) {
  Result<OperationId> accepted = OperationId::none;
  wait_until([&] { return !(accepted = attempt()).try_again(); });
  if (accepted) {
    operation.id = *accepted;
    operation.accepted_in_time = stage == Stage::running;
  } else {
    operation.end(accepted.error().with(Outcome::not_delivered));
  }
}

void Caller::cancel(Operation& operation) {
  wait_a_moment(operation);
  operation.expected_errors.insert(Errc::cancelled);
  session.cancel(operation.id);
}

void Caller::wait_a_moment(const Operation& operation) {
  wait_until([&, end = after(dice.moment())] { return operation.ended() || Clock::now() >= end; });
}

const Status& Caller::wait_for(const Operation& operation) const {
  wait_until([&] { return operation.ended(); });
  return operation.verdict(stage);
}

void Caller::wait_until(const Function<bool()>& condition) const {
  while (!condition()) {
    if (!own_worker || own_worker->poll() == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(1));  // Others need the CPU.
    }
  }
}

}  // namespace railyard::soak
