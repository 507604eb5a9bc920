#include "ib_pmd/cm_request.hpp"

#include "base/errors.hpp"
#include "ib_pmd/bring_up.hpp"

namespace railyard::ib {
namespace {

constexpr int resolve_timeout_ms = 5000;
// These reasons mean that the peer's program rejected a request, and not its kernel.
constexpr int rejected_by_consumer = 28;
constexpr int sidr_rejected = 2;

/// `private_data` must outlive the result.
rdma_conn_param parameters_of(const Buffer& private_data, std::uint32_t qp_num,
                              ReadDepths depths = {}, std::uint8_t retry_count = 0) {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<std::uint8_t>(private_data.size()),
          .responder_resources = depths.responder,
          .initiator_depth = depths.initiator,
          .flow_control = 0,
          .retry_count = retry_count,
          .rnr_retry_count = retry_for_ever,
          .srq = 1,
          .qp_num = qp_num};
}

Result<ReadDepths> bring_up_by_id(const LocalEnd& local, const ConnectedQp& qp,
                                  const CmTerms& peers) {
  const Terms terms{static_cast<ibv_mtu>(peers.mtu), peers.lane_index};
  return bring_up(local, qp.pair(), terms, [&qp](ibv_qp_attr& attributes) -> Result<int> {
    int mask = 0;
    if (rdma_init_qp_attr(qp.id(), &attributes, &mask) != 0) {
      return system_error("get a connection's attributes from rdma_cm");
    }
    return mask;
  });
}

}  // namespace

CmRequest::CmRequest(LocalEnd& local, const SocketAddress& peer, const QueuePair* pair,
                     Buffer offer, Function<void(Result<Answer>)> on_done)
    : local_(local),
      peer_(peer),
      pair_(pair),
      offer_(std::move(offer)),
      on_done_(std::move(on_done)),
      path_(local.new_path()),
      cache_deadline_(local.context.loop.now() + local.context.connect_timeout / 4) {}

void CmRequest::on_cm_event(verbs::CmEvent& event) {
  const auto accepted =
      pair_ != nullptr ? RDMA_CM_EVENT_CONNECT_RESPONSE : RDMA_CM_EVENT_ESTABLISHED;
  if (event.type != accepted) {
    if (const Status going = advance(event); !going) {
      finish(going.error());
    }
    return;
  }
  awaits_peer_ = false;
  if (const auto offer = pmd::decode_offer<CmTerms>(event.private_data)) {
    finish(Answer{std::move(id_), *offer, path_});
  } else {
    finish(offer.error());
  }
}

Status CmRequest::start() {
  if (!local_.address.ip) {
    return unreachable("it has lost its IP address");
  }
  auto id = local_.channel->create_id(*this, pair_ != nullptr ? RDMA_PS_TCP : RDMA_PS_UDP);
  if (!id) {
    return id.error();
  }
  // Bind to the rail's address, or the kernel would pick a device by its routes.
  if (rdma_resolve_addr(id->get(), const_cast<sockaddr*>(local_.address.ip->data()),
                        const_cast<sockaddr*>(peer_.data()), resolve_timeout_ms) != 0) {
    return unreachable(errno_text(errno));
  }
  id_ = std::move(*id);
  return {};
}

Status CmRequest::advance(const verbs::CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
    return resolve_route();
  }
  if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    return ask();
  }
  // A SIDR refusal comes as `UNREACHABLE`, with a status that is not an errno.
  const bool refused = pair_ != nullptr
                           ? event.type == RDMA_CM_EVENT_REJECTED
                           : event.type == RDMA_CM_EVENT_UNREACHABLE && event.status > 0;
  if (!refused) {
    return unreachable(event.status < 0 ? errno_text(-event.status) : rdma_event_str(event.type));
  }
  awaits_peer_ = false;
  const bool by_program = event.status == (pair_ != nullptr ? rejected_by_consumer : sidr_rejected);
  const Error nothing_accepts =
      unreachable(fmt::format("nothing accepts there (reject reason {})", event.status));
  // A program that has gone rejects with only padding.
  const bool has_reason = by_program && Decoder(event.private_data).get<std::uint8_t>() != 0;
  return has_reason ? pmd::decode_ticket(event.private_data).error_or(nothing_accepts)
                    : nothing_accepts;
}

