#include "tcp_pmd/carrier.hpp"

#include "base/text.hpp"
#include "tcp_pmd/lane.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::tcp {
namespace {

// A random choice among 16 nodes misses one of them this often in one of ten million attempts.
constexpr unsigned most_misses = 256;
// Some balancers leave the addresses alone, but there a stranger is more likely a restarted peer.
constexpr unsigned cost_of_untranslated_miss = 8;
// A balancer hangs up if the node that it chose is down, and a proxy does if the peer is. So does a
// crowded node, on a connection whose offer is late.
constexpr unsigned cost_of_hang_up = 16;
constexpr std::size_t most_missed_kept = 16;
// A neighbour keeps an ARP entry for a second before it believes another.
constexpr Duration pause_for_arp = std::chrono::milliseconds(220);
constexpr unsigned most_pauses = 11;

Error ended_early(const SocketAddress& peer, std::string_view cause) {
  return fail(Errc::unreachable,
              "the TCP connection to {} ended during a lane's handshake: {}; see the peer's log",
              peer.to_string(), cause);
}

/// A load balancer hands each connection to any of its nodes, and only the one that was discovered
/// knows the ticket, so the carrier dials until it meets that one.
class Carrier final : public pmd::Carrier {
 public:
  Carrier(pmd::Request& request, std::vector<Dialler::Way> ways)
      : pmd::Carrier(request), ways_(std::move(ways)) {}

  Status start() override {
    received_.clear();
    // After a miss the ways race with no head start, so that the peer's own address gets its turn.
    dialler_.emplace(request_.loop(), ways_, misses_ == 0 ? Dialler::usual_head_start : Duration(),
                     [this](Result<Fd> socket, std::size_t way) { on_dialled(socket, way); });
    return {};
  }

  [[nodiscard]] bool has_reached_host() const override {
    return SocketAddress::remote_of(socket_).family() != AF_UNSPEC;
  }

 private:
  void on_dialled(Result<Fd>& socket, std::size_t way) {
    if (socket) {
      way_ = way;
      socket_ = std::move(*socket);
      // If this fails, so does the read.
      send_message(socket_, pmd::encode_ticket(request_.ticket()));
      request_.when_readable(socket_, [this] { return take_answer(); });
    } else if (socket.error().code() == Errc::unreachable) {
      request_.finish(fail(Errc::unreachable,
                           "cannot open a TCP lane to {}: {}; check that the peer runs, and that "
                           "no firewall blocks this port",
                           ways_[way].to.to_string(), socket.error().detail()));
    } else {
      request_.finish(socket.error());
    }
  }

  Status take_answer() {
    const auto ticket = receive_ticket(socket_, ways_[way_].to, received_);
    if (ticket && *ticket) {
      request_.finish(std::make_unique<Lane>(std::move(socket_), request_.route().keys), **ticket);
      return {};
    }
    return ticket ? on_refused(ticket->error()) : Status();
  }

  Status on_refused(const Error& reason) {
    const bool translated = request_.route().translated;
    if (reason.code() == Errc::auth_failed) {
      return on_missed(
          fail(Errc::unreachable,
               "the node that answers at {} is not the one that was discovered; the peer has "
               "restarted or given this node up, or a load balancer no longer leads to it",
               ways_[way_].to.to_string()),
          translated ? 1 : cost_of_untranslated_miss);
    }
    if (received_.empty() || (translated && reason.code() == Errc::protocol)) {
      return on_missed(reason, cost_of_hang_up);
    }
    if (reason.code() != wrong_interface) {
      return reason;
    }
    request_.after(pause_for_arp, [this] { return start(); });
    socket_.reset();
    return ++pauses_ <= most_pauses ? Status()
                                    : Error(Errc::unreachable, std::string(reason.detail()));
  }

  Status on_missed(const Error& reason, unsigned cost) {
    const Dialler::Way way = ways_[way_];
    const SocketAddress& discovered = request_.route().remote;
    ways_.erase(ways_.begin() + static_cast<std::ptrdiff_t>(way_));
    misses_ += cost;
    if (way.to.same_host(discovered) && way.to.port() == discovered.port() &&
        misses_ < most_misses) {
      ways_.push_back(way);
    }
    request_.after({}, [this] { return start(); });
    if (missed_.size() < most_missed_kept) {
      missed_.push_back(std::move(socket_));
    }
    socket_ = {};
    return ways_.empty() ? reason : Status();
  }

  std::vector<Dialler::Way> ways_;
  std::optional<Dialler> dialler_;
  std::size_t way_ = 0;  ///< of `socket_`
  unsigned misses_ = 0;
  unsigned pauses_ = 0;
  /// Connections to the wrong nodes, which count against those with a balancer that goes by load.
  std::vector<Fd> missed_;
  Buffer received_;
  Fd socket_;
};

}  // namespace

/// A new socket has room for a whole message, so a short write is a failure.
bool send_message(const Fd& socket, Bytes message) {
  const Buffer whole = Encoder().put(lane_magic).append(message).take();
  return ::send(socket.get(), whole.data(), whole.size(), MSG_NOSIGNAL) == std::ssize(whole);
}

std::optional<Result<Bytes>> receive_ticket(const Fd& socket, const SocketAddress& peer,
                                            Buffer& received) {
  while (true) {
    Decoder decoder(received);
    if (decoder.get<std::array<char, 4>>() != lane_magic && decoder.ok()) {
      return fail(
          Errc::protocol,
          "{} sent {}, which does not begin a Railyard lane; check the address and the port",
          peer.to_string(), quote(as_text(received)));
    }
    const std::size_t size = pmd::offer_size(decoder.ok() ? decoder.rest() : Bytes());
    const std::size_t had = received.size();
    if (had == lane_magic.size() + size || size > pmd::max_offer_size) {
      return pmd::decode_ticket(decoder.rest());
    }
    received.resize(lane_magic.size() + size);
    const ssize_t count = ::recv(socket.get(), &received[had], received.size() - had, 0);
    const int number = errno;
    received.resize(had + static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    if (count < 0 && (number == EAGAIN || number == EINTR)) {
      return std::nullopt;
    }
    if (count <= 0) {
      return ended_early(peer, count == 0 ? "the peer closed it" : errno_text(number));
    }
  }
}

Status add_carrier(pmd::Request& request, std::vector<Dialler::Way> ways) {
  return request.add_carrier<Carrier>(std::move(ways));
}

Status accept(pmd::Handshakes& handshakes, Fd& socket, Bytes ticket) {
  return handshakes.accept(ticket, [&socket](const pmd::Admission& admission) -> pmd::MadeLane {
    if (!send_message(socket, pmd::encode_ticket(admission.ticket))) {
      return system_error("answer a TCP lane's handshake");
    }
    return std::make_unique<Lane>(std::move(socket), admission.keys);
  });
}

}  // namespace railyard::tcp
