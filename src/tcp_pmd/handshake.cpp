#include "tcp_pmd/handshake.hpp"

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "tcp_pmd/lane.hpp"

namespace railyard::tcp {
namespace {

static_assert(max_refusal_size >= pmd::refusal_detail_size);

/// A new socket has room for a whole greeting, so a short write is a failure.
bool send_greeting(const Fd& socket, Bytes body, Errc refusal = {}) {
  const Buffer message = Encoder()
                             .put(Greeting{.refusal = static_cast<std::uint8_t>(refusal),
                                           .size = static_cast<std::uint16_t>(body.size())})
                             .append(body)
                             .take();
  return ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL) == std::ssize(message);
}

Error cannot_connect(const SocketAddress& peer, int number) {
  return fail(Errc::unreachable,
              "cannot open a TCP lane to {}: {}; check that the peer runs, and that no firewall "
              "blocks this port",
              peer.to_string(), errno_text(number));
}

}  // namespace

Status GreetingReader::read_up_to(std::size_t size, const Fd& socket, const SocketAddress& peer) {
  const std::size_t had = received_.size();
  if (had >= size) {
    return {};
  }
  received_.resize(size);
  const ssize_t count = ::recv(socket.get(), received_.data() + had, size - had, 0);
  const int number = errno;
  received_.resize(had + static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  if (count == 0 || (count < 0 && number != EAGAIN && number != EINTR)) {
    return fail(Errc::unreachable,
                "the TCP connection to {} ended during a lane's handshake: {}; see the peer's log",
                peer.to_string(), count == 0 ? "the peer closed it" : errno_text(number));
  }
  return received_.size() == size ? Status() : Error(Errc::try_again);
}

Result<Buffer> GreetingReader::read(const Fd& socket, const SocketAddress& peer) {
  if (const Status header = read_up_to(sizeof(Greeting), socket, peer); !header) {
    return header.error();
  }
  const auto greeting = load<Greeting>(received_.data());
  if (greeting.magic == lane_magic && greeting.version != stream_version) {
    return fail(Errc::incompatible,
                "the nodes' TCP drivers speak versions {} and {}; run the same release on both",
                stream_version, greeting.version);
  }
  if (greeting.magic != lane_magic ||
      greeting.size > (greeting.refusal == 0 ? pmd::max_ticket_size : max_refusal_size)) {
    return fail(Errc::protocol,
                "{} sent {}, which does not begin a Railyard lane; check the address and the port",
                peer.to_string(), quote(as_text(received_)));
  }
  if (const Status rest = read_up_to(sizeof greeting + greeting.size, socket, peer); !rest) {
    return rest.error();
  }
  const Bytes body = Bytes(received_).subspan(sizeof greeting);
  if (greeting.refusal != 0) {
    return Error(errc_from_wire(greeting.refusal), printable(as_text(body)));
  }
  return Buffer(body.begin(), body.end());
}

Connector::Connector(EventLoop& loop, const SocketAddress& to,
                     const std::optional<SocketAddress>& from, Bytes ticket, Callback on_done)
    : loop_(loop), peer_(to), ticket_(ticket.begin(), ticket.end()), on_done_(std::move(on_done)) {
  auto socket = connect_tcp(to, from);
  if (!socket) {
    fail_later(socket.error());
    return;
  }
  socket_ = std::move(*socket);
  subscription_ = loop_.watch(socket_.get(), EPOLLOUT, [this](std::uint32_t) { on_connected(); });
}

Connector::Connector(EventLoop& loop, Error error, Callback on_done)
    : loop_(loop), on_done_(std::move(on_done)) {
  fail_later(std::move(error));
}

void Connector::fail_later(Error error) {
  subscription_ = loop_.after({}, [this, error = std::move(error)] { finish(error); });
}

void Connector::on_connected() {
  // A failed connect reports its error through the send.
  if (!send_greeting(socket_, ticket_)) {
    finish(cannot_connect(peer_, errno));
    return;
  }
  subscription_.reset();
  subscription_ = loop_.watch(socket_.get(), EPOLLIN, [this](std::uint32_t) { on_readable(); });
}

void Connector::on_readable() {
  auto ticket = reader_.read(socket_, peer_);
  if (ticket) {
    finish(pmd::Connection{std::make_unique<Lane>(std::move(socket_)), std::move(*ticket)});
  } else if (ticket.failed()) {
    finish(ticket.error());
  }
}

void Connector::finish(Result<pmd::Connection> result) {
  subscription_.reset();
  socket_.reset();
  const Callback on_done = std::move(on_done_);  // The callback may destroy this object.
  on_done(std::move(result));
}

void Acceptor::add(Fd socket) {
  if (pending_.size() == max_pending_handshakes) {
    refuse(pending_.begin(),
           fail(Errc::peer_limit, "{} TCP lanes are being connected at once; connect again",
                max_pending_handshakes));
  }
  const auto handshake = pending_.emplace(pending_.end());
  handshake->peer = SocketAddress::remote_of(socket);
  handshake->socket = std::move(socket);
  handshake->watch =
      context_.loop.watch(handshake->socket.get(), EPOLLIN,
                          [this, handshake](std::uint32_t) { on_readable(handshake); });
  handshake->timer = context_.loop.after(context_.connect_timeout, [this, handshake] {
    refuse(handshake, fail(Errc::timed_out, "no ticket came within {}; connect again",
                           format_duration(context_.connect_timeout)));
  });
  // Read at once, since a storm could bring more connections in one turn than may be pending.
  on_readable(handshake);
}

void Acceptor::on_readable(Position handshake) {
  const auto ticket = handshake->reader.read(handshake->socket, handshake->peer);
  if (ticket.try_again()) {
    return;
  }
  const auto admission = ticket ? context_.admit(rail_, *ticket) : ticket.error();
  if (!admission) {
    refuse(handshake, admission.error());
    return;
  }
  Fd socket = std::move(handshake->socket);
  pending_.erase(handshake);
  if (send_greeting(socket, admission->ticket)) {
    admission->on_lane(std::make_unique<Lane>(std::move(socket)));
  }
}

void Acceptor::refuse(Position handshake, const Error& reason) {
  log(LogLevel::debug, "refused a TCP lane from {}: {}", handshake->peer.to_string(),
      reason.detail());
  send_greeting(handshake->socket, as_bytes(reason.detail().substr(0, max_refusal_size)),
                reason.code());
  pending_.erase(handshake);
}

}  // namespace railyard::tcp
