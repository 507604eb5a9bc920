#include "ib_pmd/connect.hpp"

#include "ib_pmd/request.hpp"

namespace railyard::ib {
namespace {

class DoomedAttempt final : public pmd::Attempt {
 public:
  explicit DoomedAttempt(Subscription timer) : timer_(std::move(timer)) {}

 private:
  Subscription timer_;
};

class Connector final : public pmd::Attempt {
 public:
  Connector(std::shared_ptr<LocalEnd> local, std::unique_ptr<RcDraft> draft,
            const SocketAddress& peer, Bytes ticket, OnConnection on_done)
      : local_(std::move(local)),
        draft_(std::move(draft)),
        on_done_(std::move(on_done)),
        request_(*local_, peer, &draft_->pair(),
                 {.mtu = local_->settings.mtu, .tag = draft_->token(), .ticket = ticket},
                 [this](Result<Request::Answer> answer) { finish(std::move(answer)); }) {}

 private:
  /// The callback may destroy this.
  void finish(Result<Request::Answer> answer) {
    auto result = answer ? connect(*answer) : answer.error();
    draft_.reset();
    const auto on_done = std::move(on_done_);
    on_done(std::move(result));
  }

  Result<pmd::Connection> connect(Request::Answer& answer) {
    auto lane = draft_->make_lane(*local_, std::move(answer.id), answer.offer.tag);
    lane->link().set_path(answer.path);
    if (const Status ready = establish(*local_, lane->link(), answer.offer.mtu); !ready) {
      return ready.error();
    }
    const Bytes ticket = answer.offer.ticket;
    return pmd::Connection{std::move(lane), {ticket.begin(), ticket.end()}};
  }

  std::shared_ptr<LocalEnd> local_;
  std::unique_ptr<RcDraft> draft_;
  OnConnection on_done_;
  Request request_;
};

}  // namespace

std::unique_ptr<pmd::Attempt> doomed_attempt(EventLoop& loop, Error error, OnConnection on_done) {
  return std::make_unique<DoomedAttempt>(
      loop.after({}, [error = std::move(error), on_done = std::move(on_done)] { on_done(error); }));
}

Result<std::unique_ptr<RcDraft>> RcDraft::create(std::shared_ptr<pmd::Port> port) {
  const auto bay = static_cast<Port&>(*port).bay(Transport::rc);
  auto pair = bay ? QueuePair::create((*bay)->queues()) : bay.error();
  if (!pair) {
    return pair.error();
  }
  return std::make_unique<RcDraft>(std::move(port), **bay, std::move(*pair));
}

std::unique_ptr<Lane> RcDraft::make_lane(LocalEnd& local, verbs::CmId id,
                                         std::uint32_t peer_token) {
  const auto link = local.add_link(std::move(pair_), std::move(id));
  bay_.enrol(link);
  const auto tie = bay_.enrol_lane(token_);
  tie->target.token = peer_token;
  tie->in = tie->out = share(link);
  return std::make_unique<Lane>(tie);
}

std::unique_ptr<pmd::Attempt> connect_rc(std::shared_ptr<LocalEnd> local,
                                         std::shared_ptr<pmd::Port> port, const SocketAddress& peer,
                                         Bytes ticket, OnConnection on_done) {
  auto draft = RcDraft::create(std::move(port));
  if (!draft) {
    return doomed_attempt(local->context.loop, draft.error(), std::move(on_done));
  }
  return std::make_unique<Connector>(std::move(local), std::move(*draft), peer, ticket,
                                     std::move(on_done));
}

void accept_rc(LocalEnd& local, pmd::Rail& rail, verbs::CmId id, const Offer& offer) {
  const auto admission = local.context.admit(rail, offer.ticket);
  const auto draft = admission ? RcDraft::create(admission->port) : admission.error();
  if (!draft) {
    refuse(id.get(), draft.error());
    return;
  }
  auto lane = (*draft)->make_lane(local, std::move(id), offer.tag);
  const Offer answer{
      .mtu = local.settings.mtu, .tag = (*draft)->token(), .ticket = admission->ticket};
  if (const Status sent = accept_connection(local, lane->link(), offer.mtu, answer); !sent) {
    refuse(lane->link().id(), sent.error());
    return;
  }
  admission->on_lane(std::move(lane));
}

}  // namespace railyard::ib
