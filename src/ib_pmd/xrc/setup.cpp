#include "ib_pmd/xrc/setup.hpp"

#include "base/errors.hpp"
#include "ib_pmd/xrc/domain.hpp"

namespace railyard::ib::xrc {
namespace {

// Each is a connection whose last user left just as this one came.
constexpr unsigned most_stale_targets = 4;

}  // namespace

Setup::Setup(Domain& domain, Role role, std::shared_ptr<pmd::Port> port, Bay& bay,
             const SocketAddress& peer, std::uint32_t token)
    : domain_(domain),
      local_(*domain.local_),
      role_(role),
      port_(std::move(port)),
      bay_(bay),
      peer_(peer),
      // Already now, since the peer may be connected first, and send.
      tie_(bay.enrol_lane(token)) {}

void Setup::connect(Bytes ticket, OnConnection on_done) {
  ticket_.assign(ticket.begin(), ticket.end());
  on_done_ = std::move(on_done);
  turn_ = local_.context.loop.after({}, [this] { raise(Event::go); });
}

void Setup::accept(Visit visit, Target target, pmd::Admission admission) {
  ticket_ = std::move(admission.ticket);
  target_ = target;
  on_done_ = [on_lane = std::move(admission.on_lane)](Result<pmd::Connection> made) {
    if (made) {
      on_lane(std::move(made->lane));
    }
  };
  deadline_ = local_.context.loop.after(local_.context.connect_timeout, [this] { give_up(); });
  // Now, while a failure can still be told to the peer.
  const Domain::Initiator& initiator = domain_.initiator(bay_, peer_);
  const Status ready =
      initiator.share.expired() && initiator.maker == nullptr ? create_pair() : Status();
  visit_ = std::move(visit);
  ready ? raise(Event::requested) : fail(ready.error());
}

Status Setup::create_pair() {
  auto pair = new_pair_ ? std::move(new_pair_) : QueuePair::create(bay_.queues());
  if (!pair) {
    return pair.error();
  }
  new_pair_ = std::move(*pair);
  return {};
}

void Setup::give_up() {
  on_done_ = {};
  raise(Event::failed);
}

void Setup::fail(const Error& reason) {
  failure_ = reason;
  raise(Event::failed);
}

bool Setup::awaits_call_back_from(const SocketAddress& address) const {
  return role_ == Role::connector && !visit_ && address.to_string() == peer_.to_string();
}

void Setup::on_visit(Visit visit) {
  visit_ = std::move(visit);
  raise(Event::requested);
}

void Setup::raise(Event event) {
  const auto self = shared_from_this();
  const auto [next, action] = step(role_, state_, event);
  state_ = next;
  switch (action) {
    case Action::none:
    case Action::hold:
      break;
    case Action::request:
      request();
      break;
    case Action::accept:
      accept_visit();
      break;
    case Action::refuse:
      refuse(std::exchange(visit_, {})->id.get(),
             {Errc::protocol, "the XRC connection has been requested already"});
      break;
    case Action::resume:
      if (visit_ || role_ == Role::acceptor) {
        raise(visit_ ? Event::requested : Event::go);
      }
      break;
    case Action::deliver:
      deliver();
      break;
    case Action::roll_back:
      roll_back();
      break;
  }
}

Offer Setup::own_offer(bool reciprocal) const {
  return {.xrc = true,
          .reciprocal = reciprocal,
          .mtu = local_.settings.mtu,
          .port = local_.metadata.port,
          .tag = reciprocal && role_ == Role::acceptor ? target_->token : tie_->token,
          .srq = bay_.queues()->receives_number,
          .ticket = reciprocal ? Bytes() : ticket_};
}

// This side's request.

void Setup::request() {
  Domain::Initiator& initiator = domain_.initiator(bay_, peer_);
  Offer offer = own_offer(role_ == Role::acceptor);
  out_ = initiator.share.lock();
  if (out_ && !out_->stopped()) {
    offer.target = initiator.target;
    new_pair_.reset();
  } else if (out_ = {}; initiator.maker != nullptr) {
    initiator.line.push_back(*this);
    return;
  } else if (const Status made = create_pair()) {
    initiator.maker = this;
  } else {
    fail(made.error());
    return;
  }
  request_.emplace(local_, peer_, new_pair_.get(), offer,
                   [this](Result<Request::Answer> answer) { on_answer(std::move(answer)); });
}

void Setup::on_answer(Result<Request::Answer> answer) {
  const bool is_stale = !answer && out_ && answer.error().code() == unknown_target;
  if (is_stale) {
    out_->on_peer_closed();
    if (++stale_targets_ < most_stale_targets) {
      request();
    } else {
      fail({Errc::unreachable, std::string(answer.error().detail())});
    }
    return;
  }
  if (answer && role_ == Role::connector) {
    target_ = {answer->offer.tag, answer->offer.srq};
    ticket_.assign(answer->offer.ticket.begin(), answer->offer.ticket.end());
  }
  if (const Status taken = answer ? take_connection(*answer) : answer.error(); !taken) {
    fail(taken.error());
  } else {
    raise(Event::answered);
  }
}

Status Setup::take_connection(Request::Answer& answer) {
  if (!new_pair_) {
    return {};
  }
  const auto link = local_.add_link(std::move(new_pair_), std::move(answer.id));
  link->set_path(answer.path);
  bay_.enrol(link);
  Share made = share(link);
  if (Status ready = establish(local_, *link, answer.offer.mtu); !ready) {
    return ready;
  }
  out_ = std::move(made);
  Domain::Initiator& initiator = domain_.initiator(bay_, peer_);
  initiator.share = out_;
  initiator.target = answer.offer.target;
  leave_line();
  return {};
}

void Setup::leave_line() {
  unlink();
  Domain::Initiator& initiator = domain_.initiator(bay_, peer_);
  if (initiator.maker != this) {
    return;
  }
  initiator.maker = nullptr;
  // In order: if there is no connection the first makes one, and the rest line up behind it.
  while (Setup* const next = initiator.line.pop_front()) {
    next->out_ = out_;
    next->turn_ = local_.context.loop.after({}, [next] { next->request(); });
  }
}

// The peer's request.

void Setup::accept_visit() {
  Visit visit = *std::exchange(visit_, {});
  Offer answer = own_offer(visit.reciprocal);
  if (visit.is_sidr()) {
    in_ = std::move(visit.target);
    answer.target = visit.target_number;
    domain_.answer_sidr(visit, answer);
    raise(Event::confirmed);  // A SIDR acceptor hears no more.
  } else if (const Status sent = accept_new_connection(visit, answer); !sent) {
    refuse(in_ ? in_->id() : visit.id.get(), sent.error());
    fail(sent.error());
  }
}

Status Setup::accept_new_connection(Visit& visit, Offer answer) {
  auto pair = QueuePair::create_target(local_.device, domain_.handle());
  if (!pair) {
    return pair.error();
  }
  answer.target = (*pair)->get()->qp_num;
  in_ = domain_.share_target(local_.add_link(std::move(*pair), std::move(visit.id)));
  domain_.targets_[answer.target] = {in_, visit.from};
  in_->on_established = [weak = weak_from_this()](bool established) {
    if (const auto self = weak.lock(); self && established) {
      self->raise(Event::confirmed);
    } else if (self) {
      self->fail({Errc::unreachable, "the peer did not complete the XRC connection"});
    }
  };
  return accept_connection(local_, *in_, visit.mtu, answer);
}

// The end.

void Setup::deliver() {
  in_->add_bell(tie_->bell);
  tie_->target = *target_;
  tie_->out = out_;
  tie_->in = in_;
  pmd::Connection connection{std::make_unique<Lane>(tie_), std::move(ticket_)};
  const auto on_done = std::move(on_done_);
  leave_domain();
  on_done(std::move(connection));
}

void Setup::roll_back() {
  if (visit_) {
    domain_.turn_away(*visit_, failure_);
  }
  // The peer may think that it is connected. If there is a way to it, the worker says otherwise.
  if (out_ && target_) {
    tie_->target = *target_;
    tie_->out = out_;
    tie_->in = in_ ? in_ : out_;
  }
  tie_->abandon();
  const auto on_done = std::move(on_done_);
  leave_domain();
  if (on_done) {
    on_done(failure_);
  }
}

void Setup::leave_domain() {
  leave_line();
  request_.reset();
  turn_.reset();
  deadline_.reset();
  domain_.setups_.erase(tie_->token);
}

}  // namespace railyard::ib::xrc
