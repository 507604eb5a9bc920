#include "ib_pmd/connect.hpp"

#include "ib_pmd/cm_request.hpp"

namespace railyard::ib {
namespace {

class FailedAttempt final : public pmd::Attempt {
 public:
  explicit FailedAttempt(Subscription timer) : timer_(std::move(timer)) {}

 private:
  Subscription timer_;
};

class Connector final : public pmd::Attempt {
 public:
  Connector(std::shared_ptr<LocalEnd> local, std::unique_ptr<PendingRcLane> pending,
            const SocketAddress& peer, unsigned lane_index, Bytes ticket, OnConnection on_done)
      : local_(std::move(local)),
        pending_(std::move(pending)),
        on_done_(std::move(on_done)),
        request_(*local_, peer, &pending_->pair(),
                 {.mtu = local_->mtu(),
                  .tag = pending_->token(),
                  .ticket = ticket,
                  .lane_index = lane_index},
                 [this](Result<CmRequest::Answer> answer) { finish(std::move(answer)); }) {}

 private:
  /// The callback may destroy this.
  void finish(Result<CmRequest::Answer> answer) {
    auto result = answer ? connect(*answer) : answer.error();
    pending_.reset();
    const auto on_done = std::move(on_done_);
    on_done(std::move(result));
  }

  Result<pmd::Connection> connect(CmRequest::Answer& answer) {
    auto lane = pending_->make_lane(*local_, std::move(answer.id), answer.offer.tag);
    lane->qp().set_path(answer.path);
    if (const Status ready = establish(*local_, lane->qp(), answer.offer); !ready) {
      return ready.error();
    }
    const Bytes ticket = answer.offer.ticket;
    return pmd::Connection{std::move(lane), {ticket.begin(), ticket.end()}};
  }

  std::shared_ptr<LocalEnd> local_;
  std::unique_ptr<PendingRcLane> pending_;
  OnConnection on_done_;
  CmRequest request_;
};

}  // namespace

std::unique_ptr<pmd::Attempt> failed_attempt(EventLoop& loop, Error error, OnConnection on_done) {
  return std::make_unique<FailedAttempt>(
      loop.after({}, [error = std::move(error), on_done = std::move(on_done)] { on_done(error); }));
}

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

std::unique_ptr<pmd::Attempt> connect_rc(std::shared_ptr<LocalEnd> local,
                                         std::shared_ptr<pmd::Port> port, const SocketAddress& peer,
                                         unsigned lane_index, Bytes ticket, OnConnection on_done) {
  auto pending = PendingRcLane::create(std::move(port));
  if (!pending) {
    return failed_attempt(local->context.loop, pending.error(), std::move(on_done));
  }
  return std::make_unique<Connector>(std::move(local), std::move(*pending), peer, lane_index,
                                     ticket, std::move(on_done));
}

void accept_rc(LocalEnd& local, pmd::Rail& rail, verbs::CmId id, const Offer& offer) {
  const auto admission = local.context.admit(rail, offer.ticket);
  const auto pending = admission ? PendingRcLane::create(admission->port) : admission.error();
  if (!pending) {
    refuse(id.get(), pending.error());
    return;
  }
  auto lane = (*pending)->make_lane(local, std::move(id), offer.tag);
  const Offer answer{.mtu = local.mtu(),
                     .tag = (*pending)->token(),
                     .ticket = admission->ticket,
                     .lane_index = offer.lane_index};
  if (const Status sent = accept_connection(local, lane->qp(), offer.mtu, answer); !sent) {
    refuse(lane->qp().id(), sent.error());
    return;
  }
  admission->on_lane(std::move(lane));
}

}  // namespace railyard::ib
