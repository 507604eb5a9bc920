#pragma once

// `co_await` for operations. <railyard/railyard.hpp> does not include this header.
//
//     Future<Payload> ask_twice(Session session) {
//       const Payload first = (co_await async_call(session, id, question)).value();
//       co_return co_await async_call(session, id, first.bytes());
//     }
//
// A coroutine goes on inside the operation's callback, so on the worker's thread, where it must not
// block. If the operation has ended already, it goes on where it is.

#include <atomic>
#include <coroutine>
#include <exception>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include <railyard/device.hpp>
#include <railyard/worker.hpp>

namespace railyard {

template <class T>
class Promise;

namespace detail {

template <class T>
struct FutureState {
  std::optional<Result<T>> result;
  std::exception_ptr exception;
  /// Null, the coroutine that waits, or this state's own address once it is ready.
  std::atomic<void*> waiter = nullptr;
};

template <class T>
class CoroutinePromise;

}  // namespace detail

/// The result of an operation that has started, to await once. Since the call that made it has read
/// its arguments, it refers to none of them, and several can be under way at once. Dropping it
/// cancels nothing, and is safe at any time. So is destroying a coroutine that awaits it, on the
/// worker's thread.
///
/// It is also a return type for coroutines. Such a coroutine starts at once, runs to its end even
/// if its future is dropped, and must `co_return` a `Result<T>`. If `Result::value` throws in it,
/// that error is its result; any other exception reaches whoever takes the result.
template <class T>
class [[nodiscard]] Future {
 public:
  Future(Future&&) noexcept = default;
  Future& operator=(Future&&) noexcept = default;
  Future(const Future&) = delete;
  Future& operator=(const Future&) = delete;
  ~Future() = default;

  /// For code that is no coroutine: poll until it is ready, and then take the result, once.
  [[nodiscard]] bool ready() const noexcept { return state_->waiter == state_.get(); }
  Result<T> take() {
    if (!ready()) {
      return Error(Errc::try_again);
    }
    if (state_->exception) {
      std::rethrow_exception(state_->exception);
    }
    return std::exchange(*state_->result, Error(Errc::invalid_argument));
  }

  auto operator co_await() noexcept { return Awaiter(*this); }

 private:
  friend Promise<T>;

  /// It lives in the waiting coroutine's frame, and so knows if that is destroyed.
  class Awaiter {
   public:
    explicit Awaiter(const Future& future) noexcept : future_(future.state_) {}
    Awaiter(const Awaiter&) = delete;
    Awaiter& operator=(const Awaiter&) = delete;
    ~Awaiter() { future_.state_->waiter.compare_exchange_strong(waiter_, nullptr); }

    [[nodiscard]] bool await_ready() const noexcept { return future_.ready(); }
    bool await_suspend(std::coroutine_handle<> coroutine) noexcept {
      waiter_ = coroutine.address();
      // Once this succeeds, another thread may resume the coroutine, and destroy this awaiter.
      void* nobody = nullptr;
      return future_.state_->waiter.compare_exchange_strong(nobody, coroutine.address());
    }
    Result<T> await_resume() { return future_.take(); }

   private:
    Future future_;
    void* waiter_ = nullptr;
  };

  explicit Future(std::shared_ptr<detail::FutureState<T>> state) noexcept
      : state_(std::move(state)) {}

  std::shared_ptr<detail::FutureState<T>> state_;
};

/// The callback that makes a future ready. It converts to the callback type of any operation that
/// ends with a `T`; a call ends with a `Payload`, and a receive or probe with an `Envelope`.
/// Dropping it uncalled gives `Errc::cancelled`.
template <class T>
class Promise {
 public:
  Promise() = default;
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise&&) = delete;
  Promise(const Promise&) = delete;
  Promise& operator=(const Promise&) = delete;
  ~Promise() { finish(); }  // NOLINT(bugprone-exception-escape): only from a foreign coroutine

  /// Ask before the promise is called or moved.
  Future<T> future() const { return Future<T>(state_); }

  void operator()(Result<T> result) {
    if (state_) {
      state_->result.emplace(std::move(result));
      finish();
    }
  }
  void operator()(const Result<Message>& reply)
    requires std::is_same_v<T, Payload>
  {
    (*this)(reply.and_then(&Message::retain));
  }
  void operator()(const Status& status, const Envelope& envelope)
    requires std::is_same_v<T, Envelope>
  {
    (*this)(status ? Result<T>(envelope) : status.error());
  }

 private:
  friend detail::CoroutinePromise<T>;

  void finish() {
    const auto state = std::exchange(state_, {});
    if (!state) {
      return;
    }
    if (!state->result) {
      state->result.emplace(Error(Errc::cancelled));
    }
    if (void* const waiter = state->waiter.exchange(state.get())) {
      std::coroutine_handle<>::from_address(waiter).resume();
    }
  }

  std::shared_ptr<detail::FutureState<T>> state_ = std::make_shared<detail::FutureState<T>>();
};

