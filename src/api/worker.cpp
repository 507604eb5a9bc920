// The public `Worker`.

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "node/slow_path.hpp"
#include "session/session_core.hpp"
#include "session/user_timers.hpp"

namespace railyard {
namespace {

WorkerCore& core_of(const Worker& worker) { return Access::shared<WorkerCore>(worker); }

template <class... Arguments>
void set_handler(SessionHost& host, Arguments... arguments) {
  if (host.owner().is_caller()) {
    host.handlers().set(std::move(arguments)...);
  } else {
    host.loop().mailbox().post([&host, ... arguments = std::move(arguments)]() mutable {
      host.handlers().set(std::move(arguments)...);
    });
  }
}

Result<std::optional<Nid>> parse_nid(std::string_view text) {
  if (text.empty()) {
    return std::optional<Nid>();
  }
  const auto nid = Nid::parse(text);
  return nid ? Result<std::optional<Nid>>(*nid) : nid.error();
}

}  // namespace

unsigned Worker::index() const noexcept { return core_of(*this).host()->index(); }

void Worker::on_message(HandlerId id, MessageHandler handler) const {
  set_handler(*core_of(*this).host(), id, std::move(handler));
}

void Worker::on_call(HandlerId id, CallHandler handler) const {
  set_handler(*core_of(*this).host(), id, std::move(handler));
}

void Worker::on_session(SessionHandler handler) const {
  set_handler(*core_of(*this).host(), std::move(handler));
}

void Worker::on_accept(AcceptHandler handler) const {
  set_handler(*core_of(*this).host(), std::move(handler));
}

Result<Session> Worker::connect(std::string_view address, const ConnectOptions& options) const {
  const auto endpoint = in_forked_child() ? forked_child_error() : Endpoint::parse_peer(address);
  if (!endpoint) {
    return endpoint.error();
  }
  if (options.greeting.size() > max_greeting_size) {
    return fail(Errc::too_large, "a greeting can have {} bytes; send the rest as a message",
                max_greeting_size);
  }
  if (options.worker >= Ticket::any_worker) {
    return fail(Errc::invalid_argument, "no peer has a worker {}", *options.worker);
  }
  const auto local = parse_nid(options.local_nid);
  const auto remote = parse_nid(options.peer_nid);
  if (!local || !remote) {
    return (local ? remote : local).error();
  }
  Buffer greeting(options.greeting.size());
  if (const Status copied = copy_memory(greeting, options.greeting); !copied) {
    return copied.error();
  }
  const std::shared_ptr<SessionHost>& host = core_of(*this).host();
  SessionRef session =
      SessionCore::create(host, SessionCore::Role::connector, endpoint->to_string(), greeting);
  if (host->owner().is_caller() && !host->draining()) {
    session->join();
  } else if (host->owner().is_caller() ||
             !host->loop().mailbox().post([session] { session->join(); })) {
    return Error(Errc::shut_down);
  }
  auto handle = Access::make<Session>(*session);
  core_of(*this).slow_path().connect(std::move(session), *endpoint,
                                     {options.worker, {*local, *remote}}, options.retry_until);
  return handle;
}

Status Worker::post(Function<void()> task) const {
  SessionHost& host = *core_of(*this).host();
  if (host.loop().mailbox().crowded()) {
    return Error(Errc::try_again);
  }
  const bool taken = host.loop().mailbox().post([&host, task = std::move(task)] {
    host.note_activity();
    host.run(task);
  });
  return taken ? Status() : Error(Errc::shut_down);
}

Result<TimerId> Worker::start_timer(Deadline when, Completion on_done) const {
  if (in_forked_child()) {
    return forked_child_error();
  }
  if (!on_done) {
    return fail(Errc::invalid_argument, "a timer needs a callback");
  }
  return core_of(*this).host()->user_timers().start(when, std::move(on_done));
}

void Worker::cancel(TimerId timer) const { core_of(*this).host()->user_timers().cancel(timer); }

Status Worker::attach() const { return core_of(*this).try_attach(); }

Status Worker::detach() const { return core_of(*this).detach(); }

bool Worker::attached() const noexcept { return core_of(*this).host()->owner().is_caller(); }

std::size_t Worker::poll() const { return core_of(*this).try_poll(); }

std::size_t Worker::poll_or_sleep(Deadline deadline) const {
  return core_of(*this).try_poll_or_sleep(deadline);
}

int Worker::fd() const noexcept { return core_of(*this).host()->loop().fd(); }

bool Worker::prepare_wait() const { return core_of(*this).try_prepare_wait(); }

}  // namespace railyard
