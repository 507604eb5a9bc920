#include "ib_pmd/port_watch.hpp"

#include "base/log.hpp"
#include "ib_pmd/devices.hpp"
#include "path_cache/record.hpp"

namespace railyard::ib {
namespace {

using namespace std::chrono_literals;

// No verbs event tells of an IPoIB interface's addresses.
constexpr Duration refresh_interval = 2s;
constexpr int events_per_turn = 64;
constexpr int listen_backlog = 1024;
// How often to try for a port number that is free in both port spaces.
constexpr int listen_tries = 16;

}  // namespace

PortWatch::PortWatch(LocalEnd& local, std::string interface, Function<void()> on_refreshed,
                     Function<void(verbs::CmEvent&)> on_request)
    : local_(local),
      interface_(std::move(interface)),
      on_refreshed_(std::move(on_refreshed)),
      on_request_(std::move(on_request)) {
  EventLoop& loop = local.context.loop;
  if (local.channel) {
    cm_events_ =
        loop.watch(local.channel->fd(), EPOLLIN, [channel = *local.channel](std::uint32_t) {
          for (int count = 0; count < events_per_turn && channel.dispatch(); ++count) {
          }
        });
  }
  device_events_ = loop.watch(local.device->event_fd(), EPOLLIN,
                              [this](std::uint32_t ready) { read_device_events(ready); });
  query_port_state();
}

void PortWatch::on_cm_event(verbs::CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    on_request_(event);
  } else if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    // Some drivers raise no fatal event, but hold the removal up until the device is closed.
    become_defunct();
  } else if (event.type == RDMA_CM_EVENT_ADDR_CHANGE) {
    stop_listening();
    refresh();
  }
}

void PortWatch::read_device_events(std::uint32_t ready) {
  for (int count = 0; count < events_per_turn && !local_.device->is_gone(); ++count) {
    const auto event = local_.device->next_event();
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

void PortWatch::on_device_event(const ibv_async_event& event) {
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
      log(LogLevel::error, "{} reports: {}", local_.name(), ibv_event_type_str(event.event_type));
      break;
    case IBV_EVENT_DEVICE_FATAL:
      local_.device->mark_gone();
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
      if (path_cache::PathRecords* const records = local_.context.state<Hooks>().path_records;
          records != nullptr && event.element.port_num == local_.port_number) {
        records->on_port_event(local_.name());
      }
      refresh();
      break;
    default:
      refresh();
      break;
  }
}

void PortWatch::become_defunct() {
  if (std::exchange(defunct_, true)) {
    return;
  }
  note_lost_device(local_.device->name());
  next_refresh_.reset();
  stop_listening();
  state_ =
      fail(Errc::unreachable, "{} has been reset or removed; see the kernel's log", local_.name());
  fail_queue_pairs();
  on_refreshed_();
}

void PortWatch::fail_queue_pairs() {
  for (ConnectedQp* qp = local_.qps.front(); qp != nullptr; qp = local_.qps.next(*qp)) {
    qp->fail(state_.error());
  }
}

void PortWatch::refresh() {
  if (!defunct_) {
    query_port_state();
    on_refreshed_();
  }
}

void PortWatch::query_port_state() {
  next_refresh_ = local_.context.loop.after(refresh_interval, [this] { refresh(); });
  const Status active = check_port();
  const Status addressed = follow_address();
  const std::string& interface = local_.address.interface;
  local_.link = LinkWidth::read(local_.device->port_folder(local_.port_number),
                                interface.empty() ? "" : "/sys/class/net/" + interface);
  const bool was_up = state_.has_value();
  state_ = {};
  if (!active || !addressed) {
    state_ = fail(Errc::unreachable, "{} is down: {}", local_.name(),
                  (active ? addressed : active).error().detail());
  }
  if (was_up != state_.has_value()) {
    log(LogLevel::info, "{}", state_ ? local_.name() + " is up" : state_.error().message());
  }
  // Only new lanes need the address, and looking it up can fail for want of a descriptor.
  if (!active) {
    fail_queue_pairs();
  }
}

Status PortWatch::check_port() const {
  const auto port = local_.device->port(local_.port_number);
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

Status PortWatch::follow_address() {
  const auto port = local_.device->port(local_.port_number);
  ibv_gid gid{};
  const bool on_infiniband =
      port && port->link_layer != IBV_LINK_LAYER_ETHERNET &&
      ibv_query_gid(local_.device->context(), local_.port_number, 0, &gid) == 0;
  if (on_infiniband) {
    local_.metadata.gid = path_cache::gid_from(gid);
    local_.metadata.lid = port->lid;
    local_.metadata.lmc = port->lmc;
    local_.metadata.manager_lid = port->sm_lid;
  }
  const auto address = choose_address(list_addresses(*local_.device, local_.port_number),
                                      interface_, local_.settings);
  Status usable = address ? Status() : address.error();
  if (address && local_.channel && (!listener_ || !address->ip->same_host(*local_.address.ip))) {
    stop_listening();
    // Notes can stand in for a listener, but not for an address that belongs to another port.
    const Status listening = listen(*address->ip);
    if (!listening && listening.error().code() == Errc::no_device) {
      usable = listening;
    } else if (!listening) {
      log(LogLevel::debug, "{} connects over discovery: {}", local_.name(),
          listening.error().detail());
    }
  }
  // An operator who names an interface means its address.
  if (on_infiniband && interface_.empty() && (!usable || !local_.channel)) {
    stop_listening();
    local_.address = {};
    return {};
  }
  if (!usable) {
    return usable;
  }
  local_.address = *address;
  local_.metadata.fabric = address->fabric;
  if (address->fabric != Fabric::infiniband) {
    local_.metadata.gid = address->gid;
  }
  return {};
}

void PortWatch::stop_listening() {
  listener_ = {};
  sidr_listener_ = {};
  local_.metadata.port = 0;
}

Status PortWatch::listen(const SocketAddress& ip) {
  Status outcome;
  for (int tries = 0; tries < listen_tries; ++tries) {
    auto first = listen_in(RDMA_PS_TCP, ip);
    if (!first) {
      return first.error();
    }
    const std::uint16_t port = ntohs(rdma_get_src_port(first->get()));
    auto second = local_.metadata.xrc != XrcMode::cannot
                      ? listen_in(RDMA_PS_UDP, ip.with_port(port))
                      : verbs::CmId();
    if (second) {
      listener_ = std::move(*first);
      sidr_listener_ = std::move(*second);
      local_.metadata.port = port;
      return {};
    }
    outcome = second.error();
  }
  return outcome;
}

Result<verbs::CmId> PortWatch::listen_in(rdma_port_space space, const SocketAddress& address) {
  auto id = local_.channel->create_id(*this, space);
  if (!id) {
    return id.error();
  }
  if (rdma_bind_addr(id->get(), const_cast<sockaddr*>(address.data())) != 0) {
    return system_error("bind rdma_cm to " + address.host());
  }
  if (!id->is_bound_to(*local_.device, local_.port_number)) {
    return fail(Errc::no_device, "{} leads to another port; give each its own address",
                address.host());
  }
  if (rdma_listen(id->get(), listen_backlog) != 0) {
    return system_error("listen with rdma_cm on " + address.host());
  }
  return id;
}

}  // namespace railyard::ib
