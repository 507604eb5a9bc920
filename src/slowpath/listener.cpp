#include "slowpath/listener.hpp"

#include <sys/socket.h>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"

namespace railyard {
namespace {

constexpr int accepts_per_turn = 32;
constexpr auto pause_when_exhausted = std::chrono::milliseconds(100);

}  // namespace

Listener::Listener(EventLoop& loop, Fd socket, Function<void(Fd)> on_accept)
    : loop_(loop), socket_(std::move(socket)), on_accept_(std::move(on_accept)) {
  listen();
}

void Listener::listen() {
  subscription_ = loop_.watch(socket_.get(), EPOLLIN, [this](std::uint32_t) { accept_some(); });
}

void Listener::accept_some() {
  for (int count = 0; count < accepts_per_turn; ++count) {
    Fd connection =
        closed_on_fork(::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (connection) {
      warned_ = false;
      on_accept_(std::move(connection));
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
      const Error error = system_error("accept a connection");
      if (!std::exchange(warned_, true)) {
        log(LogLevel::warning, "{}", error.detail());
      }
      // The socket stays readable, and would make the loop spin.
      subscription_ = loop_.after(pause_when_exhausted, [this] { listen(); });
      return;
    } else {
      return;
    }
  }
}

}  // namespace railyard