Status CmRequest::resolve_route() {
  if (!id_.is_bound_to(*local_.device, local_.port_number)) {
    return unreachable("the route leads through another port");
  }
  if (auto tclass = local_.settings.tclass) {
    if (rdma_set_option(id_.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &*tclass, 1) != 0) {
      return system_error("set a connection's traffic class");
    }
  }
  return find_route();
}

Status CmRequest::find_route() {
  EventLoop& loop = local_.context.loop;
  const Status cached = path_.hand_over(*id_.get());
  // Wait for the cache, or the connections that start a job would all miss it and flood the SA.
  if (cached.try_again() && loop.now() < cache_deadline_) {
    timer_ = loop.after(CachedPath::poll_interval, [this] {
      if (const Status going = find_route(); !going) {
        finish(going.error());
      }
    });
  } else if (!cached && rdma_resolve_route(id_.get(), resolve_timeout_ms) != 0) {
    return unreachable(errno_text(errno));
  }
  return {};
}

Status CmRequest::ask() {
  awaits_peer_ = true;
  rdma_conn_param parameters =
      pair_ != nullptr ? parameters_of(offer_, pair_->get()->qp_num, ReadDepths::of(*local_.device),
                                       local_.settings.retry_count)
                       : parameters_of(offer_, 0);
  return rdma_connect(id_.get(), &parameters) == 0 ? Status() : unreachable(errno_text(errno));
}

void CmRequest::report_path_if_unanswered() {
  if (std::exchange(awaits_peer_, false)) {
    path_.report_failure();
  }
}

Error CmRequest::unreachable(std::string_view cause) const {
  return fail(Errc::unreachable,
              "cannot reach {} from {}: {}; check that the peer runs and that both ports are on "
              "one fabric",
              peer_.to_string(), local_.name(), cause);
}

/// The callback may destroy this.
void CmRequest::finish(Result<Answer> result) {
  report_path_if_unanswered();
  timer_.reset();
  id_ = {};
  std::exchange(on_done_, {})(std::move(result));
}

Status establish(const LocalEnd& local, const ConnectedQp& qp, const CmTerms& answer) {
  if (const auto ready = bring_up_by_id(local, qp, answer); !ready) {
    return ready.error();
  }
  if (rdma_establish(qp.id()) != 0) {
    return fail(Errc::unreachable, "cannot complete an RDMA connection on {}: {}", local.name(),
                errno_text(errno));
  }
  return {};
}

Status accept_connection(const LocalEnd& local, const ConnectedQp& qp, const CmTerms& request,
                         const Buffer& offer) {
  const auto depths = bring_up_by_id(local, qp, request);
  if (!depths) {
    return depths.error();
  }
  rdma_conn_param parameters =
      parameters_of(offer, qp.pair().get()->qp_num, *depths, local.settings.retry_count);
  return rdma_accept(qp.id(), &parameters) == 0 ? Status()
                                                : system_error("accept an RDMA connection");
}

Status accept_sidr(rdma_cm_id* id, const CmTerms& request, const Buffer& offer) {
  rdma_conn_param parameters = parameters_of(offer, request.target);
  return rdma_accept(id, &parameters) == 0 ? Status() : system_error("answer a SIDR request");
}

void refuse(rdma_cm_id* id, const Error& error) {
  const Buffer refusal = pmd::encode_refusal(error, rejection_room);
  rdma_reject(id, refusal.data(), static_cast<std::uint8_t>(refusal.size()));
}

}  // namespace railyard::ib
