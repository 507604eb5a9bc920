#include "ib_pmd/rail.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "ib_pmd/devices.hpp"
#include "ib_pmd/note_exchange.hpp"
#include "ib_pmd/xrc/domain.hpp"
#include "path_cache/record.hpp"
#include "verbs/memory.hpp"

namespace railyard::ib {
namespace {

using namespace std::chrono_literals;

// No verbs event tells of an IPoIB interface's addresses.
constexpr Duration refresh_interval = 2s;
constexpr int events_per_turn = 64;
constexpr int listen_backlog = 1024;
// How often to try for a port number that is free in both port spaces.
constexpr int listen_tries = 16;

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
bool should_use_xrc(XrcMode ours, XrcMode theirs, const pmd::Route& route) {
  const bool saves =
      route.local_workers * route.remote_workers > route.local_workers + route.remote_workers;
  return ours != XrcMode::cannot && theirs != XrcMode::cannot &&
         (saves || ours == XrcMode::always || theirs == XrcMode::always);
}

class Rail final : public pmd::Rail, public verbs::CmUser {
 public:
  /// With an `interface`, only its addresses are used.
  Rail(Net net, std::string interface, std::shared_ptr<LocalEnd> local, XrcDomain domain);

  [[nodiscard]] pmd::RailInfo describe() const override;
  [[nodiscard]] std::string device() const override { return local_->name(); }
  [[nodiscard]] bool is_defunct() const override { return defunct_; }
  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override;
  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& spec) override;
  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override;
  std::shared_ptr<pmd::Registrar> registrar() override { return registrar_; }
  void on_note(std::uint64_t node, Bytes note) override { notes_.on_note(node, note); }

  void on_cm_event(verbs::CmEvent& event) override;
  /// Why the rail is down, if it is.
  [[nodiscard]] const Status& state() const { return state_; }

 private:
  /// A peer's rail that this one can connect to.
  struct PeerRail {
    Metadata metadata;
    SocketAddress address;  ///< that of its NID, which may be a GID
    bool by_cm;
  };

  [[nodiscard]] Result<PeerRail> parse_peer_rail(const pmd::RailInfo& peer) const;
  void on_request(verbs::CmEvent& event);
  void read_device_events(std::uint32_t ready);
  void on_device_event(const ibv_async_event& event);
  void become_defunct();
  void fail_queue_pairs();
  void refresh();
  void query_port_state();
  Status check_port() const;
  Status follow_address();
  Status do_without_address();
  void stop_listening();
  Status listen(const SocketAddress& ip);
  Result<verbs::CmId> listen_in(rdma_port_space space, const SocketAddress& address);

  Net net_;
  std::string interface_;
  std::shared_ptr<LocalEnd> local_;
  std::shared_ptr<pmd::Registrar> registrar_;
  NoteExchange notes_;
  std::optional<xrc::Domain> xrc_;
  verbs::CmId listener_;
  verbs::CmId sidr_listener_;
  Status state_;
  pmd::RailInfo described_;  ///< what the node was last told
  bool defunct_ = false;
  Subscription cm_events_;
  Subscription device_events_;
  Subscription next_refresh_;
};

Rail::Rail(Net net, std::string interface, std::shared_ptr<LocalEnd> local, XrcDomain domain)
    : net_(net),
      interface_(std::move(interface)),
      local_(std::move(local)),
      registrar_(verbs::make_registrar(local_->device)),
      notes_(local_, *this) {
  EventLoop& loop = local_->context.loop;
  if (domain) {
    xrc_.emplace(local_, *this, std::move(domain));
    local_->metadata.xrc = local_->settings.transport ? XrcMode::always : XrcMode::where_it_saves;
  }
  if (local_->channel) {
    cm_events_ =
        loop.watch(local_->channel->fd(), EPOLLIN, [channel = *local_->channel](std::uint32_t) {
          for (int count = 0; count < events_per_turn && channel.dispatch(); ++count) {
          }
        });
  }
  device_events_ = loop.watch(local_->device->event_fd(), EPOLLIN,
                              [this](std::uint32_t ready) { read_device_events(ready); });
  query_port_state();
  described_ = describe();
}

pmd::RailInfo Rail::describe() const {
  const Metadata& metadata = local_->metadata;
  const std::string without_ip = metadata.lid != 0 ? metadata.gid.to_string() : "0.0.0.0";
  return {
      .nid = {.address = local_->address.ip ? local_->address.ip->host() : without_ip, .net = net_},
      .up = state_.has_value(),
      .metadata = metadata.encode(),
      .lanes = local_->link.lanes()};
}

Result<Rail::PeerRail> Rail::parse_peer_rail(const pmd::RailInfo& peer) const {
  if (!state_) {
    return state_.error();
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
                  metadata->port != 0 && listener_ && same_family};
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
  auto port = Port::create(
      {local_->device, spec, local_->settings, xrc_ ? xrc_->handle() : nullptr, nullptr});
  if (!port) {
    return port.error();
  }
  return std::move(*port);
}

std::unique_ptr<pmd::Attempt> Rail::connect(const std::shared_ptr<pmd::Port>& port,
                                            const pmd::RailInfo& peer, const pmd::Route& route,
                                            Bytes ticket, OnConnection on_done) {
  const auto peer_rail = parse_peer_rail(peer);
  if (!peer_rail) {
    return failed_attempt(local_->context.loop, peer_rail.error(), std::move(on_done));
  }
  const auto by_cm = [&](OnConnection then) {
    const SocketAddress& listener = peer_rail->address;
    return should_use_xrc(local_->metadata.xrc, peer_rail->metadata.xrc, route)
               ? xrc_->connect(port, listener, route.lane_index, ticket, std::move(then))
               : connect_rc(local_, port, listener, route.lane_index, ticket, std::move(then));
  };
  return notes_.connect(port, route, peer_rail->metadata, ticket,
                        peer_rail->by_cm ? by_cm : NoteExchange::ConnectByCm(), std::move(on_done));
}

void Rail::on_cm_event(verbs::CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    on_request(event);
  } else if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    // Some drivers raise no fatal event, but hold the removal up until the device is closed.
    become_defunct();
  } else if (event.type == RDMA_CM_EVENT_ADDR_CHANGE) {
    stop_listening();
    refresh();
  }
}