/// Makes a future of any operation. `start` submits it with the promise as its callback, and
/// returns what that call does. A refusal becomes the future's result, and so does "try again",
/// which the setting `backlog` prevents. What the operation borrows must outlive it, as ever.
template <class T, class Start>
Future<T> async(const Start& start) {
  Promise<T> promise;
  Future<T> future = promise.future();
  if (const auto started = start(std::move(promise)); !started) {
    Promise<T> refusal;
    future = refusal.future();
    refusal(Result<T>(started.error()));
  }
  return future;
}

// These borrow nothing but regions, whose destruction stops their transfers. So a payload of any
// size is copied during the call.

inline Future<void> async_send(const Session& session, HandlerId handler, Bytes payload,
                               Deadline deadline = no_deadline) {
  return async<void>([&](Completion on_done) {
    return session.send_gather(handler, {&payload, 1}, {std::move(on_done), deadline});
  });
}

/// The reply counts against `receive-budget` until it is destroyed.
inline Future<Payload> async_call(const Session& session, HandlerId handler, Bytes request,
                                  Deadline deadline = no_deadline) {
  return async<Payload>([&](Promise<Payload> promise) -> Result<OperationId> {
    std::vector<std::byte> copy(request.size() > small_message_size ? request.size() : 0);
    if (!copy.empty()) {
      if (const Status copied = copy_memory(copy, request); !copied) {
        return copied.error();
      }
      request = copy;
    }
    auto on_reply = [promise = std::move(promise), copy = std::move(copy)](
                        const Result<Message>& reply) mutable { promise(reply); };
    return session.call(handler, request, std::move(on_reply), {deadline});
  });
}

/// `what` is anything that `Session::put` takes.
template <class What = Range>
Future<void> async_put(const Session& session, const What& what, Deadline deadline = no_deadline,
                       std::optional<Notification> notify = {}) {
  return async<void>([&](Completion on_done) {
    return session.put(what, {std::move(on_done), deadline, notify});
  });
}

template <class What = Range>
Future<void> async_get(const Session& session, const What& what, Deadline deadline = no_deadline,
                       std::optional<Notification> notify = {}) {
  return async<void>([&](Completion on_done) {
    return session.get(what, {std::move(on_done), deadline, notify});
  });
}

inline Future<std::uint64_t> async_atomic(const Session& session, const Atomic& atomic,
                                          Deadline deadline = no_deadline) {
  return async<std::uint64_t>([&](AtomicHandler on_done) {
    return session.atomic(atomic, std::move(on_done), {deadline});
  });
}

inline Future<void> async_flush(const Session& session, Deadline deadline = no_deadline) {
  return async<void>(
      [&](Completion on_done) { return session.flush({std::move(on_done), deadline}); });
}

inline Future<void> async_sleep(const Worker& worker, Deadline until) {
  return async<void>(
      [&](Completion on_done) { return worker.start_timer(until, std::move(on_done)); });
}

// These two borrow their buffer until the operation ends, even if the future is dropped.

inline Future<void> async_send_tagged(const Session& session, const TaggedMessage& message,
                                      Deadline deadline = no_deadline) {
  return async<void>([&](Completion on_done) {
    return session.send_tagged(message, {std::move(on_done), deadline});
  });
}

inline Future<Envelope> async_receive(const Worker& worker, const TagFilter& filter,
                                      MutableBytes buffer, Deadline deadline = no_deadline) {
  return async<Envelope>([&](ReceiveHandler on_done) {
    return worker.receive(filter, buffer, std::move(on_done), {deadline});
  });
}

namespace detail {

/// Its `Promise` is destroyed after the coroutine's variables, and only then resumes the waiter.
template <class T>
class CoroutinePromise {
 private:
  Promise<T> promise_;

 public:
  Future<T> get_return_object() const { return promise_.future(); }
  std::suspend_never initial_suspend() const noexcept { return {}; }
  std::suspend_never final_suspend() const noexcept { return {}; }
  void return_value(Result<T> result) { promise_.state_->result.emplace(std::move(result)); }
  void unhandled_exception() {
    try {
      throw;
    } catch (const BadResultAccess& failure) {
      return_value(failure.error());
    } catch (...) {
      promise_.state_->exception = std::current_exception();
    }
  }
};

/// Whether a parameter may refer to a temporary, or to what lasts only as long as a handler.
template <class Parameter>
inline constexpr bool may_dangle =
    std::is_rvalue_reference_v<Parameter> ||
    (std::is_reference_v<Parameter> && std::is_const_v<std::remove_reference_t<Parameter>>) ||
    std::is_same_v<Parameter, Message>;

}  // namespace detail
}  // namespace railyard

template <class T, class... Parameters>
struct std::coroutine_traits<railyard::Future<T>, Parameters...> {
  static_assert(!(railyard::detail::may_dangle<Parameters> || ...),
                "a coroutine outlives its caller's temporaries, a lambda's captures and a Message: "
                "write a function that is not const, and pass it values, a Payload or pointers");
  using promise_type = railyard::detail::CoroutinePromise<T>;
};
