#include "shm_pmd/rail.hpp"

#include <array>
#include <map>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "shm_pmd/address.hpp"
#include "shm_pmd/handshake.hpp"
#include "slowpath/listener.hpp"

namespace railyard::shm {
namespace {

// The most connections that may wait to show a ticket. A further one replaces the oldest.
constexpr std::size_t max_incoming = 128;
// Thousands of attempts may be waiting for a full backlog, and must leave the CPU to its listener.
constexpr Duration redial_pause = std::chrono::milliseconds(50);

/// Returns nothing if no packet has come yet.
std::optional<Result<Hello>> receive_hello(const Fd& socket) {
  std::array<std::byte, max_handshake_size> buffer{};
  Packet packet = receive_packet(socket, buffer);
  if (packet.state == Packet::State::none) {
    return std::nullopt;
  }
  return Hello::decode(std::move(packet));
}

class Attempt final : public pmd::Attempt {
 public:
  Attempt(Handshake handshake, Function<void(Result<pmd::Connection>)> on_done)
      : handshake_(std::move(handshake)), on_done_(std::move(on_done)) {}

  void start(EventLoop& loop, Bytes metadata, Bytes ticket) {
    const Status dialled = dial(metadata, ticket);
    if (!dialled && dialled.error().code() == Errc::try_again) {
      subscription_ = loop.after(
          redial_pause,
          [this, &loop, metadata = Buffer(metadata.begin(), metadata.end()),
           ticket = Buffer(ticket.begin(), ticket.end())] { start(loop, metadata, ticket); });
      return;
    }
    if (!dialled) {
      subscription_ = loop.after({}, [this, error = dialled.error()] { finish(error); });
      return;
    }
    subscription_ = loop.watch(socket_.get(), EPOLLIN, [this](std::uint32_t) {
      if (const auto hello = receive_hello(socket_)) {
        subscription_.reset();
        finish(*hello ? take(**hello) : hello->error());
      }
    });
  }

 private:
  Status dial(Bytes metadata, Bytes ticket) {
    const auto address = Address::decode(metadata);
    if (!address) {
      return fail(Errc::protocol, "the peer's description of its shm rail is malformed");
    }
    auto socket = connect_local(address->socket_name(), SOCK_SEQPACKET);
    if (!socket) {
      return socket.error();
    }
    socket_ = std::move(*socket);
    return handshake_.send_hello(socket_, ticket);
  }

  Result<pmd::Connection> take(const Hello& hello) {
    if (const Status prepared = handshake_.prepare(hello, hello.segment); !prepared) {
      return prepared.error();
    }
    return pmd::Connection{std::move(handshake_).build(std::move(socket_)), hello.ticket};
  }

  void finish(Result<pmd::Connection> result) {
    // The callback is moved out first, since it may destroy this attempt.
    const auto on_done = std::move(on_done_);
    on_done(std::move(result));
  }

  Handshake handshake_;
  Function<void(Result<pmd::Connection>)> on_done_;
  Fd socket_;
  Subscription subscription_;
};

class Rail final : public pmd::Rail {
 public:
  Rail(pmd::RailContext& context, Net net, Address address, Fd socket, bool attach)
      : context_(context),
        net_(net),
        address_(std::move(address)),
        attach_(attach),
        listener_(context.loop, std::move(socket), [this](Fd fd) { add_incoming(std::move(fd)); }) {
  }

  [[nodiscard]] pmd::RailInfo describe() const override {
    return {.nid = {"0", net_}, .up = true, .metadata = address_.encode()};
  }
  [[nodiscard]] std::string device() const override { return "memory"; }

  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override {
    const auto address = Address::decode(peer.metadata);
    if (!address) {
      return std::nullopt;
    }
    const bool found_here =
        route.is_tcp() && (route.remote.is_loopback() || route.remote.same_host(route.local));
    const bool here = address->place.empty() || address_.place.empty()
                          ? found_here
                          : address->place == address_.place;
    return here ? std::optional(0U) : std::nullopt;
  }

  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& /*spec*/) override {
    return Port::open();
  }

  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& /*route*/,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override {
    auto attempt =
        std::make_unique<Attempt>(Handshake(Role::connector, port, attach_), std::move(on_done));
    attempt->start(context_.loop, peer.metadata, ticket);
    return attempt;
  }

