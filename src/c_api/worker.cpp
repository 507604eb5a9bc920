// Workers, and the life of their sessions.

#include "c_api/options.hpp"

namespace railyard::c {
namespace {

/// Calls the application's `release`, if it has one, when the last copy goes.
std::shared_ptr<void> released_by(void (*release_data)(void*), void* data) {
  return {data, [release_data](void* owned) {
            if (release_data != nullptr) {
              release_data(owned);
            }
          }};
}

template <class Handler>
Handler handler_of(const ry_handler* given) {
  if (given == nullptr) {
    return {};
  }
  const ry_handler handler = read_struct(given);
  if (handler.callback != nullptr && handler.queue == nullptr) {
    return [callback = Callback{handler.callback, handler.context},
            context = released_by(handler.release, handler.context)](auto&&... arguments) {
      return callback(std::forward<decltype(arguments)>(arguments)...);
    };
  }
  if constexpr (!std::is_same_v<Handler, AcceptHandler>) {
    if (handler.queue != nullptr && handler.callback == nullptr && handler.release == nullptr) {
      return borrow(handler.queue)->handler(queue_context(handler.context));
    }
  }
  refuse(
      "a handler needs either a callback, or a queue and no release, and an accept handler needs a "
      "callback; set just one");
}

ConnectOptions connect_options_of(const ry_connect_options* given) {
  const ry_connect_options options = given != nullptr ? read_struct(given) : ry_connect_options{};
  return {.worker = options.has_worker ? std::optional(options.worker) : std::nullopt,
          .greeting = bytes_at(options.greeting, options.greeting_size),
          .local_nid = text_or_empty(options.local_nid),
          .peer_nid = text_or_empty(options.peer_nid),
          .retry_until = Deadline(Duration(options.retry_until))};
}

}  // namespace
}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_worker* ry_worker_retain(ry_worker* worker) {
  return worker != nullptr ? give<ry_worker>(*borrow(worker)) : nullptr;
}

void ry_worker_release(ry_worker* worker) { drop(worker); }

unsigned ry_worker_index(ry_worker* worker) {
  return guard_or(0U, [&] { return borrow(worker)->index(); });
}

ry_status ry_worker_on_message(ry_worker* worker, uint16_t id, const ry_handler* handler) {
  return guard([&] { borrow(worker)->on_message(id, handler_of<MessageHandler>(handler)); });
}

ry_status ry_worker_on_call(ry_worker* worker, uint16_t id, const ry_handler* handler) {
  return guard([&] { borrow(worker)->on_call(id, handler_of<CallHandler>(handler)); });
}

ry_status ry_worker_on_session(ry_worker* worker, const ry_handler* handler) {
  return guard([&] { borrow(worker)->on_session(handler_of<SessionHandler>(handler)); });
}

ry_status ry_worker_on_accept(ry_worker* worker, const ry_handler* handler) {
  return guard([&] { borrow(worker)->on_accept(handler_of<AcceptHandler>(handler)); });
}

ry_status ry_worker_connect(ry_worker* worker, const char* address,
                            const ry_connect_options* options, ry_session** session) {
  return guard_into(session, [&] {
    return borrow(worker)->connect(require(address), connect_options_of(options));
  });
}

ry_status ry_worker_post(ry_worker* worker, void (*task)(void*), void* context) {
  return guard(
      [&] { return borrow(worker)->post([run = require(task), context] { run(context); }); });
}

ry_status ry_worker_start_timer(ry_worker* worker, const ry_options* options, uint64_t* timer) {
  return guard_into(timer, [&] {
    const GivenOptions given(options, GivenOptions::deadline);
    return given.start<Completion>([&](Completion on_done) {
      return borrow(worker)->start_timer(given.limit(), std::move(on_done));
    });
  });
}

void ry_worker_cancel_timer(ry_worker* worker, uint64_t timer) {
  guard([&] { borrow(worker)->cancel(TimerId{timer}); });
}

ry_status ry_worker_attach(ry_worker* worker) {
  return guard([&] { return borrow(worker)->attach(); });
}

ry_status ry_worker_detach(ry_worker* worker) {
  return guard([&] { return borrow(worker)->detach(); });
}

bool ry_worker_attached(ry_worker* worker) {
  return guard_or(false, [&] { return borrow(worker)->attached(); });
}

size_t ry_worker_poll(ry_worker* worker) {
  return guard_or<size_t>(0, [&] { return borrow(worker)->poll(); });
}

size_t ry_worker_poll_or_sleep(ry_worker* worker, ry_deadline deadline) {
  return guard_or<size_t>(0, [&] { return borrow(worker)->poll_or_sleep(deadline_of(deadline)); });
}

int ry_worker_fd(ry_worker* worker) {
  return guard_or(-1, [&] { return borrow(worker)->fd(); });
}

bool ry_worker_prepare_wait(ry_worker* worker) {
  return guard_or(false, [&] { return borrow(worker)->prepare_wait(); });
}

ry_session* ry_session_retain(ry_session* session) { return give<ry_session>(*borrow(session)); }

void ry_session_release(ry_session* session) { drop(session); }

void ry_session_close(ry_session* session, ry_deadline deadline) {
  guard([&] {
    deadline != 0 ? borrow(session)->close(deadline_of(deadline)) : borrow(session)->close();
  });
}

ry_status ry_session_status(ry_session* session) {
  return guard([&] { return borrow(session)->status(); });
}

ry_status ry_session_describe(ry_session* session, ry_session_info** info) {
  return guard_into(info, [&] { return borrow(require(session))->info(); });
}

ry_status ry_session_set_user_data(ry_session* session, void* data, void (*release)(void*)) {
  return guard([&] {
    std::shared_ptr<void> owned = released_by(release, data);
    borrow(require(session))->set_user_data(std::move(owned));
  });
}

void* ry_session_user_data(ry_session* session) { return borrow(session)->user_data(); }

ry_status ry_session_set_source(ry_session* session, uint32_t source) {
  return guard([&] { return borrow(session)->set_source(source); });
}

void ry_session_cancel(ry_session* session, uint64_t operation) {
  guard([&] { borrow(session)->cancel(OperationId{operation}); });
}

}  // extern "C"
