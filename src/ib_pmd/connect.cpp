#include "ib_pmd/connect.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "ib_pmd/port.hpp"

namespace railyard::ib {
namespace {

constexpr int resolve_timeout_ms = 5000;
constexpr Duration cache_poll_interval = std::chrono::milliseconds(10);
constexpr int most_reads_in_flight = 16;
// A peer's worker may not poll for a long time, and is no less alive for that.
constexpr std::uint8_t retry_for_ever = 7;
// The reason in a rejection that the peer's program made, and not its kernel.
constexpr int rejected_by_consumer = 28;

/// How many RDMA reads a queue pair serves, and issues, at once.
struct ReadDepths {
  std::uint8_t responder;
  std::uint8_t initiator;
};

ReadDepths read_depths_of(const verbs::Device& device) {
  const auto capped = [](int limit) {
    return static_cast<std::uint8_t>(std::min(limit, most_reads_in_flight));
  };
  return {capped(device.limits().max_qp_rd_atom), capped(device.limits().max_qp_init_rd_atom)};
}

/// `private_data` must outlive the result.
rdma_conn_param parameters_of(const LocalEnd& local, const QueuePair& pair, ReadDepths depths,
                              const Buffer& private_data) {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<std::uint8_t>(private_data.size()),
          .responder_resources = depths.responder,
          .initiator_depth = depths.initiator,
          .flow_control = 0,
          .retry_count = local.settings.retry_count,
          .rnr_retry_count = retry_for_ever,
          .srq = 1,
          .qp_num = pair.get()->qp_num};
}

void apply_path_settings(const LocalEnd& local, ibv_mtu peer_mtu, ibv_qp_attr& attributes) {
  const Settings& settings = local.settings;
  ibv_ah_attr& path = attributes.ah_attr;
  attributes.path_mtu = std::min({attributes.path_mtu, settings.mtu, peer_mtu});
  path.sl = settings.sl.value_or(path.sl);
  path.grh.traffic_class = settings.tclass.value_or(path.grh.traffic_class);
  if (local.address.fabric != Fabric::infiniband) {
    path.grh.sgid_index = local.address.gid_index;
  }
}

/// Makes the queue pair ready to send, with rdma_cm's attributes as the settings amend them.
Result<ReadDepths> bring_up(const LocalEnd& local, const Link& link, ibv_mtu peer_mtu) {
  ReadDepths depths = read_depths_of(*local.device);
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    int mask = 0;
    if (rdma_init_qp_attr(link.id(), &attributes, &mask) != 0) {
      return system_error("get a connection's attributes from rdma_cm");
    }
    if (state == IBV_QPS_INIT) {
      attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    } else if (state == IBV_QPS_RTR) {
      apply_path_settings(local, peer_mtu, attributes);
      attributes.min_rnr_timer = local.settings.rnr_timer;
      depths.responder = std::min(depths.responder, attributes.max_dest_rd_atomic);
      attributes.max_dest_rd_atomic = depths.responder;
    } else {
      attributes.timeout = local.settings.timeout;
      attributes.retry_cnt = local.settings.retry_count;
      attributes.rnr_retry = retry_for_ever;
      depths.initiator = std::min(depths.initiator, attributes.max_rd_atomic);
      attributes.max_rd_atomic = depths.initiator;
    }
    if (const int error = ibv_modify_qp(link.pair().get(), &attributes, mask); error != 0) {
      return system_error("connect a queue pair on " + local.name(), error);
    }
  }
  return depths;
}

std::unique_ptr<Lane> make_lane(LocalEnd& local, Port& port, std::unique_ptr<QueuePair> pair,
                                verbs::CmId id) {
  auto link = Link::create(std::move(pair), std::move(id), local.context.loop.inbox());
  local.links.push_back(*link);
  port.enrol(link);
  return std::make_unique<Lane>(std::move(link));
}

