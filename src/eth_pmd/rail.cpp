#include "eth_pmd/rail.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "eth_pmd/carrier.hpp"
#include "eth_pmd/settings.hpp"

namespace railyard::eth {
namespace {

// A DPDK port has no descriptor to wait on, so the slow path polls it.
constexpr Duration tick_time = std::chrono::milliseconds(1);
constexpr unsigned ticks_per_review = 16;
constexpr unsigned ticks_per_sweep = 1024;

class Rail final : public pmd::Rail {
 public:
  Rail(pmd::RailContext& context, Net net, const Settings& settings, std::shared_ptr<Nic> nic)
      : context_(context), net_(net), settings_(settings), nic_(std::move(nic)) {
    if (link_.up) {
      arp_.announce();
    }
    await_tick();
  }

  /// Lanes that live on may still get their packets through queues that no worker polls.
  ~Rail() override {
    context_.linger(tick_time, [weak = std::weak_ptr(nic_)] {
      const auto nic = weak.lock();  // Its ports and lanes keep it alive.
      if (nic) {
        nic->poll_unattended_queues();
      }
      return nic != nullptr;
    });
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
    const auto way = way_to(peer);
    return way ? std::optional(way->next_hop == way->peer ? 0U : 1U) : std::nullopt;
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
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override {
    return handshakes_.connect(port, route, ticket, std::move(on_done), [&](pmd::Request& request) {
      const auto way = way_to(peer);
      return way ? lanes_.add_carrier(request, *way) : way.error();
    });
  }

 private:
  [[nodiscard]] Result<LaneMaker::Way> way_to(const pmd::RailInfo& peer) const {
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
    return LaneMaker::Way{*ip, *next_hop};
  }

  void await_tick() {
    tick_ = context_.loop.after(tick_time, [this] { on_tick(); });
  }

  void on_tick() {
    await_tick();
    nic_->poll_unattended_queues();
    for (unsigned count = 0; count < ring_size; ++count) {
      const Packet packet = nic_->next_for_slow_path();
      if (!packet) {
        break;
      }
      on_packet(*packet);
    }
    if (++ticks_ % ticks_per_review == 0) {
      follow_link();
    }
    if (ticks_ % ticks_per_sweep == 0) {
      arp_.expire(context_.loop.now());
      lanes_.forget_ended_lanes();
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
      lanes_.on_connect(headers, payload);
    } else if (type == Type::answer && lanes_.on_answer(headers, payload)) {
      return;
    } else if (const auto lane = lanes_.find_lane(headers.lane); !lane) {
      if (type == Type::frame || type == Type::ping || type == Type::answer) {
        nic_->post(HeaderTemplate::reply_to(headers), Type::close);
      }
    } else if (type == Type::ping) {
      lane->answer_ping(*nic_, headers, payload);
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
  Arp arp_{*nic_};
  LaneMaker lanes_{context_, handshakes_, nic_, arp_};
  pmd::Handshakes handshakes_{*this, context_};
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
