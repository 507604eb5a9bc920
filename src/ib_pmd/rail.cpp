#include "ib_pmd/rail.hpp"

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "ib_pmd/connect.hpp"
#include "ib_pmd/devices.hpp"
#include "ib_pmd/port.hpp"
#include "verbs/memory.hpp"

namespace railyard::ib {
namespace {

using namespace std::chrono_literals;

// No verbs event tells of an IPoIB interface's addresses.
constexpr Duration refresh_interval = 2s;
constexpr int events_per_turn = 64;
constexpr int listen_backlog = 1024;

class Rail final : public pmd::Rail, public verbs::CmUser {
 public:
  /// With an `interface`, only its addresses are used.
  Rail(Net net, std::string interface, std::shared_ptr<LocalEnd> local);

  [[nodiscard]] pmd::RailInfo describe() const override;
  [[nodiscard]] std::string device() const override { return local_->name(); }
  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override;
  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& spec) override;
  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override;
  std::shared_ptr<pmd::Registrar> registrar() override { return registrar_; }

  void on_cm_event(verbs::CmEvent& event) override;
  /// Why the rail is down, if it is.
  [[nodiscard]] const Status& state() const { return state_; }

 private:
  [[nodiscard]] Result<SocketAddress> listener_of(const pmd::RailInfo& peer) const;
  void read_device_events(std::uint32_t ready);
  void on_device_event(const ibv_async_event& event);
  void refresh();
  void look_at_port();
  Status check_port() const;
  Status follow_address();
  Status listen(const SocketAddress& ip);

  Net net_;
  std::string interface_;
  std::shared_ptr<LocalEnd> local_;
  std::shared_ptr<pmd::Registrar> registrar_;
  verbs::CmId listener_;
  Status state_;
  pmd::RailInfo described_;  ///< as the node last heard
  bool dead_ = false;
  Subscription cm_events_;
  Subscription device_events_;
  Subscription next_refresh_;
};

Rail::Rail(Net net, std::string interface, std::shared_ptr<LocalEnd> local)
    : net_(net),
      interface_(std::move(interface)),
      local_(std::move(local)),
      registrar_(verbs::make_registrar(local_->device)) {
  EventLoop& loop = local_->context.loop;
  cm_events_ =
      loop.watch(local_->channel.fd(), EPOLLIN, [channel = local_->channel](std::uint32_t) {
        for (int count = 0; count < events_per_turn && channel.dispatch(); ++count) {
        }
      });
  device_events_ = loop.watch(local_->device->event_fd(), EPOLLIN,
                              [this](std::uint32_t ready) { read_device_events(ready); });
  look_at_port();
  described_ = describe();
}

pmd::RailInfo Rail::describe() const {
  const PortAddress& address = local_->address;
  const std::uint16_t port = listener_ ? ntohs(rdma_get_src_port(listener_.get())) : 0;
  return {.nid = {.address = address.ip ? address.ip->host() : "0.0.0.0", .net = net_},
          .up = state_.has_value(),
          .metadata = Metadata{.port = port, .fabric = address.fabric}.encode()};
}

Result<SocketAddress> Rail::listener_of(const pmd::RailInfo& peer) const {
  if (!state_) {
    return state_.error();
  }
  const auto metadata = Metadata::decode(peer.metadata);
  const auto ip = SocketAddress::parse(peer.nid.address);
  if (!peer.up || !metadata || !ip) {
    return fail(Errc::unreachable, "the peer's rail {} is not listening; check its port",
                quote(peer.nid.to_string()));
  }
  if (metadata->fabric != local_->address.fabric || ip->family() != local_->address.ip->family()) {
    return fail(Errc::unreachable,
                "{} and {} differ in link layer, RoCE version or IP version; put them on different "
                "nets, or set gid_index",
                device(), quote(peer.nid.to_string()));
  }
  return ip->with_port(metadata->port);
}

std::optional<unsigned> Rail::distance_to(const pmd::RailInfo& peer,
                                          const pmd::Route& /*route*/) const {
  const auto listener = listener_of(peer);
  if (!listener) {
    return {};
  }
  return local_->address.ip->same_subnet(*listener, local_->address.prefix_length) ? 0 : 1;
}

Result<std::shared_ptr<pmd::Port>> Rail::open_port(const pmd::PortSpec& spec) {
  auto queues = Queues::create(local_->device, spec, local_->settings.max_lanes);
  if (!queues) {
    return queues.error();
  }
  auto port = Port::create(std::move(*queues));
  if (!port) {
    return port.error();
  }
  return std::move(*port);
}

std::unique_ptr<pmd::Attempt> Rail::connect(const std::shared_ptr<pmd::Port>& port,
                                            const pmd::RailInfo& peer, const pmd::Route& /*route*/,
                                            Bytes ticket,
                                            Function<void(Result<pmd::Connection>)> on_done) {
  return connect_lane(local_, port, listener_of(peer), ticket, std::move(on_done));
}

void Rail::on_cm_event(verbs::CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    accept_lane(*local_, *this, event);
  } else if (event.type == RDMA_CM_EVENT_ADDR_CHANGE ||
             event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    listener_ = {};
    refresh();
  }
}

