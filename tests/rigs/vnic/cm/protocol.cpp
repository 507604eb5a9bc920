// InfiniBand's connection protocol and SIDR, with their losses and retries.
#include "cm/manager.hpp"

namespace vnic::cm {
namespace {

constexpr unsigned most_tries = 16;
/// How long the kernel's tries last in all, which is what a program that never answers costs.
constexpr std::chrono::seconds patience{69};
constexpr std::uint8_t packet_lifetime = 18;

/// The peer's responder resources are this end's initiator depth, and the reverse.
void describe(rdma_ucm_conn_param& parameters, const Message& message, std::uint8_t room) {
  parameters.qp_num = message.terms.qp;
  parameters.srq = message.terms.srq;
  parameters.responder_resources = message.terms.initiator_depth;
  parameters.initiator_depth = message.terms.responder_resources;
  parameters.flow_control = message.terms.flow_control;
  parameters.retry_count = message.terms.retry_count;
  parameters.rnr_retry_count = message.terms.rnr_retry_count;
  parameters.private_data_len = room;
  std::copy_n(message.data.begin(), room, parameters.private_data);
}

// A subnet administrator knows both ports. RoCE has none, so there the requester's port decides.
Route route_between(const Port& own, const Port& peer) {
  constexpr auto rates =
      std::to_array<std::uint8_t>({IBV_RATE_100_GBPS, IBV_RATE_200_GBPS, IBV_RATE_400_GBPS});
  const Port& other = own.hardware.roce ? own : peer;
  return {.dlid = peer.place.lid(),
          .slid = own.place.lid(),
          .pkey = 0xffff,
          .sl = 0,
          .mtu = std::min(own.mtu_code(), other.mtu_code()),
          .rate = rates.at(
              static_cast<std::size_t>(std::min(own.hardware.speed, other.hardware.speed))),
          .lifetime = packet_lifetime,
          .global = own.hardware.roce || own.hardware.grh_required || peer.hardware.grh_required};
}

void adopt_terms(Id& id, const Message& message) {
  id.peer_id = message.from_id;
  id.theirs = message.terms;
  id.own.responder_resources = message.terms.initiator_depth;
  id.own.initiator_depth = message.terms.responder_resources;
}

}  // namespace

Engine::Clock::duration Manager::retry_time() const {
  return Engine::Clock::duration(fabric_.settings().timeout) / most_tries;
}

void Manager::settle(Id& id, State state) {
  id.state = state;
  id.due.reset();
}

void Manager::enter_timewait(Id& id) {
  id.state = State::timewait;
  id.due = machine_.engine.now() + retry_time();
}

void Manager::begin_resolving(Id& id, State state, std::uint32_t timeout_ms) {
  const auto tries = std::chrono::milliseconds(timeout_ms) / retry_time();
  id.state = state;
  id.tries = static_cast<unsigned>(std::min<std::int64_t>(tries, most_tries));
  try_resolving(id);
}

void Manager::try_resolving(Id& id) {
  const bool address = id.state == State::resolving_address;
  if (!has_address(id.peer) || !fabric_.connected(id.place(), id.peer)) {
    if (id.tries-- > 0) {
      id.due = machine_.engine.now() + retry_time();
    } else {
      settle(id, address ? State::bound : State::address_resolved);
      post(id, address ? Event::address_error : Event::route_error, -ETIMEDOUT);
    }
    return;
  }
  if (!address) {
    ++counters_of(id).routes_resolved;
    id.route = route_between(id.own_port(), fabric_.port_at(id.peer));
  }
  settle(id, address ? State::address_resolved : State::route_resolved);
  post(id, address ? Event::address_resolved : Event::route_resolved);
}

Message Manager::message_from(const Id& id, Kind kind, std::uint8_t status) {
  Message message;
  std::memset(static_cast<void*>(&message), 0, sizeof message);  // its padding is sent too
  message.kind = kind;
  message.status = status;
  message.from = id.place();
  message.to = id.peer;
  message.from_id = id.number;
  message.to_id = id.peer_id;
  message.from_port = id.port;
  message.to_port = id.peer_port;
  message.route = id.route.value_or(Route{});
  message.terms = id.own;
  return message;
}

void Manager::ask(Id& id, State state, const Message& message) {
  id.state = state;
  id.unanswered = message;
  id.tries = most_tries;
  transmit(id);
}

bool Manager::passes(const Message& message) {
  return Place::of_lid(message.route.dlid) == message.to &&
         Place::of_lid(message.route.slid) == message.from &&
         fabric_.connected(message.from, message.to) &&
         chance_.below(100) >= fabric_.settings().cm_loss_percent;
}

void Manager::transmit(Id& id) {
  --id.tries;
  if (!passes(id.unanswered)) {
    retry_soon(id);
    return;
  }
  if (id.state == State::request_sent) {
    const std::uint32_t listener = listener_at(id.peer, id.sidr(), id.peer_port);
    id.link = listener == 0 ? 0 : wire_.link_to(id.peer.host, listener);
  }
  if (id.link == 0) {
    on_orphaned(id, false);
    return;
  }
  id.lost = false;
  id.due = machine_.engine.now() + patience;
  wire_.send(id.link, {bytes_of(id.unanswered)});
}

void Manager::answer(LinkId link, Message message) {
  if (!passes(message)) {
    message.kind = Kind::lost;
  }
  wire_.send(link, {bytes_of(message)});
}

void Manager::turn_back(LinkId link, const Message& message, Kind kind, std::uint8_t status) {
  Message back = message;
  back.kind = kind;
  back.status = status;
  back.terms = {};
  back.data = {};
  std::swap(back.from, back.to);
  std::swap(back.from_id, back.to_id);
  std::swap(back.route.dlid, back.route.slid);
  answer(link, back);
}

void Manager::on_due(Id& id) {
  const bool was_lost = std::exchange(id.lost, false);
  if (id.state == State::resolving_address || id.state == State::resolving_route) {
    try_resolving(id);
  } else if (id.state == State::timewait) {
    settle(id, State::closed);
    post(id, Event::timewait_exit);
  } else if (was_lost && id.tries > 0) {
    transmit(id);
  } else if (id.state == State::disconnect_sent) {
    enter_timewait(id);
    post(id, Event::disconnected, -ETIMEDOUT);
  } else {
    settle(id, State::closed);
    post(id, Event::unreachable, -ETIMEDOUT);
  }
}

void Manager::retry_soon(Id& id) const {
  id.lost = true;
  id.due = machine_.engine.now() + retry_time();
}

// Each is said once, so it may be lost for good.
void Manager::say_goodbye(const Id& id) {
  if (id.sidr()) {
    if (id.state == State::request_received) {
      answer(id.link, message_from(id, Kind::sidr_reply, sidr_rejected));
    }
  } else if (id.state >= State::request_sent && id.state <= State::reply_received) {
    answer(id.link, message_from(id, Kind::reject,
                                 id.state == State::request_sent ? peer_gave_up : by_consumer));
  } else if (id.state == State::established) {
    answer(id.link, message_from(id, Kind::disconnect_request));
  } else if (id.state == State::disconnect_received) {
    answer(id.link, message_from(id, Kind::disconnect_reply));
  }
}

void Manager::on_hangup(LinkId link) {
  for (auto& [number, id] : ids_) {
    if (id.link != link) {
      continue;
    }
    id.link = 0;
    if (fabric_.connected(id.place(), id.peer)) {
      on_orphaned(id, true);
    } else if (id.awaits_answer()) {
      retry_soon(id);
    }
  }
}

// With no process at the far end, this is what its kernel would say.
void Manager::on_orphaned(Id& id, bool just_died) {
  if (id.sidr()) {
    on_message(id,
               message_from(Id(), Kind::sidr_reply, just_died ? sidr_rejected : sidr_no_listener));
  } else if (id.state <= State::reply_received) {
    const std::uint8_t unknown = id.state == State::request_sent ? no_listener : invalid_id;
    on_message(id, message_from(Id(), Kind::reject, just_died ? by_consumer : unknown));
  } else {
    on_message(id, message_from(Id(), id.state == State::established ? Kind::disconnect_request
                                                                     : Kind::disconnect_reply));
  }
}

void Manager::on_packet(LinkId link, Bytes packet) {
  const auto message = read_as<Message>(packet);
  if (message.kind == Kind::request || message.kind == Kind::sidr_request) {
    on_request(link, message);
    return;
  }
  // Before the reply, the active side does not know the passive id.
  const auto found = message.to_id != 0
                         ? ids_.find(message.to_id)
                         : std::ranges::find_if(ids_, [&](const auto& entry) {
                             const Id& id = entry.second;
                             return id.passive && id.link == link &&
                                    id.peer_id == message.from_id && id.state < State::closed;
                           });
  if (found != ids_.end() && found->second.state < State::closed) {
    on_message(found->second, message);
  } else if (message.kind == Kind::reply) {
    turn_back(link, message, Kind::reject, invalid_id);
  } else if (message.kind == Kind::disconnect_request) {
    turn_back(link, message, Kind::disconnect_reply, 0);
  }
}

void Manager::on_request(LinkId link, const Message& request) {
  const bool sidr = request.kind == Kind::sidr_request;
  const Id* listener = nullptr;
  for (const auto& [number, id] : ids_) {
    if (id.passive && id.link == link && id.peer_id == request.from_id &&
        id.state < State::closed) {
      return;  // a repeat
    }
    if (id.state == State::listening && id.sidr() == sidr && id.port == request.to_port &&
        id.device.value_or(request.to) == request.to) {
      listener = &id;
    }
  }
  const Kind refusal = sidr ? Kind::sidr_reply : Kind::reject;
  if (!listener) {
    turn_back(link, request, refusal, sidr ? sidr_no_listener : no_listener);
    return;
  }
  // In one subnet, the first port answers ARP for all, and has the route back.
  const bool astray = request.to.device != 0 && fabric_.find(request.to)->hardware.one_ip_subnet;
  if (astray || std::cmp_greater_equal(std::ranges::count(channels_.at(listener->channel),
                                                          listener->number, &Pending::owner),
                                       listener->backlog)) {
    turn_back(link, request, refusal, sidr ? sidr_rejected : by_consumer);
    return;
  }

  Id& id = create(listener->channel, listener->space);
  attach(id, request.to);
  id.state = State::request_received;
  id.passive = true;
  id.port = request.to_port;
  id.peer = request.from;
  id.peer_ip = request.from.ip();
  id.peer_port = request.from_port;
  id.link = link;
  Route& route = id.route.emplace(request.route);
  std::swap(route.dlid, route.slid);
  adopt_terms(id, request);

  rdma_ucm_event_resp event = event_for(id, Event::connect_request);
  if (sidr) {
    counters_of(id).sidr_repeats += request.answered_before ? 1 : 0;
    event.param.ud.private_data_len = sidr_request_room;
    std::copy_n(request.data.begin(), sidr_request_room, event.param.ud.private_data);
  } else {
    describe(event.param.conn, request, request_room);
  }
  post(*listener, event);
}

void Manager::on_message(Id& id, const Message& message) {
  switch (message.kind) {
    case Kind::reply:
      on_reply(id, message);
      break;
    case Kind::sidr_reply:
      on_sidr_reply(id, message);
      break;
    case Kind::ready:
      if (id.state == State::reply_sent) {
        settle(id, State::established);
        post(id, Event::established);
      }
      break;
    case Kind::reject:
      on_reject(id, message);
      break;
    case Kind::disconnect_request:
      on_disconnect_request(id);
      break;
    case Kind::disconnect_reply:
      if (id.state == State::disconnect_sent) {
        enter_timewait(id);
        post(id, Event::disconnected);
      }
      break;
    default:
      if (id.awaits_answer()) {
        id.unanswered.answered_before = true;
        retry_soon(id);
      }
  }
}

void Manager::on_reply(Id& id, const Message& reply) {
  if (id.state == State::request_sent) {
    adopt_terms(id, reply);
    settle(id, State::reply_received);
    rdma_ucm_event_resp event = event_for(id, Event::connect_response);
    describe(event.param.conn, reply, reply_room);
    post(id, event);
  } else if (id.state >= State::established) {
    answer(id.link, message_from(id, Kind::ready));
  }
}

void Manager::on_sidr_reply(Id& id, const Message& reply) {
  if (id.state != State::request_sent) {
    return;
  }
  settle(id, State::closed);
  rdma_ucm_event_resp event =
      event_for(id, reply.status == 0 ? Event::established : Event::unreachable, reply.status);
  rdma_ucm_ud_param& parameters = event.param.ud;
  parameters.private_data_len = sidr_reply_room;
  std::copy_n(reply.data.begin(), sidr_reply_room, parameters.private_data);
  if (reply.status == 0) {
    parameters.qp_num = reply.terms.qp;
    parameters.qkey = reply.terms.qkey;
    parameters.ah_attr = address_vector(id);
  }
  post(id, event);
}

void Manager::on_reject(Id& id, const Message& reject) {
  if (id.state < State::request_sent || id.state > State::established) {
    return;
  }
  settle(id, State::closed);
  rdma_ucm_event_resp event = event_for(id, Event::rejected, reject.status);
  event.param.conn.private_data_len = reject_room;
  std::copy_n(reject.data.begin(), reject_room, event.param.conn.private_data);
  post(id, event);
}

// The reply waits until the program disconnects too, or destroys its id.
void Manager::on_disconnect_request(Id& id) {
  if (id.state == State::established || id.state == State::reply_sent) {
    settle(id, State::disconnect_received);
    post(id, Event::disconnected);
  } else if (id.state == State::disconnect_sent || id.state == State::timewait) {
    answer(id.link, message_from(id, Kind::disconnect_reply));
    if (id.state == State::disconnect_sent) {
      enter_timewait(id);
      post(id, Event::disconnected);
    }
  }
}

}  // namespace vnic::cm
