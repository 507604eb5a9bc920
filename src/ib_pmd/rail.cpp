#include "ib_pmd/rail.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "ib_pmd/devices.hpp"
#include "ib_pmd/note_exchange.hpp"
#include "ib_pmd/port_watch.hpp"
#include "ib_pmd/xrc/domain.hpp"
#include "path_cache/record.hpp"
#include "verbs/memory.hpp"

namespace railyard::ib {
namespace {

// The distances of a peer's rail.
constexpr unsigned same_subnet = 0;
constexpr unsigned unknown_subnet = 1;
constexpr unsigned other_subnet = 2;

/// Separate fabrics commonly all keep this prefix, so sharing it shows nothing.
constexpr std::uint64_t default_prefix = 0xfe80'0000'0000'0000;

std::uint64_t prefix_of(const Gid& gid) {
  return be64toh(path_cache::raw_gid(gid).global.subnet_prefix);
}

/// All to all, RC takes a queue pair for each pair of workers, and XRC one for each worker.
bool should_use_xrc(const Metadata& ours, const Metadata& theirs) {
  const std::uint64_t workers = theirs.workers;
  const bool saves = ours.workers * workers > ours.workers + workers;
  return ours.xrc != XrcMode::cannot && theirs.xrc != XrcMode::cannot &&
         (saves || ours.xrc == XrcMode::always || theirs.xrc == XrcMode::always);
}

class Rail final : public pmd::Rail {
 public:
  Rail(Net net, std::string interface, std::unique_ptr<LocalEnd> local, XrcDomain domain);

  [[nodiscard]] pmd::RailInfo describe() const override;
  [[nodiscard]] std::string device() const override { return local_->name(); }
  [[nodiscard]] bool is_defunct() const override { return watch_.is_defunct(); }
  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override;
  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& spec) override;
  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override;
  std::shared_ptr<pmd::Registrar> registrar() override { return registrar_; }

  void on_note(std::uint64_t node, Bytes note) { notes_.on_note(node, note); }
  [[nodiscard]] const Status& state() const { return watch_.state(); }

 private:
  /// A peer's rail that this one can connect to.
  struct PeerRail {
    Metadata metadata;
    SocketAddress address;  ///< that of its NID, which may be a GID
    bool by_cm;
  };

  [[nodiscard]] Result<PeerRail> parse_peer_rail(const pmd::RailInfo& peer) const;
  Status add_carriers(pmd::Request& request, const PeerRail& peer);
  void on_request(verbs::CmEvent& event);
  void report_any_change();

