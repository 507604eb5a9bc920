#pragma once

// What the blocking forms of the public calls share.

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "session/session_core.hpp"
#include "worker/wait.hpp"

namespace railyard {

inline bool usable(const SessionCore* core) { return core != nullptr && !in_forked_child(); }

[[gnu::noinline]] inline Error no_session() {
  if (in_forked_child()) {
    return forked_child_error();
  }
  return fail(Errc::invalid_argument, "the session is empty; get one from Worker::connect")
      .with(Outcome::not_delivered);
}

/// What a blocking call shares with its operation, which may outlive it.
template <class Value>
struct Waiter {
  explicit Waiter(const SessionHost& host) : wait(&host) {}

  Wait wait;
  AccessToken token;
  std::optional<Result<Value>> result;
};

/// Repeats `start` until there is room, and waits for the callback that it is given. If the worker
/// is another thread's and is not being polled, it takes the buffers back and gives up.
template <class Value, class Start>
Result<Value> and_wait(const SessionHost& host, Deadline deadline, const Start& start) {
  // A worker that is being polled reports within this, and knows the outcome better.
  constexpr auto grace = std::chrono::milliseconds(50);
  if (in_forked_child()) {
    return forked_child_error();
  }
  if (WorkerCore::in_callback()) {
    return Error(Errc::would_deadlock, Outcome::not_delivered);
  }
  const auto waiter = std::make_shared<Waiter<Value>>(host);
  const bool may_give_up = deadline < no_deadline - grace && !host.owner().is_caller();
  const auto token = may_give_up ? std::shared_ptr<AccessToken>(waiter, &waiter->token) : nullptr;
  const auto finish = [waiter](Result<Value> outcome) {
    waiter->result.emplace(std::move(outcome));
    waiter->wait.finish();
  };
  for (auto started = start(finish, token); !started; started = start(finish, token)) {
    if (started.failed()) {
      return started.error();
    }
    if (Clock::now() >= deadline) {
      return Error(Errc::timed_out, Outcome::not_delivered);
    }
    waiter->wait.pause();
  }
  if (waiter->wait.until_finished(may_give_up ? std::max(deadline, Clock::now()) + grace
                                              : no_deadline)) {
    return std::move(*waiter->result);
  }
  const bool begun = token->end(host.memory());
  return fail(Errc::timed_out,
              "the deadline passed while worker {} was not being polled; launch it, poll it, or "
              "wait on its own thread",
              host.index())
      .with(begun ? Outcome::unknown : Outcome::not_delivered);
}

template <class Value, class Start>
Result<Value> and_wait(const SessionCore* core, Deadline deadline, const Start& start) {
  return usable(core) ? and_wait<Value>(core->host(), deadline, start) : no_session();
}

}  // namespace railyard