void refuse(rdma_cm_id* id, const Error& error) {
  const Buffer refusal = encode_refusal(error);
  rdma_reject(id, refusal.data(), static_cast<std::uint8_t>(refusal.size()));
}

Status send_acceptance(const LocalEnd& local, const Link& link, ibv_mtu peer_mtu, Bytes ticket) {
  const auto depths = bring_up(local, link, peer_mtu);
  if (!depths) {
    return depths.error();
  }
  const Buffer offer = Offer{.mtu = local.settings.mtu, .ticket = ticket}.encode();
  rdma_conn_param parameters = parameters_of(local, link.pair(), *depths, offer);
  if (rdma_accept(link.id(), &parameters) != 0) {
    return system_error("accept an RDMA connection");
  }
  return {};
}

/// Resolves the address, then takes a route from the path cache or resolves one, then asks.
class Connector final : public pmd::Attempt, public verbs::CmUser {
 public:
  Connector(std::shared_ptr<LocalEnd> local, std::shared_ptr<Port> port, Bytes ticket,
            Function<void(Result<pmd::Connection>)> on_done)
      : local_(std::move(local)),
        port_(std::move(port)),
        offer_(Offer{.mtu = local_->settings.mtu, .ticket = ticket}.encode()),
        on_done_(std::move(on_done)),
        path_(local_->context.path_records, local_->address.fabric, local_->settings),
        cache_deadline_(local_->context.loop.now() + local_->context.connect_timeout / 4) {}

  /// rdma_cm takes over a minute to give up on a silent path, so the caller does that first.
  ~Connector() override { blame_path_if_unanswered(); }

  void start(const Result<SocketAddress>& peer) {
    if (const Status started = peer ? resolve_address(*peer) : peer.error(); !started) {
      timer_ = local_->context.loop.after({}, [this, error = started.error()] { finish(error); });
    }
  }

