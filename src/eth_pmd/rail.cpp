#include "eth_pmd/rail.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "eth_pmd/acceptor.hpp"
#include "eth_pmd/connector.hpp"
#include "eth_pmd/settings.hpp"

namespace railyard::eth {
namespace {

// A DPDK port has no descriptor to wait on, so the slow path polls it.
constexpr Duration tick_time = std::chrono::milliseconds(1);
constexpr unsigned ticks_per_review = 16;
constexpr unsigned ticks_per_sweep = 1024;

/// Polls unattended queues after their rail has gone, since lanes that live on may still get their
/// packets through them.
class OrphanQueuePoller : Immovable {
 public:
  OrphanQueuePoller(pmd::RailContext& context, std::weak_ptr<Nic> nic)
      : context_(context), nic_(std::move(nic)) {
    await_tick();
  }

 private:
  void await_tick() {
    tick_ = context_.loop.after(tick_time, [this] {
      if (const auto nic = nic_.lock()) {
        nic->poll_unattended_queues();
        await_tick();
      } else {
        context_.leftovers.remove_if(
            [self = this](const auto& kept) { return kept.get() == self; });
      }
    });
  }

  pmd::RailContext& context_;
  std::weak_ptr<Nic> nic_;  ///< its ports and lanes keep it alive
  Subscription tick_;
};

class Rail final : public pmd::Rail {
 public:
  Rail(pmd::RailContext& context, Net net, const Settings& settings, std::shared_ptr<Nic> nic)
      : context_(context), net_(net), settings_(settings), nic_(std::move(nic)) {
    if (link_.up) {
      arp_.announce();
    }
    await_tick();
  }

  ~Rail() override {
    context_.leftovers.push_back(std::make_shared<OrphanQueuePoller>(context_, nic_));
  }

  [[nodiscard]] pmd::RailInfo describe() const override {
    return {.nid = {to_string(settings_.ip), net_},
            .up = link_.up,
            .metadata = Encoder().put(wire_version).take(),
            .lanes = link_.lanes};
  }

  [[nodiscard]] std::string device() const override { return nic_->ethdev().name; }
  [[nodiscard]] bool is_defunct() const override { return defunct_; }
  [[nodiscard]] pmd::PacketDrops packet_drops() const override { return nic_->drops(); }

  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& /*route*/) const override {
    const auto route = route_to(peer);
    return route ? std::optional(route->next_hop == route->peer ? 0U : 1U) : std::nullopt;
  }

  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& /*spec*/) override {
    const auto slot = nic_->take_slot();
    if (!slot) {
      return fail(Errc::too_large, "{} has no room for another worker; use fewer", device());
    }
    return std::make_shared<Port>(nic_, *slot);
  }

  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket, Connector::Callback on_done) override {
    return connector_.connect(route_to(peer), static_cast<const Port&>(*port).slot(), route, ticket,
                              context_.loop.now(), std::move(on_done));
  }

 private:
  [[nodiscard]] Result<Connector::Route> route_to(const pmd::RailInfo& peer) const {
    const auto ip = parse_ip(peer.nid.address);
    if (!ip || Decoder(peer.metadata).get<std::uint8_t>() < wire_version) {
      return fail(Errc::incompatible, "the peer's rail {} is not one that this release knows",
                  printable(peer.nid.to_string()));
    }
    const auto next_hop = settings_.next_hop(*ip);
    if (!next_hop) {
      return fail(Errc::unreachable, "{} is not on the subnet of {}; give that a gateway in --net",
                  to_string(*ip), device());
    }
    return Connector::Route{*ip, *next_hop};
  }

  void await_tick() {
    tick_ = context_.loop.after(tick_time, [this] { on_tick(); });
  }

  void on_tick() {
    await_tick();
    const Deadline now = context_.loop.now();
    nic_->poll_unattended_queues();
    for (unsigned count = 0; count < ring_size; ++count) {
      const Packet packet = nic_->next_for_slow_path();
      if (!packet) {
        break;
      }
      on_packet(*packet);
    }
    connector_.on_tick(now);
    if (++ticks_ % ticks_per_review == 0) {
      acceptor_.repeat_and_expire(now);
      follow_link();
    }
    if (ticks_ % ticks_per_sweep == 0) {
      arp_.expire(now);
      std::erase_if(lane_table_, [](const auto& entry) { return entry.second.expired(); });
    }
  }

  void on_packet(const rte_mbuf& packet) {
    const Headers& headers = headers_of(packet);
    if (headers.ethernet.ether_type == RTE_BE16(RTE_ETHER_TYPE_ARP)) {
      arp_.on_packet(packet);
      return;
    }
    const Type type = headers.type;
    const Bytes payload = payload_of(packet);
    if (type == Type::connect) {
      if (!link_.up) {
        follow_link();  // The link may have come up this moment.
      }
      acceptor_.on_connect(headers, payload);
    } else if ((type == Type::accept || type == Type::refuse) &&
               connector_.on_answer(headers, payload)) {
      return;
    } else if (!is_alive(lane_table_, headers.lane)) {
      if (type == Type::frame || type == Type::ping || type == Type::accept) {
        nic_->post(HeaderTemplate::reply_to(headers), Type::close);
      }
    } else if (type == Type::ping) {
      if (const auto lane = lane_table_.at(headers.lane).lock()) {
        lane->answer_ping(*nic_, headers, payload);
      }
    }
  }

  void follow_link() {
    const bool failed = nic_->ethdev().has_failed();
    const Ethdev::Link link = failed ? Ethdev::Link() : nic_->ethdev().link();
    if (link == link_ && failed == defunct_) {
      return;
    }
    link_ = link;
    defunct_ = failed;
    if (link_.up) {
      arp_.announce();
    }
    if (context_.on_change) {
      context_.on_change();
    }
  }

  pmd::RailContext& context_;
  Net net_;
  Settings settings_;
  std::shared_ptr<Nic> nic_;
  Ethdev::Link link_ = nic_->ethdev().link();
  bool defunct_ = false;
  LaneTable lane_table_;
  Arp arp_{*nic_};
  Connector connector_{nic_, arp_, lane_table_};
  Acceptor acceptor_{nic_, *this, context_, lane_table_};
  unsigned ticks_ = 0;
  Subscription tick_;
};

}  // namespace

Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context) {
  const auto settings = Settings::parse(spec);
  if (!settings) {
    return settings.error();
  }
  auto ethdev = Ethdev::lease(spec.device, settings->mtu, context.workers);
  if (!ethdev) {
    return fail(ethdev.error().code(), "{}: {}", spec.net.to_string(), ethdev.error().detail());
  }
  auto nic = Nic::create(std::move(*ethdev), settings->ip, context.workers);
  if (!nic) {
    return nic.error();
  }
  std::vector<std::unique_ptr<pmd::Rail>> rails;
  rails.push_back(std::make_unique<Rail>(context, spec.net, *settings, std::move(*nic)));
  return rails;
}

}  // namespace railyard::eth