 private:
  struct Incoming {
    Fd socket;
    Subscription watch;
    Subscription timer;
  };

  void add_incoming(Fd socket) {
    if (incoming_.size() == max_incoming) {
      incoming_.erase(incoming_.begin());
    }
    const std::uint64_t id = ++last_incoming_;
    Incoming& incoming = incoming_[id];
    incoming.socket = std::move(socket);
    incoming.watch = context_.loop.watch(incoming.socket.get(), EPOLLIN,
                                         [this, id](std::uint32_t) { try_accept(id); });
    incoming.timer =
        context_.loop.after(context_.connect_timeout, [this, id] { incoming_.erase(id); });
    // Try at once, since a storm of connections could replace this one before the loop's next turn.
    try_accept(id);
  }

  void try_accept(std::uint64_t id) {
    const auto hello = receive_hello(incoming_.at(id).socket);
    if (!hello) {
      return;
    }
    Fd socket = std::move(incoming_.at(id).socket);
    incoming_.erase(id);
    if (const Status accepted = *hello ? accept(socket, **hello) : hello->error(); !accepted) {
      log(LogLevel::debug, "refused a shared-memory lane: {}", accepted.error().detail());
      send_refusal(socket, accepted.error());
    }
  }

  /// Takes `socket` if it succeeds.
  Status accept(Fd& socket, const Hello& hello) {
    const auto admission = context_.admit(*this, hello.ticket);
    if (!admission) {
      return admission.error();
    }
    const auto segment = create_shared_memory("railyard-lane", segment_size);
    if (!segment) {
      return segment.error();
    }
    Handshake handshake(Role::acceptor, admission->port, attach_);
    if (Status prepared = handshake.prepare(hello, *segment); !prepared) {
      return prepared;
    }
    if (Status sent = handshake.send_hello(socket, admission->ticket, *segment); !sent) {
      return sent;
    }
    admission->on_lane(std::move(handshake).build(std::move(socket)));
    return {};
  }

  pmd::RailContext& context_;
  Net net_;
  Address address_;
  bool attach_;
  std::map<std::uint64_t, Incoming> incoming_;
  std::uint64_t last_incoming_ = 0;
  Listener listener_;
};

/// Checks `spec`, and says whether to use cross-memory attach.
Result<bool> attach_setting(const RailSpec& spec) {
  if (!spec.device.empty()) {
    return fail(Errc::bad_config,
                "shared memory has no device {}; write shm, or shm(;attach=off) for a setting",
                quote(spec.device));
  }
  if (const Status known = spec.allow_only({"attach"}); !known) {
    return known.error();
  }
  const auto setting = spec.settings.find("attach");
  if (setting == spec.settings.end()) {
    return true;
  }
  const auto attach = parse_switch(setting->second);
  if (!attach) {
    return fail(Errc::bad_config, "attach on {}: {}", spec.net.to_string(),
                attach.error().detail());
  }
  return *attach;
}

}  // namespace

Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context) {
  const auto attach = attach_setting(spec);
  if (!attach) {
    return attach.error();
  }
  Address address = Address::generate();
  auto socket = listen_local(address.socket_name(), SOCK_SEQPACKET);
  if (!socket) {
    return socket.error();
  }
  std::vector<std::unique_ptr<pmd::Rail>> rails;
  rails.push_back(
      std::make_unique<Rail>(context, spec.net, std::move(address), std::move(*socket), *attach));
  return rails;
}

}  // namespace railyard::shm
