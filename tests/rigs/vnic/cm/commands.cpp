// The commands that librdmacm writes to /dev/infiniband/rdma_cm.
#include <netinet/in.h>

#include <infiniband/sa.h>

#include "cm/manager.hpp"

namespace vnic::cm {
namespace {

constexpr std::uint32_t max_backlog = 1024;
constexpr std::uint16_t default_partition = 0x7fff;

/// Where a command wants its response, and how much of it the library knows.
template <class T>
void respond(std::uint64_t address, const T& response, std::size_t room = sizeof(T)) {
  std::memcpy(reinterpret_cast<void*>(address), &response, std::min(room, sizeof response));
}

/// In host order, and 0 for any. No interface has an IPv6 address.
std::uint32_t ip_in(const sockaddr_in6& address) {
  if (address.sin6_family == AF_INET) {
    return ntohl(read_as<sockaddr_in>(bytes_of(address)).sin_addr.s_addr);
  }
  require(address.sin6_family == AF_INET6, EAFNOSUPPORT);
  require(IN6_IS_ADDR_UNSPECIFIED(&address.sin6_addr), EADDRNOTAVAIL);
  return 0;
}

sockaddr_in6 socket_address(sa_family_t family, std::uint32_t ip, std::uint16_t port) {
  const sockaddr_in address{family, htons(port), {htonl(ip)}, {}};
  return read_as<sockaddr_in6>(bytes_of(address));
}

rdma_ucm_query_route_resp describe(const Id& id) {
  rdma_ucm_query_route_resp response{};
  response.ibdev_index = ~0U;
  if (id.state == Id::State::idle) {
    return response;
  }
  response.src_addr = socket_address(id.family, id.device ? id.device->ip() : 0, id.port);
  if (!id.device) {
    return response;
  }
  response.node_guid = id.own_port().node_guid();
  response.ibdev_index = kernel_index(id.device->device, id.device_life);
  response.port_num = 1;
  ib_user_path_rec& path = response.ib_route[0];
  std::ranges::copy(Port::gid_of(id.place(), id.framing()), path.sgid);
  path.pkey = 0xffff;
  if (id.peer_ip != 0) {
    response.dst_addr = socket_address(AF_INET, id.peer_ip, id.peer_port);
    std::ranges::copy(Port::gid_of(id.peer, id.framing()), path.dgid);
  }
  if (id.route) {
    response.num_paths = 1;
    path.dlid = id.hardware->roce ? 0 : htons(id.route->dlid);
    path.slid = id.hardware->roce ? 0 : htons(id.route->slid);
    path.hop_limit = address_vector(id).grh.hop_limit;
    path.pkey = htons(id.route->pkey);
    path.sl = id.route->sl;
    path.mtu = id.route->mtu;
    path.rate = id.route->rate;
    path.packet_life_time = id.route->lifetime;
    path.reversible = 1;
    path.mtu_selector = path.rate_selector = path.packet_life_time_selector = 2;  // exactly
  }
  return response;
}

ib_uverbs_qp_attr qp_attributes(const Id& id, std::uint32_t state) {
  using State = Id::State;
  require(id.device.has_value());
  ib_uverbs_qp_attr attributes{};
  attributes.qp_state = state;
  if (state == IBV_QPS_INIT || id.sidr()) {
    attributes.qp_attr_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                              (id.sidr() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    attributes.port_num = 1;
    attributes.qkey = udp_qkey;
    if (id.state >= State::request_sent) {
      attributes.qp_access_flags =
          IBV_ACCESS_REMOTE_WRITE |
          (id.own.responder_resources > 0 ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC : 0);
    }
    return attributes;
  }
  require(id.state >= State::request_received && id.state <= State::established);
  const Route route = id.route.value_or(Route{});
  if (state == IBV_QPS_RTR) {
    attributes.qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    attributes.ah_attr = address_vector(id);
    attributes.path_mtu = route.mtu;
    attributes.dest_qp_num = id.theirs.qp;
    attributes.rq_psn = id.own.psn;
    attributes.max_dest_rd_atomic = id.own.responder_resources;
    return attributes;
  }
  require(state == IBV_QPS_RTS);
  attributes.qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                            IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  attributes.sq_psn = id.theirs.psn;
  attributes.timeout = id.ack_timeout.value_or(std::min(31, route.lifetime + 1));
  attributes.retry_cnt = (id.passive ? id.theirs : id.own).retry_count;
  attributes.rnr_retry = id.theirs.rnr_retry_count;
  attributes.max_rd_atomic = id.own.initiator_depth;
  return attributes;
}

void put_data(Message& message, const std::uint8_t* data, std::uint8_t length, std::uint8_t room) {
  require(length <= room);
  std::copy_n(data, length, message.data.begin());
}

Terms terms_in(const rdma_ucm_conn_param& parameters, const Id& id) {
  return {.qp = parameters.qp_num,
          .psn = id.own.psn,
          .qkey = parameters.qkey != 0 ? parameters.qkey : udp_qkey,
          .responder_resources = parameters.responder_resources,
          .initiator_depth = parameters.initiator_depth,
          .retry_count = std::min<std::uint8_t>(parameters.retry_count, 7),
          .rnr_retry_count = std::min<std::uint8_t>(parameters.rnr_retry_count, 7),
          .flow_control = parameters.flow_control,
          .srq = parameters.srq};
}

}  // namespace

ib_uverbs_ah_attr address_vector(const Id& id) {
  const Route route = id.route.value_or(Route{});
  ib_uverbs_ah_attr vector{};
  if (!id.hardware->roce) {
    vector.dlid = route.dlid;
    vector.src_path_bits = route.slid & ((1 << lmc) - 1);
  }
  if (route.global) {
    vector.is_global = 1;
    std::ranges::copy(Port::gid_of(id.peer, id.framing()), vector.grh.dgid);
    vector.grh.sgid_index = static_cast<std::uint8_t>(id.own_port().cm_gid_index());
    vector.grh.hop_limit = 64;
  }
  vector.sl = route.sl;
  vector.static_rate = route.rate;
  vector.port_num = 1;
  return vector;
}

bool Manager::execute(int channel, Bytes written) {
  require(written.size() >= sizeof(rdma_ucm_cmd_hdr));
  const auto header = read_as<rdma_ucm_cmd_hdr>(written);
  const Bytes body = written.subspan(sizeof header);
  // Calls `action(id, request)`.
  const auto on_id = [&]<class Request>(Request request, auto action) {
    request = read_as<Request>(body);
    Id& id = find(channel, request.id);
    require(id.state != State::removed, ENODEV);
    action(id, request);
  };
  switch (header.cmd) {
    case RDMA_USER_CM_CMD_GET_EVENT:
      return get_event(channel, read_as<rdma_ucm_get_event>(body).response, header.out);
    case RDMA_USER_CM_CMD_CREATE_ID:
      create_id(channel, read_as<rdma_ucm_create_id>(body));
      break;
    case RDMA_USER_CM_CMD_DESTROY_ID:
      destroy_id(channel, read_as<rdma_ucm_destroy_id>(body));
      break;
    case RDMA_USER_CM_CMD_MIGRATE_ID:
      migrate_id(channel, read_as<rdma_ucm_migrate_id>(body));
      break;
    case RDMA_USER_CM_CMD_BIND_IP:
      on_id(rdma_ucm_bind_ip{}, [&](Id& id, auto& request) { bind_address(id, request.addr); });
      break;
    case RDMA_USER_CM_CMD_RESOLVE_IP:
      on_id(rdma_ucm_resolve_ip{}, [&](Id& id, auto& request) { resolve_address(id, request); });
      break;
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
      on_id(rdma_ucm_resolve_route{},
            [&](Id& id, auto& request) { resolve_route(id, request.timeout_ms); });
      break;
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
      on_id(rdma_ucm_query{},
            [&](Id& id, auto& request) { respond(request.response, describe(id), header.out); });
      break;
    case RDMA_USER_CM_CMD_INIT_QP_ATTR:
      on_id(rdma_ucm_init_qp_attr{}, [&](Id& id, auto& request) {
        respond(request.response, qp_attributes(id, request.qp_state));
      });
      break;
    case RDMA_USER_CM_CMD_SET_OPTION:
      on_id(rdma_ucm_set_option{}, [&](Id& id, auto& request) { set_option(id, request); });
      break;
    case RDMA_USER_CM_CMD_LISTEN:
      on_id(rdma_ucm_listen{}, [&](Id& id, auto& request) { listen(id, request.backlog); });
      break;
    case RDMA_USER_CM_CMD_CONNECT:
      on_id(rdma_ucm_connect{}, [&](Id& id, auto& request) { connect(id, request.conn_param); });
      break;
    case RDMA_USER_CM_CMD_ACCEPT:
      on_id(rdma_ucm_accept{}, [&](Id& id, auto& request) { accept(id, request); });
      break;
    case RDMA_USER_CM_CMD_REJECT:
      on_id(rdma_ucm_reject{}, [&](Id& id, auto& request) { reject(id, request); });
      break;
    case RDMA_USER_CM_CMD_DISCONNECT:
      on_id(rdma_ucm_disconnect{}, [&](Id& id, auto& /*request*/) { disconnect(id); });
      break;
    case RDMA_USER_CM_CMD_NOTIFY:
      on_id(rdma_ucm_notify{}, [&](Id& id, auto& request) { notify(id, request.event); });
      break;
    default:  // among them those for AF_IB, so that the library keeps to the IP commands
      require(false, ENOSYS);
  }
  return true;
}

void Manager::create_id(int channel, const rdma_ucm_create_id& request) {
  require(request.ps == RDMA_PS_TCP || request.ps == RDMA_PS_UDP, EPROTONOSUPPORT);
  Id& id = create(channel, request.ps);
  id.user = request.uid;
  respond(request.response, rdma_ucm_create_id_resp{id.number});
}

void Manager::destroy_id(int channel, const rdma_ucm_destroy_id& request) {
  Id& id = find(channel, request.id);
  respond(request.response, rdma_ucm_destroy_id_resp{id.events_reported});
  destroy(id);
}

void Manager::migrate_id(int channel, const rdma_ucm_migrate_id& request) {
  Id& id = find(static_cast<int>(request.fd), request.id);
  const Queue unread = withdraw(id);
  id.channel = channel;
  for (const Pending& pending : unread) {
    ids_.at(pending.event.id).channel = channel;
    post(id, pending.event);
  }
  respond(request.response, rdma_ucm_migrate_resp{id.events_reported});
}

bool Manager::get_event(int channel, std::uint64_t response, std::size_t room) {
  require(channels_.contains(channel), EBADF);
  if (channels_.at(channel).empty()) {
    return false;
  }
  edit(channel, [&](Queue& queue) {
    respond(response, queue.front().event, room);
    ++ids_.at(queue.front().owner).events_reported;
    queue.pop_front();
  });
  return true;
}

void Manager::bind_address(Id& id, const sockaddr_in6& address) {
  require(id.state == State::idle);
  std::optional<Place> device;
  if (const std::uint32_t ip = ip_in(address); ip != 0) {
    device = Place::of_ip(ip);
    require(device && device->host == fabric_.settings().host && has_address(*device),
            EADDRNOTAVAIL);
  }
  bind(id, device, ntohs(address.sin6_port));
  id.family = address.sin6_family;
}

void Manager::resolve_address(Id& id, const rdma_ucm_resolve_ip& request) {
  require(request.dst_addr.sin6_family == AF_INET, EAFNOSUPPORT);
  if (id.state == State::idle && request.src_addr.sin6_family != 0) {
    bind_address(id, request.src_addr);
  }
  require(id.state == State::idle || id.state == State::bound);
  const std::uint32_t ip = ip_in(request.dst_addr);
  const auto peer = Place::of_ip(ip);
  // Without a source, the first route to the subnet chooses the device.
  Place own{fabric_.settings().host, 0};
  if (!fabric_.find(own)->hardware.one_ip_subnet) {
    own.device = peer.value_or(Place{}).device;
  }
  own = id.device.value_or(own);
  if (!peer || !has_address(own)) {
    post(id, Event::address_error, -ENODEV);
    return;
  }
  if (id.state == State::idle) {
    bind(id, own, 0);
  } else if (!id.device) {
    attach(id, own);
  }
  id.family = AF_INET;
  id.peer = *peer;
  id.peer_ip = ip;
  id.peer_port = ntohs(request.dst_addr.sin6_port);
  begin_resolving(id, State::resolving_address, request.timeout_ms);
}

void Manager::resolve_route(Id& id, std::uint32_t timeout_ms) {
  require(id.state == State::address_resolved);
  begin_resolving(id, State::resolving_route, timeout_ms);
}

void Manager::listen(Id& id, std::uint32_t backlog) {
  if (id.state == State::idle) {
    bind(id, std::nullopt, 0);
  }
  require(id.state == State::bound);
  id.state = State::listening;
  id.backlog = backlog == 0 ? max_backlog : std::min(backlog, max_backlog);
  for (const Place device : devices_of(id.device)) {
    listener_at(device, id.sidr(), id.port) = fabric_.process();
    count(id, device, Resource::listener);
  }
}

void Manager::set_option(Id& id, const rdma_ucm_set_option& request) {
  const Bytes value(reinterpret_cast<const std::byte*>(request.optval), request.optlen);
  if (request.level == RDMA_OPTION_IB && request.optname == RDMA_OPTION_IB_PATH) {
    set_path(id, value);
    return;
  }
  require(request.level == RDMA_OPTION_ID && request.optname <= RDMA_OPTION_ID_ACK_TIMEOUT, ENOSYS);
  const bool byte =
      request.optname == RDMA_OPTION_ID_TOS || request.optname == RDMA_OPTION_ID_ACK_TIMEOUT;
  require(value.size() == (byte ? 1 : sizeof(int)));
  if (request.optname == RDMA_OPTION_ID_ACK_TIMEOUT) {
    require(!id.sidr());
    id.ack_timeout = read_as<std::uint8_t>(value);
  }
}

void Manager::set_path(Id& id, Bytes value) {
  constexpr std::uint32_t flags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;
  require(value.size() % sizeof(ibv_path_data) == 0 && id.state == State::address_resolved);
  while (!value.empty() && read_as<ibv_path_data>(value).flags != flags) {
    value = value.subspan(sizeof(ibv_path_data));
  }
  require(!value.empty());
  const ibv_path_record path = read_as<ibv_path_data>(value).path;
  const auto without_selector = [](std::uint8_t field) -> std::uint8_t { return field & 0x3f; };
  id.route = {.dlid = ntohs(path.dlid),
              .slid = ntohs(path.slid),
              .pkey = ntohs(path.pkey),
              .sl = static_cast<std::uint8_t>(ntohs(path.qosclass_sl) & 0xf),
              .mtu = without_selector(path.mtu),
              .rate = without_selector(path.rate),
              .lifetime = without_selector(path.packetlifetime),
              .global = (ntohl(path.flowlabel_hoplimit) & 0xff) > 0};
  id.route_given = true;
  id.state = State::route_resolved;
  post(id, Event::route_resolved);
}

void Manager::connect(Id& id, const rdma_ucm_conn_param& parameters) {
  require(id.state == State::route_resolved && parameters.valid != 0);
  const Route route = id.route.value_or(Route{});
  require((route.pkey & default_partition) == default_partition);
  require(route.global || !id.hardware->grh_required);
  id.own = terms_in(parameters, id);
  Message request = message_from(id, id.sidr() ? Kind::sidr_request : Kind::request);
  put_data(request, parameters.private_data, parameters.private_data_len,
           id.sidr() ? sidr_request_room : request_room);
  DeviceState& device = *fabric_.find(id.place());
  ++(id.sidr() ? device.counters.sidr_requests : device.counters.cm_requests);
  device.paths.add({route.dlid, route.slid, route.sl,
                    id.route_given ? Path::Source::given : Path::Source::resolved, id.sidr()});
  ask(id, State::request_sent, request);
}

void Manager::accept(Id& id, const rdma_ucm_accept& request) {
  const rdma_ucm_conn_param& parameters = request.conn_param;
  if (parameters.valid == 0) {  // the active side's
    require(id.state == State::reply_received);
    settle(id, State::established);
    answer(id.link, message_from(id, Kind::ready));
    return;
  }
  require(id.state == State::request_received);
  Message reply = message_from(id, id.sidr() ? Kind::sidr_reply : Kind::reply);
  put_data(reply, parameters.private_data, parameters.private_data_len,
           id.sidr() ? sidr_reply_room : reply_room);
  reply.terms = id.own = terms_in(parameters, id);
  id.user = request.uid;
  if (id.sidr()) {
    settle(id, State::closed);  // so a repeat of the request is a new one
    answer(id.link, reply);
  } else {
    ask(id, State::reply_sent, reply);
  }
}

void Manager::reject(Id& id, const rdma_ucm_reject& request) {
  require(id.state >= State::request_sent && id.state <= State::reply_received);
  require(!id.sidr() || id.state == State::request_received);
  const std::uint8_t reason = request.reason != 0 ? request.reason : by_consumer;
  Message refusal = id.sidr() ? message_from(id, Kind::sidr_reply, sidr_rejected)
                              : message_from(id, Kind::reject, reason);
  put_data(refusal, request.private_data, request.private_data_len,
           id.sidr() ? sidr_reply_room : reject_room);
  settle(id, State::closed);
  answer(id.link, refusal);
}

void Manager::disconnect(Id& id) {
  require(id.state >= State::request_sent);
  if (id.state == State::established) {
    ask(id, State::disconnect_sent, message_from(id, Kind::disconnect_request));
  } else if (id.state == State::disconnect_received) {
    answer(id.link, message_from(id, Kind::disconnect_reply));
    enter_timewait(id);
  }
}

void Manager::notify(Id& id, std::uint32_t event) {
  require(event == IBV_EVENT_COMM_EST);
  require(id.state == State::reply_sent, id.state == State::established ? EISCONN : EINVAL);
  settle(id, State::established);
  post(id, Event::established);
}

}  // namespace vnic::cm
