#pragma once

#include <vector>

#include "base/socket.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard {

/// Makes one TCP connection by whichever of several ways answers first, as in RFC 8305. Each way
/// begins when the one before has failed or has had its head start, and none is given up for being
/// slow. The loop's thread owns it, and keeps its own deadline.
class Dialler : Immovable {
 public:
  static constexpr Duration usual_head_start = std::chrono::milliseconds(250);

  /// The arguments of `connect_tcp`.
  struct Way {
    SocketAddress to;
    std::optional<SocketAddress> from{};
    unsigned interface = 0;
  };
  /// Gets the socket and the index of its way, or else the first way's error. It runs once, later,
  /// and may destroy the dialler.
  using Callback = Function<void(Result<Fd>, std::size_t way)>;

  /// There is at least one way.
  Dialler(EventLoop& loop, std::vector<Way> ways, Duration head_start, Callback on_done);

  /// Adds a way after the others.
  void add(const Way& way);

 private:
  struct Call {
    Fd socket;
    Subscription watch;
  };

  void begin_next();
  void on_ready(std::size_t way);
  void on_failed(std::size_t way, const Error& error);
  void finish(Result<Fd> socket, std::size_t way);

  EventLoop& loop_;
  std::vector<Way> ways_;
  Duration head_start_;
  Callback on_done_;
  std::vector<Call> calls_;  ///< for the ways that have begun
  std::size_t failures_ = 0;
  Error first_error_ = Errc::unreachable;
  Subscription timer_;
};

}  // namespace railyard
