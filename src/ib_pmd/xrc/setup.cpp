#include "ib_pmd/xrc/setup.hpp"

#include "ib_pmd/xrc/domain.hpp"

namespace railyard::ib::xrc {
namespace {

// A target is stale if its last user left just as this lane asked for it.
constexpr unsigned max_stale_targets = 4;
constexpr Duration watch_interval = std::chrono::milliseconds(10);

Status take_pair(Result<std::unique_ptr<QueuePair>> made, std::unique_ptr<QueuePair>& place) {
  return made.transform([&place](std::unique_ptr<QueuePair>& pair) { place = std::move(pair); });
}

}  // namespace

Result<std::unique_ptr<Setup>> Setup::create(Domain& domain, std::shared_ptr<pmd::Port> port,
                                             const SocketAddress& peer, unsigned lane_index) {
  const auto srq_group = static_cast<Port&>(*port).srq_group(Transport::xrc);
  if (!srq_group) {
    return srq_group.error();
  }
  domain.sweep();
  return std::make_unique<Setup>(domain, std::move(port), **srq_group, peer, lane_index);
}

Setup::Setup(Domain& domain, std::shared_ptr<pmd::Port> port, SrqGroup& srq_group,
             const SocketAddress& peer, unsigned lane_index)
    : domain_(domain),
      local_(domain.local_),
      port_(std::move(port)),
      srq_group_(srq_group),
      peer_(peer),
      lane_index_(lane_index),
      // The lane is added at once, since the peer may be connected first, and send.
      shared_(srq_group.add_lane(next_token())) {}

Setup::~Setup() {  // NOLINT(bugprone-exception-escape): only memory can run out
  if (hears_target_) {
    in_->on_established = {};
  }
  if (incoming_) {
    domain_.reject(*incoming_, {Errc::unreachable, "the peer has given up the XRC connection"});
  }
  if (shared_) {
    // The peer may think that it is connected. If there is a queue pair to it, the worker sends a
    // FIN.
    if (out_ && destination_) {
      shared_->destination = *destination_;
      shared_->out = out_;
      shared_->in = in_ ? in_ : out_;
    }
    shared_->abandon();
  }
  release_waiters();
}

Status Setup::connect(Bytes ticket, OnDone on_done) {
  ticket_.assign(ticket.begin(), ticket.end());
  on_done_ = std::move(on_done);
  return request();
}

bool Setup::awaits_reciprocal_from(const SocketAddress& address) const {
  return !incoming_ && !in_ && address.to_string() == peer_.to_string();
}

void Setup::on_reciprocal(IncomingRequest incoming) {
  incoming_ = std::move(incoming);
  // Otherwise the request has overtaken the answer, or that was lost and will be repeated.
  if (destination_) {
    accept_incoming();
  }
}

Status Setup::reserve(const IncomingRequest& incoming) {
  const Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  const Status made =
      initiator.usable() || initiator.connecting != nullptr ? Status() : create_initiator();
  return made && !incoming.is_sidr() ? create_target() : made;
}

void Setup::accept(IncomingRequest incoming, Bytes ticket, OnDone on_done) {
  is_acceptor_ = true;
  ticket_.assign(ticket.begin(), ticket.end());
  on_done_ = std::move(on_done);
  destination_ = {incoming.terms.tag, incoming.terms.srq};
  incoming_ = std::move(incoming);
  accept_incoming();
}

CmTerms Setup::own_terms(bool reciprocal) const {
  CmTerms terms =
      local_.terms(reciprocal && is_acceptor_ ? destination_->token : token(), lane_index_);
  terms.reciprocal = reciprocal ? 1 : 0;
  terms.srq = srq_group_.queues()->receives_number & number_mask;
  terms.port = local_.metadata.port;
  return terms;
}

Status Setup::create_initiator() {
  return new_initiator_ ? Status()
                        : take_pair(QueuePair::create(srq_group_.queues()), new_initiator_);
}

Status Setup::create_target() {
  return new_target_
             ? Status()
             : take_pair(QueuePair::create_target(local_.device, domain_.handle()), new_target_);
}

// This side's request.

Status Setup::request() {
  Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  CmTerms terms = own_terms(is_acceptor_);
  if (!terms.is_xrc()) {
    return railyard::fail(Errc::unreachable, "{} has stopped listening", local_.name());
  }
  out_ = initiator.usable();
  if (out_) {
    terms.target = initiator.target & number_mask;
    new_initiator_.reset();
  } else if (initiator.connecting != nullptr) {
    initiator.waiters.push_back(*this);
    return {};
  } else if (Status made = create_initiator(); !made) {
    return made;
  } else {
    initiator.connecting = this;
  }
  request_.emplace(local_, peer_, new_initiator_.get(),
                   pmd::encode_offer(terms, is_acceptor_ ? Bytes() : ticket_),
                   [this](Result<CmRequest::Answer> answer) { on_answer(std::move(answer)); });
  return request_->start();
}

void Setup::request_or_fail() {
  if (const Status sent = request(); !sent) {
    fail(sent.error());
  }
}

void Setup::on_answer(Result<CmRequest::Answer> answer) {
  if (!answer && out_ && answer.error().code() == unknown_target) {
    out_->on_peer_closed();
    ++stale_targets_ < max_stale_targets
        ? request_or_fail()
        : fail({Errc::unreachable, std::string(answer.error().detail())});
    return;
  }
  if (answer && !is_acceptor_) {
    destination_ = {answer->offer.terms.tag, answer->offer.terms.srq};
    ticket_.assign(answer->offer.ticket.begin(), answer->offer.ticket.end());
  }
  if (const Status taken = answer ? take_connection(*answer) : answer.error(); !taken) {
    fail(taken.error());
  } else if (is_acceptor_) {
    deliver();
  } else if (incoming_) {
    accept_incoming();
  } else {
    watch_connection();
  }
}

Status Setup::take_connection(CmRequest::Answer& answer) {
  if (!new_initiator_) {
    return {};
  }
  const auto qp = local_.add_qp(std::move(new_initiator_), std::move(answer.id));
  qp->set_path(answer.path);
  srq_group_.add_qp(qp);
  QpRef made = make_qp_ref(qp);
  if (Status ready = establish(local_, *qp, answer.offer.terms); !ready) {
    return ready;
  }
  out_ = std::move(made);
  Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  initiator.qp = out_;
  initiator.target = answer.offer.terms.target;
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
  Domain::Initiator& initiator = domain_.initiator(srq_group_, peer_, lane_index_);
  if (initiator.connecting != this) {
    return;
  }
  initiator.connecting = nullptr;
  // If there is still no connection, the first waiter makes one and the rest wait again.
  while (Setup* const next = initiator.waiters.pop_front()) {
    next->out_ = out_;
    next->timer_ = local_.context.loop.after({}, [next] { next->request_or_fail(); });
  }
}

// The peer's request.

void Setup::accept_incoming() {
  IncomingRequest incoming = *std::exchange(incoming_, {});
  if (incoming.is_sidr()) {
    in_ = std::move(incoming.target);
    domain_.answer_sidr(incoming, own_answer());
    on_accepted();  // A SIDR acceptor hears no more.
  } else if (const Status sent = accept_new_connection(incoming); !sent) {
    refuse(in_ ? in_->id() : incoming.id.get(), sent.error());
    fail(sent.error());
  }
}

Status Setup::accept_new_connection(IncomingRequest& incoming) {
  if (Status made = create_target(); !made) {
    return made;
  }
  in_ = domain_.hold_target(local_.add_qp(std::move(new_target_), std::move(incoming.id)),
                            incoming.from);
  hears_target_ = true;
  in_->on_established = [this](bool established) {
    established ? on_accepted()
                : fail({Errc::unreachable, "the peer did not complete the XRC connection"});
  };
  return accept_connection(local_, *in_, incoming.terms, own_answer());
}

Buffer Setup::own_answer() const {
  CmTerms terms = own_terms(!is_acceptor_);
  terms.target = in_->pair().get()->qp_num & number_mask;
  return pmd::encode_offer(terms, is_acceptor_ ? ticket_ : Bytes());
}

void Setup::on_accepted() { is_acceptor_ ? request_or_fail() : deliver(); }

// Finishing.

void Setup::deliver() {
  in_->add_waker(shared_->waker);
  shared_->destination = *destination_;
  shared_->out = out_;
  shared_->in = in_;
  std::exchange(on_done_, {})(std::make_unique<Lane>(std::exchange(shared_, {})), ticket_);
}

void Setup::fail(const Error& reason) { std::exchange(on_done_, {})(reason, {}); }

}  // namespace railyard::ib::xrc
