#include "peer.hpp"

namespace railyard::nixl_plugin {

bool is_disconnect(const Error& error) {
  switch (error.code()) {
    case Errc::unreachable:
    case Errc::rejected:
    case Errc::peer_lost:
    case Errc::peer_restarted:
    case Errc::closed:
    case Errc::protocol:
    case Errc::stale_key:
      return true;
    default:
      return false;
  }
}

Error without_try_again(const Error& error) {
  return error.code() != Errc::try_again
             ? error
             : Error(Errc::no_memory,
                     "too many transfers and notifications wait for this peer; let some end, or "
                     "raise RAILYARD_BACKLOG");
}

Result<Session> Peer::session() {
  const std::lock_guard lock(mutex_);
  if (const Status dialled = dial_if_down(); !dialled) {
    return dialled.error();
  }
  return session_;
}

Status Peer::notify(std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (const Status dialled = dial_if_down(); !dialled || !loss_) {
    return dialled ? loss_ : dialled;
  }
  const Status sent = session_.send(notification_handler, as_bytes(text), on_host);
  return sent ? sent : without_try_again(sent.error());
}

Status Peer::dial_if_down() {
  const Status previous = session_ ? session_.status() : Status();
  if (session_ && previous) {
    return {};
  }
  auto dialled = worker_.connect(address_, {.greeting = as_bytes(greeting_)});
  if (!dialled) {
    return dialled.error();
  }
  session_ = std::move(*dialled);
  loss_ = previous;
  if (!loss_) {
    const auto on_answer = [weak = weak_from_this()](const Status& answered) {
      if (const auto peer = weak.lock(); peer && answered) {
        const std::lock_guard lock(peer->mutex_);
        peer->loss_ = {};
      }
    };
    // A new session refuses a flush only if it is down already.
    std::ignore = session_.flush({.on_done = on_answer});
  }
  return {};
}

}  // namespace railyard::nixl_plugin
