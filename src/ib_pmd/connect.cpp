#include "ib_pmd/connect.hpp"

#include "ib_pmd/cm_request.hpp"

namespace railyard::ib {
namespace {

class RcCarrier final : public pmd::Carrier {
 public:
  RcCarrier(pmd::Request& request, LocalEnd& local, const SocketAddress& peer)
      : pmd::Carrier(request), local_(local), peer_(peer) {}

  Status start() override {
    auto pending = PendingRcLane::create(request_.port());
    if (!pending) {
      return pending.error();
    }
    pending_ = std::move(*pending);
    const CmTerms terms = local_.terms(pending_->token(), request_.route().lane_index);
    exchange_.emplace(local_, peer_, &pending_->pair(), pmd::encode_offer(terms, request_.ticket()),
                      [this](Result<CmRequest::Answer> answer) {
                        answer ? request_.finish(make_lane(*answer), answer->offer.ticket)
                               : request_.finish(answer.error());
                      });
    return exchange_->start();
  }

 private:
  pmd::MadeLane make_lane(CmRequest::Answer& answer) {
    auto lane = pending_->make_lane(local_, std::move(answer.id), answer.offer.terms.tag);
    lane->qp().set_path(answer.path);
    const Status ready = establish(local_, lane->qp(), answer.offer.terms);
    return ready ? pmd::MadeLane(std::move(lane)) : ready.error();
  }

  LocalEnd& local_;
  SocketAddress peer_;
  std::unique_ptr<PendingRcLane> pending_;
  std::optional<CmRequest> exchange_;
};

}  // namespace

Result<std::unique_ptr<PendingRcLane>> PendingRcLane::create(std::shared_ptr<pmd::Port> port) {
  const auto srq_group = static_cast<Port&>(*port).srq_group(Transport::rc);
  auto pair = srq_group ? QueuePair::create((*srq_group)->queues()) : srq_group.error();
  if (!pair) {
    return pair.error();
  }
  return std::make_unique<PendingRcLane>(std::move(port), **srq_group, std::move(*pair));
}

std::unique_ptr<Lane> PendingRcLane::make_lane(LocalEnd& local, verbs::CmId id,
                                               std::uint32_t peer_token) {
  const auto qp = local.add_qp(std::move(pair_), std::move(id));
  srq_group_.add_qp(qp);
  const auto shared = srq_group_.add_lane(token_);
  shared->destination.token = peer_token;
  shared->in = shared->out = make_qp_ref(qp);
  return std::make_unique<Lane>(shared);
}

Status add_rc_carrier(pmd::Request& request, LocalEnd& local, const SocketAddress& peer) {
  return request.add_carrier<RcCarrier>(local, peer);
}

void accept_rc(pmd::Handshakes& handshakes, LocalEnd& local, verbs::CmId id,
               const pmd::Offer<CmTerms>& offer) {
  std::unique_ptr<Lane> lane;  // It takes the id, which a refusal still needs.
  const Status accepted =
      handshakes.accept(offer.ticket, [&](const pmd::Admission& admission) -> pmd::MadeLane {
        const auto pending = PendingRcLane::create(admission.port);
        if (!pending) {
          return pending.error();
        }
        lane = (*pending)->make_lane(local, std::move(id), offer.terms.tag);
        const CmTerms terms = local.terms((*pending)->token(), offer.terms.lane_index);
        const Status sent = accept_connection(local, lane->qp(), offer.terms,
                                              pmd::encode_offer(terms, admission.ticket));
        return sent ? pmd::MadeLane(std::move(lane)) : sent.error();
      });
  if (!accepted) {
    refuse(lane ? lane->qp().id() : id.get(), accepted.error());
  }
}

}  // namespace railyard::ib
