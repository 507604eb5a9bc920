#include "ib_pmd/xrc/setup.hpp"

#include "base/errors.hpp"
#include "ib_pmd/xrc/domain.hpp"

namespace railyard::ib::xrc {
namespace {

// A target is stale if its last user left just as this lane asked for it.
constexpr unsigned max_stale_targets = 4;
constexpr Duration watch_interval = std::chrono::milliseconds(10);

}  // namespace

Setup::Setup(Domain& domain, Role role, std::shared_ptr<pmd::Port> port, SrqGroup& srq_group,
             const SocketAddress& peer, unsigned lane_index, std::uint32_t token)
    : domain_(domain),
      local_(*domain.local_),
      role_(role),
      port_(std::move(port)),
      srq_group_(srq_group),
      peer_(peer),
      lane_index_(lane_index),
      // The lane is added at once, since the peer may be connected first, and send.
      shared_(srq_group.add_lane(token)) {}

void Setup::connect(Bytes ticket, OnConnection on_done) {
  ticket_.assign(ticket.begin(), ticket.end());
  on_done_ = std::move(on_done);
  timer_ = local_.context.loop.after({}, [this] { raise(Event::go); });
}

void Setup::accept(IncomingRequest incoming, const Offer& offer, pmd::Admission admission) {
  peers_ticket_.assign(offer.ticket.begin(), offer.ticket.end());
  destination_ = {offer.tag, offer.srq};
  admission_ = std::move(admission);
  ticket_ = admission_.ticket;
  on_done_ = [this](Result<pmd::Connection> made) {
    if (made) {
      admission_.on_lane(std::move(made->lane));
    } else if (made.error().code() == Errc::unreachable) {
      local_.keep_admission(peers_ticket_, std::move(admission_));
    }
  };
  deadline_ = local_.context.loop.after(local_.context.connect_timeout, [this] { give_up(); });
  // Create the queue pair now, while a failure can still be told to the peer.
  const Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  const Status ready =
      initiator.qp.expired() && initiator.connecting == nullptr ? create_pair() : Status();
  incoming_ = std::move(incoming);
  ready ? raise(Event::requested) : fail(ready.error());
}

Status Setup::create_pair() {
  auto pair = new_pair_ ? std::move(new_pair_) : QueuePair::create(srq_group_.queues());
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

bool Setup::awaits_reciprocal_from(const SocketAddress& address) const {
  return role_ == Role::connector && !incoming_ && address.to_string() == peer_.to_string();
}

void Setup::on_incoming(IncomingRequest incoming) {
  incoming_ = std::move(incoming);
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
      accept_incoming();
      break;
    case Action::refuse:
      refuse(std::exchange(incoming_, {})->id.get(),
             {Errc::protocol, "the XRC connection has been requested already"});
      break;
    case Action::resume:
      if (incoming_ || role_ == Role::acceptor) {
        raise(incoming_ ? Event::requested : Event::go);
      } else {
        watch_connection();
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
          .mtu = local_.mtu(),
          .port = local_.metadata.port,
          .tag = reciprocal && role_ == Role::acceptor ? destination_->token : shared_->token,
          .srq = srq_group_.queues()->receives_number,
          .ticket = reciprocal ? Bytes() : ticket_,
          .lane_index = lane_index_};
}

// This side's request.

void Setup::request() {
  Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  Offer offer = own_offer(role_ == Role::acceptor);
  out_ = initiator.qp.lock();
  if (out_ && !out_->stopped()) {
    offer.target = initiator.target;
    new_pair_.reset();
  } else if (out_ = {}; initiator.connecting != nullptr) {
    initiator.waiters.push_back(*this);
    return;
  } else if (const Status made = create_pair()) {
    initiator.connecting = this;
  } else {
    fail(made.error());
    return;
  }
  request_.emplace(local_, peer_, new_pair_.get(), offer,
                   [this](Result<CmRequest::Answer> answer) { on_answer(std::move(answer)); });
}

void Setup::on_answer(Result<CmRequest::Answer> answer) {
  const bool is_stale = !answer && out_ && answer.error().code() == unknown_target;
  if (is_stale) {
    out_->on_peer_closed();
    if (++stale_targets_ < max_stale_targets) {
      request();
    } else {
      fail({Errc::unreachable, std::string(answer.error().detail())});
    }
    return;
  }
  if (answer && role_ == Role::connector) {
    destination_ = {answer->offer.tag, answer->offer.srq};
    ticket_.assign(answer->offer.ticket.begin(), answer->offer.ticket.end());
  }
  if (const Status taken = answer ? take_connection(*answer) : answer.error(); !taken) {
    fail(taken.error());
  } else {
    raise(Event::answered);
  }
}

Status Setup::take_connection(CmRequest::Answer& answer) {
  if (!new_pair_) {
    return {};
  }
  const auto qp = local_.add_qp(std::move(new_pair_), std::move(answer.id));
  qp->set_path(answer.path);
  srq_group_.add_qp(qp);
  QpRef made = make_qp_ref(qp);
  if (Status ready = establish(local_, *qp, answer.offer); !ready) {
    return ready;
  }
  out_ = std::move(made);
  Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  initiator.qp = out_;
  initiator.target = answer.offer.target;
  release_waiters();
  return {};
}

/// An acceptor that cannot connect back can say so only by disconnecting.
void Setup::watch_connection() {
  timer_ = local_.context.loop.after(watch_interval, [this] {
    if (out_->stopped()) {
      fail({Errc::unreachable, "the peer could not connect back for XRC; set qp=rc"});
    } else {
      watch_connection();
    }
  });
}

void Setup::release_waiters() {
  unlink();
  Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  if (initiator.connecting != this) {
    return;
  }
  initiator.connecting = nullptr;
  // If there is still no connection, the first waiter makes one and the rest wait again.
  while (Setup* const next = initiator.waiters.pop_front()) {
    next->out_ = out_;
    next->timer_ = local_.context.loop.after({}, [next] { next->request(); });
  }
}

// The peer's request.

void Setup::accept_incoming() {
  IncomingRequest incoming = *std::exchange(incoming_, {});
  Offer answer = own_offer(incoming.reciprocal);
  if (incoming.is_sidr()) {
    in_ = std::move(incoming.target);
    answer.target = incoming.target_number;
    domain_.answer_sidr(incoming, answer);
    raise(Event::confirmed);  // A SIDR acceptor hears no more.
  } else if (const Status sent = accept_new_connection(incoming, answer); !sent) {
    refuse(in_ ? in_->id() : incoming.id.get(), sent.error());
    fail(sent.error());
  }
}

Status Setup::accept_new_connection(IncomingRequest& incoming, Offer answer) {
  auto pair = QueuePair::create_target(local_.device, domain_.handle());
  if (!pair) {
    return pair.error();
  }
  answer.target = (*pair)->get()->qp_num;
  in_ = domain_.hold_target(local_.add_qp(std::move(*pair), std::move(incoming.id)));
  domain_.targets_[answer.target] = {in_, incoming.from};
  in_->on_established = [weak = weak_from_this()](bool established) {
    if (const auto self = weak.lock(); self && established) {
      self->raise(Event::confirmed);
    } else if (self) {
      self->fail({Errc::unreachable, "the peer did not complete the XRC connection"});
    }
  };
  return accept_connection(local_, *in_, incoming.mtu, answer);
}

// Finishing.

void Setup::deliver() {
  in_->add_waker(shared_->waker);
  shared_->destination = *destination_;
  shared_->out = out_;
  shared_->in = in_;
  pmd::Connection connection{std::make_unique<Lane>(shared_), std::move(ticket_)};
  const auto on_done = std::move(on_done_);
  leave_domain();
  on_done(std::move(connection));
}

void Setup::roll_back() {
  if (incoming_) {
    domain_.reject(*incoming_, failure_);
  }
  // The peer may think that it is connected. If there is a queue pair to it, the worker sends a
  // FIN.
  if (out_ && destination_) {
    shared_->destination = *destination_;
    shared_->out = out_;
    shared_->in = in_ ? in_ : out_;
  }
  shared_->abandon();
  const auto on_done = std::move(on_done_);
  leave_domain();
  if (on_done) {
    on_done(failure_);
  }
}

void Setup::leave_domain() {
  release_waiters();
  request_.reset();
  timer_.reset();
  deadline_.reset();
  domain_.setups_.erase(shared_->token);
}

}  // namespace railyard::ib::xrc
