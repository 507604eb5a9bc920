#pragma once

#include "slowpath/event_loop.hpp"

namespace railyard {

/// Accepts the connections of a listening socket, on the loop's thread.
class Listener : Immovable {
 public:
  /// `on_accept` must not destroy the listener.
  Listener(EventLoop& loop, Fd socket, Function<void(Fd)> on_accept);

  [[nodiscard]] const Fd& socket() const { return socket_; }

 private:
  void listen();
  void accept_some();

  EventLoop& loop_;
  Fd socket_;
  Function<void(Fd)> on_accept_;
  Subscription subscription_;
  bool warned_ = false;
};

}  // namespace railyard