void Rail::on_request(verbs::CmEvent& event) {
  rdma_cm_id* const id = event.request.get();
  const auto offer = Offer::decode(event.private_data);
  if (!offer) {
    refuse(id, offer.error());
  } else if (offer->xrc && xrc_) {
    xrc_->on_request(std::move(event.request), *offer);
  } else if (!offer->xrc && id->ps == RDMA_PS_TCP) {
    accept_rc(*local_, *this, std::move(event.request), *offer);
  } else {
    refuse(id, {Errc::incompatible, "the peer's rail does not take that kind of connection"});
  }
}

void Rail::read_device_events(std::uint32_t ready) {
  for (int count = 0; count < events_per_turn && !local_->device->is_gone(); ++count) {
    const auto event = local_->device->next_event();
    if (!event) {
      // A device that is removed leaves its descriptor ready for good.
      if (count == 0 && (errno != EAGAIN || ready != EPOLLIN)) {
        on_device_event({.element = {}, .event_type = IBV_EVENT_DEVICE_FATAL});
      }
      return;
    }
    on_device_event(*event);
  }
}

void Rail::on_device_event(const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      if (auto* const qp = static_cast<ConnectedQp*>(event.element.qp->qp_context)) {
        qp->on_device_event(event.event_type);
      }
      break;
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
      // The device also fails each queue pair that uses the queue.
      log(LogLevel::error, "{} reports: {}", device(), ibv_event_type_str(event.event_type));
      break;
    case IBV_EVENT_DEVICE_FATAL:
      local_->device->mark_gone();
      device_events_.reset();
      become_defunct();
      break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
      if (pmd::PathRecords* const records = local_->context.path_records;
          records != nullptr && event.element.port_num == local_->port_number) {
        records->on_port_event(device());
      }
      refresh();
      break;
    default:
      refresh();
      break;
  }
}

void Rail::become_defunct() {
  if (std::exchange(defunct_, true)) {
    return;
  }
  note_lost_device(local_->device->name());
  next_refresh_.reset();
  stop_listening();
  state_ = fail(Errc::unreachable, "{} has been reset or removed; see the kernel's log", device());
  fail_queue_pairs();
  if (local_->context.on_change) {
    local_->context.on_change();
  }
}

void Rail::fail_queue_pairs() {
  for (ConnectedQp* qp = local_->qps.front(); qp != nullptr; qp = local_->qps.next(*qp)) {
    qp->fail(state_.error());
  }
}

void Rail::refresh() {
  if (defunct_) {
    return;
  }
  query_port_state();
  const pmd::RailInfo now = describe();
  const pmd::RailInfo before = std::exchange(described_, now);
  const bool changed = now.up != before.up || now.nid.address != before.nid.address ||
                       now.metadata != before.metadata || now.lanes != before.lanes;
  if (changed && local_->context.on_change) {
    local_->context.on_change();
  }
}

