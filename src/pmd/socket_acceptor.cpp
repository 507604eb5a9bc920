#include "pmd/socket_acceptor.hpp"

#include "base/descriptors.hpp"
#include "base/log.hpp"
#include "base/units.hpp"

namespace railyard::pmd {

std::size_t most_waiting_sockets() {
  return std::clamp<std::size_t>(descriptor_limit() / 8, 1, 1024);
}

SocketAcceptor::SocketAcceptor(RailContext& context, Accept accept, Send send)
    : context_(context),
      accept_(std::move(accept)),
      send_(std::move(send)),
      callers_(context.loop, context.connect_timeout, most_waiting_sockets(),
               [this](Caller& caller, bool timed_out) {
                 refuse(caller,
                        timed_out ? fail(Errc::timed_out, "no ticket came within {}; connect again",
                                         format_duration(context_.connect_timeout))
                                  : Error(Errc::peer_limit,
                                          "too many lanes are being connected; connect again"));
               }) {}

void SocketAcceptor::add(Fd socket) {
  // Read at once, since a storm could bring more connections in one turn than may wait.
  const std::uint64_t id = ++last_id_;
  serve(id, callers_.add(id, {std::move(socket)}));
}

void SocketAcceptor::serve(std::uint64_t id, Caller& caller) {
  caller.watch.reset();  // The socket may be about to pass to a worker.
  const auto outcome = caller.refused ? Status() : accept_(caller.socket, caller.received);
  if (outcome && !*outcome) {
    refuse(caller, outcome->error());
  }
  // A connection that has met the wrong node counts against it with a balancer that goes by load,
  // so the connector keeps it until it has found the right one.
  if (!outcome || (!*outcome && outcome->error().code() == Errc::auth_failed)) {
    caller.watch = context_.loop.watch(caller.socket.get(), EPOLLIN,
                                       [this, id, &caller](std::uint32_t) { serve(id, caller); });
  } else {
    callers_.erase(id);
  }
}

void SocketAcceptor::refuse(Caller& caller, const Error& reason) const {
  if (!std::exchange(caller.refused, true)) {
    const SocketAddress from = SocketAddress::remote_of(caller.socket);
    log(LogLevel::debug, "refused a lane from {}: {}",
        from.family() != AF_UNSPEC ? from.to_string() : "this host", reason.detail());
    send_(caller.socket, encode_refusal(reason));
  }
}

}  // namespace railyard::pmd