  void on_cm_event(verbs::CmEvent& event) override {
    if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE || event.type == RDMA_CM_EVENT_REJECTED) {
      awaits_peer_ = false;
    }
    if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE) {
      finish(establish(event.private_data));
    } else if (const Status going = advance(event); !going) {
      finish(going.error());
    }
  }

 private:
  Status resolve_address(const SocketAddress& peer) {
    peer_ = peer;
    auto id = local_->channel.create_id(*this);
    if (!id) {
      return id.error();
    }
    // Bound to the rail's address, or the kernel would pick a device by its routes.
    if (rdma_resolve_addr(id->get(), const_cast<sockaddr*>(local_->address.ip->data()),
                          const_cast<sockaddr*>(peer_.data()), resolve_timeout_ms) != 0) {
      return unreachable(errno_text(errno));
    }
    id_ = std::move(*id);
    return {};
  }

  Status advance(const verbs::CmEvent& event) {
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        return resolve_route();
      case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return request();
      case RDMA_CM_EVENT_REJECTED:
        if (event.status == rejected_by_consumer && !event.private_data.empty() &&
            event.private_data.front() != std::byte{}) {
          return decode_refusal(event.private_data);
        }
        return unreachable(fmt::format("nothing accepts there (reject reason {})", event.status));
      default:
        return unreachable(event.status < 0 ? errno_text(-event.status)
                                            : rdma_event_str(event.type));
    }
  }

  Status resolve_route() {
    if (!id_.is_bound_to(*local_->device, local_->port_number)) {
      return unreachable("the route leads through another port");
    }
    if (auto tclass = local_->settings.tclass) {
      if (rdma_set_option(id_.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &*tclass, 1) != 0) {
        return system_error("set a connection's traffic class");
      }
    }
    return find_route();
  }

  Status find_route() {
    EventLoop& loop = local_->context.loop;
    const Status cached = path_.hand_over(*id_.get());
    // The connections that start a job would otherwise all miss, and flood the SA.
    if (cached.try_again() && loop.now() < cache_deadline_) {
      timer_ = loop.after(cache_poll_interval, [this] {
        if (const Status going = find_route(); !going) {
          finish(going.error());
        }
      });
    } else if (!cached && rdma_resolve_route(id_.get(), resolve_timeout_ms) != 0) {
      return unreachable(errno_text(errno));
    }
    return {};
  }

  void blame_path_if_unanswered() {
    if (std::exchange(awaits_peer_, false)) {
      path_.report_failure();
    }
  }

  Status request() {
    auto pair = QueuePair::create(port_->queues());
    if (!pair) {
      return pair.error();
    }
    pair_ = std::move(*pair);
    awaits_peer_ = true;
    rdma_conn_param parameters =
        parameters_of(*local_, *pair_, read_depths_of(*local_->device), offer_);
    if (rdma_connect(id_.get(), &parameters) != 0) {
      return unreachable(errno_text(errno));
    }
    return {};
  }

  Result<pmd::Connection> establish(Bytes private_data) {
    const auto offer = Offer::decode(private_data);
    if (!offer) {
      return offer.error();
    }
    auto lane = make_lane(*local_, *port_, std::move(pair_), std::move(id_));
    lane->link().set_path(path_);
    if (const auto ready = bring_up(*local_, lane->link(), offer->mtu); !ready) {
      return ready.error();
    }
    if (rdma_establish(lane->link().id()) != 0) {
      return unreachable(errno_text(errno));
    }
    return pmd::Connection{.lane = std::move(lane),
                           .ticket = Buffer(offer->ticket.begin(), offer->ticket.end())};
  }

  [[nodiscard]] Error unreachable(std::string_view cause) const {
    return fail(Errc::unreachable,
                "cannot reach {} from {}: {}; check that the peer runs and that both ports are on "
                "one fabric",
                peer_.to_string(), local_->name(), cause);
  }

  /// The callback may destroy this.
  void finish(Result<pmd::Connection> result) {
    blame_path_if_unanswered();
    timer_.reset();
    id_ = {};
    pair_.reset();
    port_.reset();
    const auto on_done = std::move(on_done_);
    on_done(std::move(result));
  }

  std::shared_ptr<LocalEnd> local_;
  std::shared_ptr<Port> port_;
  Buffer offer_;
  Function<void(Result<pmd::Connection>)> on_done_;
  CachedPath path_;
  Deadline cache_deadline_;
  bool awaits_peer_ = false;
  SocketAddress peer_;
  verbs::CmId id_;
  std::unique_ptr<QueuePair> pair_;
  Subscription timer_;
};

}  // namespace

std::string LocalEnd::name() const { return fmt::format("{}:{}", device->name(), port_number); }

std::unique_ptr<pmd::Attempt> connect_lane(const std::shared_ptr<LocalEnd>& local,
                                           const std::shared_ptr<pmd::Port>& port,
                                           const Result<SocketAddress>& peer, Bytes ticket,
                                           Function<void(Result<pmd::Connection>)> on_done) {
  auto connector = std::make_unique<Connector>(local, std::static_pointer_cast<Port>(port), ticket,
                                               std::move(on_done));
  connector->start(peer);
  return connector;
}

void accept_lane(LocalEnd& local, pmd::Rail& rail, verbs::CmEvent& event) {
  rdma_cm_id* const id = event.request.get();
  const auto offer = Offer::decode(event.private_data);
  const auto admission = offer ? local.context.admit(rail, offer->ticket) : offer.error();
  if (!admission) {
    refuse(id, admission.error());
    return;
  }
  auto& port = static_cast<Port&>(*admission->port);
  auto pair = QueuePair::create(port.queues());
  if (!pair) {
    refuse(id, pair.error());
    return;
  }
  auto lane = make_lane(local, port, std::move(*pair), std::move(event.request));
  if (const Status sent = send_acceptance(local, lane->link(), offer->mtu, admission->ticket);
      !sent) {
    refuse(id, sent.error());
    return;
  }
  admission->on_lane(std::move(lane));
}

}  // namespace railyard::ib