void Rail::query_port_state() {
  next_refresh_ = local_->context.loop.after(refresh_interval, [this] { refresh(); });
  const Status active = check_port();
  const Status addressed = follow_address();
  const std::string& interface = local_->address.interface;
  local_->link = LinkWidth::read(local_->device->port_folder(local_->port_number),
                                 interface.empty() ? "" : "/sys/class/net/" + interface);
  const bool was_up = state_.has_value();
  state_ = {};
  if (!active || !addressed) {
    state_ = fail(Errc::unreachable, "{} is down: {}", device(),
                  (active ? addressed : active).error().detail());
  }
  if (was_up != state_.has_value()) {
    log(LogLevel::info, "{}", state_ ? device() + " is up" : state_.error().message());
  }
  // Only new lanes need the address, and looking it up can fail for want of a descriptor.
  if (!active) {
    fail_queue_pairs();
  }
}

Status Rail::check_port() const {
  const auto port = local_->device->port(local_->port_number);
  if (!port) {
    return port.error();
  }
  if (port->state != IBV_PORT_ACTIVE && port->state != IBV_PORT_ACTIVE_DEFER) {
    const bool roce = port->link_layer == IBV_LINK_LAYER_ETHERNET;
    return fail(Errc::no_device, "its state is {}; check the cable, the switch and the {}",
                ibv_port_state_str(port->state), roce ? "interface" : "subnet manager");
  }
  return {};
}

Status Rail::follow_address() {
  const auto port = local_->device->port(local_->port_number);
  ibv_gid gid{};
  const bool on_infiniband =
      port && port->link_layer != IBV_LINK_LAYER_ETHERNET &&
      ibv_query_gid(local_->device->context(), local_->port_number, 0, &gid) == 0;
  if (on_infiniband) {
    local_->metadata.gid = path_cache::gid_from(gid);
    local_->metadata.lid = port->lid;
    local_->metadata.lmc = port->lmc;
    local_->metadata.manager_lid = port->sm_lid;
  }
  const auto address = choose_address(list_addresses(*local_->device, local_->port_number),
                                      interface_, local_->settings);
  Status usable = address ? Status() : address.error();
  if (address && local_->channel && (!listener_ || !address->ip->same_host(*local_->address.ip))) {
    stop_listening();
    // Notes can stand in for a listener, but not for an address that belongs to another port.
    const Status listening = listen(*address->ip);
    if (!listening && listening.error().code() == Errc::no_device) {
      usable = listening;
    } else if (!listening) {
      log(LogLevel::debug, "{} connects over discovery: {}", device(), listening.error().detail());
    }
  }
  // An operator who names an interface means its address.
  if (on_infiniband && interface_.empty() && (!usable || !local_->channel)) {
    return do_without_address();
  }
  if (!usable) {
    return usable;
  }
  local_->address = *address;
  local_->metadata.fabric = address->fabric;
  if (address->fabric != Fabric::infiniband) {
    local_->metadata.gid = address->gid;
  }
  return {};
}

Status Rail::do_without_address() {
  stop_listening();
  local_->address = {};
  return {};
}

void Rail::stop_listening() {
  listener_ = {};
  sidr_listener_ = {};
  local_->metadata.port = 0;
}

Status Rail::listen(const SocketAddress& ip) {
  Status outcome;
  for (int tries = 0; tries < listen_tries; ++tries) {
    auto first = listen_in(RDMA_PS_TCP, ip);
    if (!first) {
      return first.error();
    }
    const std::uint16_t port = ntohs(rdma_get_src_port(first->get()));
    auto second = xrc_ ? listen_in(RDMA_PS_UDP, ip.with_port(port)) : verbs::CmId();
    if (second) {
      listener_ = std::move(*first);
      sidr_listener_ = std::move(*second);
      local_->metadata.port = port;
      return {};
    }
    outcome = second.error();
  }
  return outcome;
}

Result<verbs::CmId> Rail::listen_in(rdma_port_space space, const SocketAddress& address) {
  auto id = local_->channel->create_id(*this, space);
  if (!id) {
    return id.error();
  }
  if (rdma_bind_addr(id->get(), const_cast<sockaddr*>(address.data())) != 0) {
    return system_error("bind rdma_cm to " + address.host());
  }
  if (!id->is_bound_to(*local_->device, local_->port_number)) {
    return fail(Errc::no_device, "{} leads to another port; give each its own address",
                address.host());
  }
  if (rdma_listen(id->get(), listen_backlog) != 0) {
    return system_error("listen with rdma_cm on " + address.host());
  }
  return id;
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
  std::shared_ptr<LocalEnd> local(
      new LocalEnd{.context = context,
                   .device = port.device,
                   .port_number = port.number,
                   .settings = settings,
                   .channel = open_cm(port),
                   .metadata = {.rail_id = random_value<std::uint64_t>()}});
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

}  // namespace railyard::ib
