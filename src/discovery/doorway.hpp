#pragma once

#include <map>

#include "slowpath/listener.hpp"

namespace railyard {

/// Of those that have yet to speak, and again of those that have yet to prove themselves. Past this
/// the oldest is dropped, so silent ones cannot keep real peers out. In a storm, real ones wait
/// too.
std::size_t most_waiting_connections();

/// The discovery port. It waits for each connection's first four bytes, which say what it is for,
/// so that TCP lanes can use the same port, and for the whole of a request to resume. The slow path
/// owns it.
class Doorway : Immovable {
 public:
  static constexpr std::size_t magic_size = 4;

  using OnVisitor = Function<void(std::string_view magic, Fd socket, const std::string& origin)>;

  /// `on_visitor` gets the socket with those bytes unread. If they never came, it gets none.
  Doorway(EventLoop& loop, Fd socket, Duration patience, OnVisitor on_visitor);

  /// Also for a connection that came some other way.
  void receive(Fd socket, std::string origin);

 private:
  struct Visitor {
    Fd socket;
    std::string origin;
    Subscription watch;
    Subscription timer;
  };

  void look(std::uint64_t id, std::uint32_t events);
  void pass_on(std::uint64_t id, std::string_view magic);

  EventLoop& loop_;
  Duration patience_;
  OnVisitor on_visitor_;
  std::map<std::uint64_t, Visitor> visitors_;  ///< oldest first
  std::uint64_t last_id_ = 0;
  Listener listener_;
};

}  // namespace railyard
