#pragma once

#include "pmd/handshake.hpp"

namespace railyard::pmd {

/// How many of one rail's connections may have yet to show a ticket.
std::size_t most_waiting_sockets();

/// The connections of a rail whose carrier is a socket, until each has been admitted or refused.
/// The slow path owns it.
class SocketAcceptor : Immovable {
 public:
  /// Reads what has come, and may keep it in `received`. It gives nothing until the offer is whole,
  /// and then the result of `Handshakes::accept`. A lane takes the socket.
  using Accept = Function<std::optional<Status>(Fd& socket, Buffer& received)>;
  using Send = Function<bool(const Fd& socket, Bytes refusal)>;

  SocketAcceptor(RailContext& context, Accept accept, Send send);

  void add(Fd socket);

 private:
  struct Caller {
    Fd socket;
    Buffer received{};
    bool refused = false;
    Subscription watch{};
  };

  void serve(std::uint64_t id, Caller& caller);
  void refuse(Caller& caller, const Error& reason) const;

  RailContext& context_;
  Accept accept_;
  Send send_;
  WaitingList<std::uint64_t, Caller> callers_;
  std::uint64_t last_id_ = 0;
};

}  // namespace railyard::pmd