  Net net_;
  std::unique_ptr<LocalEnd> local_;
  std::shared_ptr<pmd::Registrar> registrar_;
  NoteExchange notes_;
  std::optional<xrc::Domain> xrc_;
  PortWatch watch_;
  pmd::RailInfo described_ = describe();  ///< what the node was last told
  pmd::Handshakes handshakes_;
};

Rail::Rail(Net net, std::string interface, std::unique_ptr<LocalEnd> local, XrcDomain domain)
    : net_(net),
      local_(std::move(local)),
      registrar_(std::make_shared<verbs::Registrar>(local_->device)),
      notes_(*local_, handshakes_),
      watch_(
          *local_, std::move(interface), [this] { report_any_change(); },
          [this](verbs::CmEvent& event) { on_request(event); }),
      handshakes_(*this, local_->context) {
  if (domain) {
    xrc_.emplace(*local_, handshakes_, std::move(domain));
  }
}

pmd::RailInfo Rail::describe() const {
  const Metadata& metadata = local_->metadata;
  const std::string without_ip = metadata.lid != 0 ? metadata.gid.to_string() : "0.0.0.0";
  return {
      .nid = {.address = local_->address.ip ? local_->address.ip->host() : without_ip, .net = net_},
      .up = state().has_value(),
      .metadata = metadata.encode(),
      .lanes = local_->link.lanes()};
}

Result<Rail::PeerRail> Rail::parse_peer_rail(const pmd::RailInfo& peer) const {
  if (!state()) {
    return state().error();
  }
  const auto metadata = Metadata::decode(peer.metadata);
  const auto ip = SocketAddress::parse(peer.nid.address);
  if (!peer.up || !metadata || !ip) {
    return fail(Errc::unreachable, "the peer's rail {} is not listening; check its port",
                quote(peer.nid.to_string()));
  }
  const bool same_family = local_->address.ip && ip->family() == local_->address.ip->family();
  if (metadata->fabric != local_->address.fabric ||
      (!same_family && metadata->fabric != Fabric::infiniband)) {
    return fail(Errc::unreachable,
                "{} and {} differ in link layer, RoCE version or IP version; put them on different "
                "nets, or set gid_index",
                device(), quote(peer.nid.to_string()));
  }
  return PeerRail{*metadata, ip->with_port(metadata->port),
                  metadata->port != 0 && local_->metadata.port != 0 && same_family};
}

std::optional<unsigned> Rail::distance_to(const pmd::RailInfo& peer,
                                          const pmd::Route& /*route*/) const {
  const auto peer_rail = parse_peer_rail(peer);
  if (!peer_rail) {
    return {};
  }
  const Metadata& ours = local_->metadata;
  const Metadata& theirs = peer_rail->metadata;
  const bool on_infiniband = ours.fabric == Fabric::infiniband;
  if (on_infiniband &&
      (prefix_of(ours.gid) != prefix_of(theirs.gid) || ours.manager_lid != theirs.manager_lid)) {
    return other_subnet;
  }
  const PortAddress& own = local_->address;
  const bool near = (own.ip && own.ip->same_subnet(peer_rail->address, own.prefix_length)) ||
                    (on_infiniband && !peer_rail->by_cm && prefix_of(ours.gid) != default_prefix);
  return near ? same_subnet : unknown_subnet;
}

Result<std::shared_ptr<pmd::Port>> Rail::open_port(const pmd::PortSpec& spec) {
  auto port = Port::create({local_->device, spec, local_->settings, xrc_ ? xrc_->handle() : nullptr,
                            local_->context.loop.inbox()});
  if (!port) {
    return port.error();
  }
  return std::move(*port);
}

std::unique_ptr<pmd::Attempt> Rail::connect(const std::shared_ptr<pmd::Port>& port,
                                            const pmd::RailInfo& peer, const pmd::Route& route,
                                            Bytes ticket,
                                            Function<void(Result<pmd::Connection>)> on_done) {
  return handshakes_.connect(port, route, ticket, std::move(on_done), [&](pmd::Request& request) {
    const auto peer_rail = parse_peer_rail(peer);
    return peer_rail ? add_carriers(request, *peer_rail) : peer_rail.error();
  });
}

/// Notes follow rdma_cm. The kernel refuses a request whose answer it would route through another
/// interface, as when rails share a subnet, and an IP network can fail where the fabric works.
Status Rail::add_carriers(pmd::Request& request, const PeerRail& peer) {
  Status added;
  if (peer.by_cm) {
    added = should_use_xrc(local_->metadata, peer.metadata)
                ? xrc_->add_carrier(request, peer.address)
                : add_rc_carrier(request, *local_, peer.address);
  }
  return added ? notes_.add_carrier(request, peer.metadata) : added;
}

void Rail::on_request(verbs::CmEvent& event) {
  rdma_cm_id* const id = event.request.get();
  const auto offer = pmd::decode_offer<CmTerms>(event.private_data);
  if (!offer) {
    refuse(id, offer.error());
  } else if (offer->terms.is_xrc() && xrc_) {
    xrc_->on_request(std::move(event.request), *offer);
  } else if (!offer->terms.is_xrc() && id->ps == RDMA_PS_TCP) {
    accept_rc(handshakes_, *local_, std::move(event.request), *offer);
  } else {
    refuse(id, {Errc::incompatible, "the peer's rail does not take that kind of connection"});
  }
}

void Rail::report_any_change() {
  const pmd::RailInfo now = describe();
  const pmd::RailInfo before = std::exchange(described_, now);
  const bool changed = is_defunct() || now.up != before.up || now.nid != before.nid ||
                       now.metadata != before.metadata || now.lanes != before.lanes;
  if (changed && local_->context.on_change) {
    local_->context.on_change();
  }
}

Result<XrcDomain> open_xrc(const FoundPort& port, const Settings& settings) {
  auto domain = settings.transport == Transport::rc ? XrcDomain() : xrc::Domain::open(port.device);
  if (settings.transport != Transport::xrc) {
    return domain.value_or(XrcDomain());
  }
  if (domain && !*domain) {
    return fail(Errc::bad_config, "{} has no XRC; remove qp=xrc", port.name);
  }
  return domain;
}

std::optional<verbs::CmChannel> open_cm(const FoundPort& port) {
  // librdmacm finds a device by its node GUID, which a virtual function may never have been given.
  const auto channel = port.device->limits().node_guid != 0
                           ? verbs::CmChannel::create()
                           : Error(Errc::no_device, "its node GUID is 0; set one to use rdma_cm");
  if (!channel) {
    log(LogLevel::info, "{} connects over discovery: {}", port.name, channel.error().detail());
    return std::nullopt;
  }
  return *channel;
}

Result<std::unique_ptr<Rail>> open_rail(const FoundPort& port, const RailSpec& spec,
                                        const Settings& settings, pmd::RailContext& context) {
  const auto attributes = port.device->port(port.number);
  if (const Status fit = attributes ? settings.check_against(*attributes) : attributes.error();
      !fit) {
    return fail(fit.error().code(), "{}: {}", port.name, fit.error().detail());
  }
  auto domain = open_xrc(port, settings);
  if (!domain) {
    return domain.error();
  }
  const XrcMode usual = settings.transport ? XrcMode::always : XrcMode::where_it_saves;
  std::unique_ptr<LocalEnd> local(
      new LocalEnd{.context = context,
                   .device = port.device,
                   .port_number = port.number,
                   .settings = settings,
                   .channel = open_cm(port),
                   .metadata = {.xrc = *domain ? usual : XrcMode::cannot,
                                .workers = context.workers,
                                .rail_id = random_value<std::uint64_t>()}});
  return std::make_unique<Rail>(spec.net, port.has_interface(spec.device) ? spec.device : "",
                                std::move(local), std::move(*domain));
}

}  // namespace

Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context) {
  const auto settings = Settings::parse(spec);
  const auto ports = settings ? select_ports(spec.device) : settings.error();
  if (!ports) {
    return ports.error();
  }
  const bool named = !spec.device.empty();
  std::vector<std::unique_ptr<pmd::Rail>> rails;
  for (const FoundPort& port : *ports) {
    if (spec.except.contains(port.name)) {
      continue;
    }
    auto rail = open_rail(port, spec, *settings, context);
    if (!rail && (named || (settings->transport && rail.error().code() == Errc::bad_config))) {
      return rail.error();
    }
    if (!rail) {
      log(LogLevel::warning, "not using {}: {}", port.name, rail.error().detail());
      continue;
    }
    if (named && !(*rail)->state()) {
      log(LogLevel::warning, "{}", (*rail)->state().error().detail());
    }
    rails.push_back(std::move(*rail));
  }
  return rails;
}

void on_note(pmd::Rail& rail, std::uint64_t peer, Bytes note) {
  if (auto* const own = dynamic_cast<Rail*>(&rail)) {
    own->on_note(peer, note);
  }
}

}  // namespace railyard::ib