void Rail::read_device_events(std::uint32_t ready) {
  for (int count = 0; count < events_per_turn && !dead_; ++count) {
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
      if (auto* const link = static_cast<Link*>(event.element.qp->qp_context)) {
        link->on_device_event(event.event_type);
      }
      break;
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
      // The device also fails each queue pair that uses the queue.
      log(LogLevel::error, "{} reports: {}", device(), ibv_event_type_str(event.event_type));
      break;
    case IBV_EVENT_DEVICE_FATAL:
      dead_ = true;
      device_events_.reset();
      refresh();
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

void Rail::refresh() {
  look_at_port();
  const pmd::RailInfo now = describe();
  const pmd::RailInfo before = std::exchange(described_, now);
  const bool changed = now.up != before.up || now.nid.address != before.nid.address ||
                       now.metadata != before.metadata;
  if (changed && local_->context.on_change) {
    local_->context.on_change();
  }
}

void Rail::look_at_port() {
  next_refresh_ = local_->context.loop.after(refresh_interval, [this] { refresh(); });
  const Status active = check_port();
  const Status addressed = follow_address();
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
    for (Link* link = local_->links.front(); link != nullptr; link = local_->links.next(*link)) {
      link->fail(state_.error());
    }
  }
}

Status Rail::check_port() const {
  const auto port = local_->device->port(local_->port_number);
  if (dead_ || !port) {
    return Error(Errc::no_device,
                 "the device has failed or gone; see the kernel's log, and restart the node once "
                 "it is back");
  }
  if (port->state != IBV_PORT_ACTIVE && port->state != IBV_PORT_ACTIVE_DEFER) {
    const bool roce = port->link_layer == IBV_LINK_LAYER_ETHERNET;
    return fail(Errc::no_device, "its state is {}; check the cable, the switch and the {}",
                ibv_port_state_str(port->state), roce ? "interface" : "subnet manager");
  }
  return {};
}

Status Rail::follow_address() {
  const auto address = choose_address(list_addresses(*local_->device, local_->port_number),
                                      interface_, local_->settings);
  if (!address) {
    return address.error();
  }
  if (!listener_ || !address->ip->same_host(*local_->address.ip)) {
    if (const Status listening = listen(*address->ip); !listening) {
      return listening.error();
    }
  }
  local_->address = *address;
  return {};
}

Status Rail::listen(const SocketAddress& ip) {
  auto id = local_->channel.create_id(*this);
  if (!id) {
    return id.error();
  }
  if (rdma_bind_addr(id->get(), const_cast<sockaddr*>(ip.data())) != 0) {
    return system_error("bind rdma_cm to " + ip.host());
  }
  if (!id->is_bound_to(*local_->device, local_->port_number)) {
    return fail(Errc::no_device, "{} leads to another port; give each its own address", ip.host());
  }
  if (rdma_listen(id->get(), listen_backlog) != 0) {
    return system_error("listen with rdma_cm on " + ip.host());
  }
  listener_ = std::move(*id);
  return {};
}

Result<std::unique_ptr<Rail>> open_rail(const FoundPort& port, const RailSpec& spec,
                                        const Settings& settings, pmd::RailContext& context) {
  const auto attributes = port.device->port(port.number);
  if (const Status fit = attributes ? settings.check_against(*attributes) : attributes.error();
      !fit) {
    return fail(fit.error().code(), "{}: {}", port.name, fit.error().detail());
  }
  auto channel = verbs::CmChannel::create();
  if (!channel) {
    return channel.error();
  }
  std::shared_ptr<LocalEnd> local(new LocalEnd{.context = context,
                                               .device = port.device,
                                               .port_number = port.number,
                                               .settings = settings,
                                               .channel = std::move(*channel)});
  return std::make_unique<Rail>(spec.net, port.has_interface(spec.device) ? spec.device : "",
                                std::move(local));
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
    auto rail = open_rail(port, spec, *settings, context);
    if (!rail && named) {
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
