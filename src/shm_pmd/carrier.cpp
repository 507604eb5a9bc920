#include "shm_pmd/carrier.hpp"

#include <array>

#include "base/random.hpp"

namespace railyard::shm {
namespace {

// Thousands of attempts may be waiting for a full backlog, and must leave the CPU to its listener.
constexpr Duration redial_pause = std::chrono::milliseconds(50);

Error hung_up() {
  return {Errc::unreachable, "the peer hung up while shared memory was being set up"};
}

Result<pmd::Offer<Terms>> offer_in(const Packet& packet) {
  return packet.state == Packet::State::arrived ? pmd::decode_offer<Terms>(packet.bytes)
                                                : hung_up();
}

/// One end of a lane that is being made.
class PendingLane {
 public:
  PendingLane(Role role, pmd::Port& port, bool attach)
      : role_(role),
        port_(static_cast<Port&>(port)),
        ours_{random_value<std::uint64_t>(), has_membarrier() ? 1U : 0U, {}} {
    if (attach) {
      token_word_ = std::make_unique<const std::uint64_t>(random_value<std::uint64_t>());
      ours_.token = {reinterpret_cast<std::uintptr_t>(token_word_.get()), *token_word_};
    }
  }

  /// The connector has no `segment` to send.
  Status send_offer(const Fd& socket, Bytes ticket, const Fd& segment = {}) const {
    const std::array files{port_.doorbell_file().get(), segment.get()};
    if (send_packet(socket, pmd::encode_offer(ours_, ticket),
                    std::span(files).first(segment ? 2 : 1))) {
      return {};
    }
    return errno == EPIPE || errno == ECONNRESET ? hung_up()
                                                 : system_error("pass shared memory to the peer");
  }

  /// Maps the memory of both ends, after which `build` cannot fail.
  Status map(const Fd& peer_doorbell, const Fd& segment) {
    if (!peer_doorbell || !segment) {
      return fail(Errc::system,
                  "the descriptors of the shared memory did not arrive; raise the descriptor limit "
                  "(ulimit -n)");
    }
    auto doorbell = Doorbell::map(peer_doorbell);
    auto mapping = doorbell ? Mapping::of(segment, segment_size) : doorbell.error();
    if (!mapping) {
      return mapping.error();
    }
    peer_doorbell_ = std::move(*doorbell);
    segment_ = std::move(*mapping);
    return {};
  }

  pmd::MadeLane build(Fd socket, const Terms& theirs) {
    const pid_t peer = peer_credentials(socket).value_or(ucred{}).pid;
    return std::make_unique<Lane>(LaneParts{
        .role = role_,
        .segment = std::move(segment_),
        .channel = std::make_shared<const Channel>(
            Channel{std::move(socket), port_.doorbell(), std::move(peer_doorbell_)}),
        .own_salt = ours_.salt,
        .peer_salt = theirs.salt,
        .sleeper_pays = ours_.has_membarrier != 0 && theirs.has_membarrier != 0,
        .attachment = {std::move(token_word_), peer, theirs.token},
    });
  }

 private:
  Role role_;
  Port& port_;
  std::unique_ptr<const std::uint64_t> token_word_;
  Terms ours_;
  Mapping segment_;
  std::shared_ptr<Doorbell> peer_doorbell_;
};

class Carrier final : public pmd::Carrier {
 public:
  Carrier(pmd::Request& request, const Address& peer, bool attach)
      : pmd::Carrier(request),
        name_(peer.socket_name()),
        pending_(Role::connector, *request.port(), attach) {}

  Status start() override {
    auto socket = connect_local(name_, SOCK_SEQPACKET);
    if (socket.try_again()) {
      request_.after(redial_pause, [this] { return start(); });
      return {};
    }
    if (!socket) {
      return socket.error();
    }
    socket_ = std::move(*socket);
    request_.when_readable(socket_, [this] { return take_answer(); });
    return pending_.send_offer(socket_, request_.ticket());
  }

 private:
  Status take_answer() {
    std::array<std::byte, pmd::max_offer_size> room{};
    const Packet packet = receive_packet(socket_, room);
    if (packet.state == Packet::State::none) {
      return {};
    }
    const auto offer = offer_in(packet);
    Status mapped = offer ? pending_.map(packet.files[0], packet.files[1]) : offer.error();
    if (mapped) {
      request_.finish(pending_.build(std::move(socket_), offer->terms), offer->ticket);
    }
    return mapped;
  }

  std::string name_;
  PendingLane pending_;
  Fd socket_;
};

}  // namespace

Status add_carrier(pmd::Request& request, const Address& peer, bool attach) {
  return request.add_carrier<Carrier>(peer, attach);
}

std::optional<Status> accept(pmd::Handshakes& handshakes, Fd& socket, bool attach) {
  std::array<std::byte, pmd::max_offer_size> room{};
  const Packet packet = receive_packet(socket, room);
  if (packet.state == Packet::State::none) {
    return std::nullopt;
  }
  const auto offer = offer_in(packet);
  if (!offer) {
    return offer.error();
  }
  return handshakes.accept(offer->ticket, [&](const pmd::Admission& admission) {
    PendingLane pending(Role::acceptor, *admission.port, attach);
    const auto segment = create_shared_memory("railyard-lane", segment_size);
    Status ready = segment ? pending.map(packet.files[0], *segment) : segment.error();
    ready = ready ? pending.send_offer(socket, admission.ticket, *segment) : ready;
    return ready ? pending.build(std::move(socket), offer->terms) : ready.error();
  });
}

}  // namespace railyard::shm
