#pragma once

#include "slowpath/listener.hpp"
#include "slowpath/waiting_list.hpp"

namespace railyard {

/// The most connections that may have yet to speak, and also the most that may have yet to prove
/// themselves. Past this the oldest is dropped, so that silent ones cannot keep real peers out. In
/// a storm, real ones wait too.
std::size_t most_waiting_connections();

/// The discovery port. It waits for each connection's first four bytes, which say what it is for,
/// so that TCP lanes can use the same port. The slow path owns it.
class DiscoveryListener : Immovable {
 public:
  static constexpr std::size_t magic_size = 4;

  using OnConnection = Function<void(std::string_view magic, Fd socket, const std::string& origin)>;

  /// `on_connection` gets each socket with its first bytes unread, and an empty magic if they did
  /// not come within `timeout`.
  DiscoveryListener(EventLoop& loop, Fd socket, Duration timeout, OnConnection on_connection);

  /// Waits for a connection's first bytes. It may have come by another way than the port.
  void receive(Fd socket, std::string origin);

 private:
  struct Incoming {
    Fd socket;
    std::string origin;
    Subscription watch{};
  };

  /// Hands the socket on if its magic has come, or if this is its `last_chance`. Says whether it
  /// did.
  bool dispatch(Incoming& incoming, bool last_chance);

  EventLoop& loop_;
  Duration timeout_;
  OnConnection on_connection_;
  WaitingList<std::uint64_t, Incoming> incoming_;
  std::uint64_t last_id_ = 0;
  Listener listener_;
};

}  // namespace railyard
