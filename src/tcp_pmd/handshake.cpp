#include "tcp_pmd/handshake.hpp"

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "tcp_pmd/lane.hpp"

namespace railyard::tcp {
namespace {

static_assert(max_refusal_size >= pmd::refusal_detail_size);

// A random choice among 16 nodes misses one of them this often in one of ten million attempts.
constexpr unsigned most_misses = 256;
// Some balancers leave the addresses alone, but there a stranger is more likely a restarted peer.
constexpr unsigned cost_of_untranslated_miss = 8;
// A balancer hangs up if the node that it chose is down, and a proxy does if the peer is. So does a
// crowded node, on a connection whose greeting is late.
constexpr unsigned cost_of_hang_up = 16;
constexpr std::size_t most_missed_kept = 16;
// A neighbour keeps an ARP entry for a second before it believes another.
constexpr Duration pause_for_arp = std::chrono::milliseconds(220);
constexpr unsigned most_pauses = 11;

/// A new socket has room for a whole greeting, so a short write is a failure.
bool send_greeting(const Fd& socket, Bytes body, Errc refusal = {}) {
  const Buffer message = Encoder()
                             .put(Greeting{.refusal = static_cast<std::uint8_t>(refusal),
                                           .size = static_cast<std::uint16_t>(body.size())})
                             .append(body)
                             .take();
  return ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL) == std::ssize(message);
}

Error cannot_connect(const SocketAddress& peer, std::string_view cause) {
  return fail(Errc::unreachable,
              "cannot open a TCP lane to {}: {}; check that the peer runs, and that no firewall "
              "blocks this port",
              peer.to_string(), cause);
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

Connector::Connector(EventLoop& loop, std::vector<Dialler::Way> ways, const pmd::Route& route,
                     Bytes ticket, Callback on_done)
    : loop_(loop),
      ways_(std::move(ways)),
      route_(route),
      ticket_(ticket.begin(), ticket.end()),
      on_done_(std::move(on_done)) {
  dial(Dialler::usual_head_start);
}

Connector::Connector(EventLoop& loop, Error error, Callback on_done)
    : loop_(loop),
      on_done_(std::move(on_done)),
      subscription_(loop.after({}, [this, error = std::move(error)] { finish(error); })) {}

void Connector::dial(Duration head_start) {
  subscription_.reset();
  socket_.reset();
  reader_ = {};
  dialler_ = std::make_unique<Dialler>(
      loop_, ways_, head_start,
      [this](Result<Fd> socket, std::size_t way) { on_dialled(std::move(socket), way); });
}

void Connector::on_dialled(Result<Fd> socket, std::size_t way) {
  if (!socket) {
    const Error& error = socket.error();
    finish(error.code() == Errc::unreachable ? cannot_connect(ways_[way].to, error.detail())
                                             : error);
    return;
  }
  way_ = way;
  socket_ = std::move(*socket);
  send_greeting(socket_, ticket_);  // If this fails, so does the read.
  subscription_ = loop_.watch(socket_.get(), EPOLLIN, [this](std::uint32_t) { on_readable(); });
}

void Connector::on_readable() {
  auto ticket = reader_.read(socket_, ways_[way_].to);
  if (ticket) {
    finish(pmd::Connection{std::make_unique<Lane>(std::move(socket_), route_.keys),
                           std::move(*ticket)});
  } else if (ticket.failed()) {
    subscription_.reset();
    on_refused(ticket.error());
  }
}

void Connector::on_refused(const Error& reason) {
  if (reason.code() == Errc::auth_failed) {
    on_missed(fail(Errc::unreachable,
                   "the node that answers at {} is not the one that was discovered; the peer has "
                   "restarted or given this node up, or a load balancer no longer leads to it",
                   ways_[way_].to.to_string()),
              route_.translated ? 1 : cost_of_untranslated_miss);
  } else if (!reader_.has_begun() || (route_.translated && reason.code() == Errc::protocol)) {
    on_missed(reason, cost_of_hang_up);
  } else if (reason.code() != wrong_interface) {
    finish(reason);
  } else if (++pauses_ <= most_pauses) {
    socket_.reset();
    subscription_ = loop_.after(pause_for_arp, [this] { dial(Dialler::usual_head_start); });
  } else {
    finish(Error(Errc::unreachable, std::string(reason.detail())));
  }
}

/// From now on the ways race with no head start, so that the peer's own address gets its chance.
void Connector::on_missed(const Error& reason, unsigned cost) {
  const Dialler::Way way = ways_[way_];
  ways_.erase(ways_.begin() + static_cast<std::ptrdiff_t>(way_));
  misses_ += cost;
  if (way.to.same_host(route_.remote) && way.to.port() == route_.remote.port() &&
      misses_ < most_misses) {
    ways_.push_back(way);
  }
  if (missed_.size() < most_missed_kept) {
    missed_.push_back(std::move(socket_));
  }
  if (ways_.empty()) {
    finish(reason);
  } else {
    dial({});
  }
}

void Connector::finish(Result<pmd::Connection> result) {
  subscription_.reset();
  socket_.reset();
  missed_.clear();
  const Callback on_done = std::move(on_done_);  // The callback may destroy this object.
  on_done(std::move(result));
}

void Acceptor::add(Fd socket) {
  if (pending_.size() == max_pending_handshakes) {
    refuse(pending_.begin(),
           fail(Errc::peer_limit, "{} TCP lanes are being connected at once; connect again",
                max_pending_handshakes));
    pending_.pop_front();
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
    pending_.erase(handshake);
  });
  // Read at once, since a storm could bring more connections in one turn than may be pending.
  on_readable(handshake);
}

void Acceptor::on_readable(Position handshake) {
  if (handshake->refused) {
    pending_.erase(handshake);
    return;
  }
  const auto ticket = handshake->reader.read(handshake->socket, handshake->peer);
  if (ticket.try_again()) {
    return;
  }
  const Status prepared = ticket ? prepare_(handshake->socket) : ticket.error();
  const auto admission = prepared ? context_.admit(rail_, *ticket) : prepared.error();
  if (!admission) {
    refuse(handshake, admission.error());
    // The connector closes a connection that has met the wrong node, once it has found the right
    // one.
    if (admission.error().code() != Errc::auth_failed) {
      pending_.erase(handshake);
    }
    return;
  }
  Fd socket = std::move(handshake->socket);
  pending_.erase(handshake);
  if (send_greeting(socket, admission->ticket)) {
    admission->on_lane(std::make_unique<Lane>(std::move(socket), admission->keys));
  }
}

void Acceptor::refuse(Position handshake, const Error& reason) {
  if (!std::exchange(handshake->refused, true)) {
    log(LogLevel::debug, "refused a TCP lane from {}: {}", handshake->peer.to_string(),
        reason.detail());
    send_greeting(handshake->socket, as_bytes(reason.detail().substr(0, max_refusal_size)),
                  reason.code());
  }
}

}  // namespace railyard::tcp
