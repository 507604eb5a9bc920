#include "efa_pmd/lane_control.hpp"

#include "base/errors.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

// A peer that takes longer to answer a recall finds that its copies are refused, which costs a
// write its lane. So this outlasts a pause of the network.
constexpr auto peer_releases_within = std::chrono::seconds(1);
// A lane that has made no copy for this long forgets the peer's RDMA queue pair, so that the peer
// need not keep the number reserved once it has replaced that.
constexpr auto forget_rdma_qp_after = std::chrono::seconds(10);
constexpr std::size_t max_backlog = 16;

}  // namespace

LaneControl::LaneControl(const Parts& parts, std::uint32_t token, const Gid& peer)
    : parts_(parts),
      token_(token),
      own_claim_(parts.handles, peer,
                 {[this](const Status& answer) { on_own_handle(answer); },
                  [this] { on_own_handle_recalled(); },
                  [this] { return shared_->last_use.load(std::memory_order_relaxed); }}),
      claim_for_peer_(parts.handles, peer,
                      {[this](const Status& answer) { on_handle_for_peer(answer); },
                       [this] { recall_from_peer(); }, [this] { return lent_at_; }}) {}

LaneControl::~LaneControl() { send_fin({.quiet = static_cast<std::uint8_t>(!shared_)}); }

// The handshake.

void LaneControl::connect(ControlChannels& channels, const Metadata& peer, pmd::Request& request) {
  request_ = &request;
  channel_ = channels.begin(peer, *this);
  send_offer(MessageType::request, static_cast<Port&>(*request.port()), request.ticket());
}

void LaneControl::give_up() {
  if (!shared_) {
    parts_.forget(token_);
  }
}

std::unique_ptr<pmd::Lane> LaneControl::accept(ControlChannel::Ref channel, const LaneOffer& offer,
                                               Port& port, Bytes ticket) {
  channel_ = std::move(channel);
  channel_->report_to(*this);
  send_offer(MessageType::answer, port, ticket);
  return make_lane(offer, port);
}

void LaneControl::send_offer(MessageType type, const Port& port, Bytes ticket) {
  channel_->send(type,
                 pmd::encode_offer(LaneOffer{token_, port.address(), parts_.nic.caps}, ticket));
}

void LaneControl::on_answer(Bytes answer) {
  if (const auto offer = pmd::decode_offer<LaneOffer>(answer)) {
    request_->finish(make_lane(offer->terms, static_cast<Port&>(*request_->port())), offer->ticket);
  } else {
    fin_sent_ = true;  // The peer has no lane to close.
    request_->finish(offer.error());
  }
}

std::unique_ptr<pmd::Lane> LaneControl::make_lane(const LaneOffer& offer, const Port& port) {
  own_claim_.take_if_ready();
  shared_ = std::make_shared<LaneShared>(token_, port.inbox(), port.rdma_qp(), parts_.loop.inbox(),
                                         weak_from_this(), own_claim_.handle());
  shared_->last_use = Clock::now();
  peer_token_ = offer.token;
  shared_->post_to_lane({.kind = LaneEvent::Kind::created});
  return std::make_unique<Lane>(shared_, channel_->peer().gid, offer,
                                in_common(parts_.nic.caps, offer.caps));
}

// The open lane.

void LaneControl::on_message(MessageType type, Decoder fields) {
  if (!shared_) {
    on_answer(type == MessageType::answer ? fields.rest() : Bytes());
  } else if (type == MessageType::hold) {
    on_hold();
  } else if (type == MessageType::released) {
    on_released();
  } else if (type == MessageType::held && std::exchange(awaits_rdma_qp_, false)) {
    has_rdma_qp_ = true;
    shared_->post_to_lane(
        {.kind = LaneEvent::Kind::rdma_qp, .rdma_qp = fields.get<QueueAddress>()});
    recall_from_lane_once_idle();
  } else if (type == MessageType::recall) {
    recall_from_lane();
  } else if (type == MessageType::closed) {
    on_fin(fields.get<Fin>());
  }
}

void LaneControl::want_handle() {
  if (own_claim_.request()) {
    on_own_handle({});
  }
}

void LaneControl::on_own_handle(const Status& answer) {
  if (answer) {
    shared_->post_to_lane({.kind = LaneEvent::Kind::handle, .handle = own_claim_.handle()});
  } else {
    on_end(answer.error());
  }
}

void LaneControl::on_own_handle_recalled() {
  if (shared_->take_first_handle()) {
    own_claim_.release();
  } else {
    shared_->post_to_lane({.kind = LaneEvent::Kind::handle_recalled});
  }
}

void LaneControl::want_rdma_qp() {
  // Opening it here spares the worker a sleep on the firmware. The worker finds any failure itself.
  std::ignore = RdmaQp::Access(*shared_->rdma_qp).open();
  awaits_rdma_qp_ = true;
  has_rdma_qp_ = false;
  channel_->send(MessageType::hold);
}

void LaneControl::on_hold() {
  if (channel_->backlog() > max_backlog) {
    on_end({Errc::protocol, "the peer asks for more than it listens to"});
    return;
  }
  on_released();
  if (!fin_sent_ && claim_for_peer_.request()) {
    on_handle_for_peer({});
  }
}

void LaneControl::on_handle_for_peer(const Status& answer) {
  auto advertised = answer ? shared_->rdma_qp->advertise(shared_->rdma_use) : answer.error();
  if (advertised) {
    lent_at_ = Clock::now();
    reservation_ = std::move(advertised->reservation);
    channel_->send(MessageType::held, bytes_of(advertised->address));
  } else if (advertised.error().code() != Errc::closed) {
    send_fin({advertised.error().code()});
    on_end(advertised.error());
  }
}

void LaneControl::recall_from_peer() {
  channel_->send(MessageType::recall);
  recall_timer_ = parts_.loop.after(peer_releases_within, [this] { claim_for_peer_.release(); });
}

/// The peer has no copy under way, and starts none before it has asked again.
void LaneControl::on_released() {
  recall_timer_.reset();
  claim_for_peer_.release();
  reservation_.reset();
}

void LaneControl::recall_from_lane() {
  if (std::exchange(has_rdma_qp_, false)) {
    shared_->post_to_lane({.kind = LaneEvent::Kind::rdma_qp_recalled});
  }
}

void LaneControl::recall_from_lane_once_idle() {
  idle_timer_ = parts_.loop.after(forget_rdma_qp_after, [this] {
    if (shared_->has_copied.exchange(false, std::memory_order_relaxed)) {
      recall_from_lane_once_idle();
    } else {
      recall_from_lane();
    }
  });
}

void LaneControl::check_peer() {
  if (channel_->idle()) {
    channel_->send(MessageType::ping);
  }
}

// Closing.

void LaneControl::send_fin(Fin fin) {
  if (channel_ && !std::exchange(fin_sent_, true)) {
    channel_->send(MessageType::closed, bytes_of(fin));
  }
}

void LaneControl::on_lane_gone() {
  if (reservation_) {
    parts_.quarantine.add(channel_->peer_metadata(), peer_token_, std::move(reservation_));
  }
  parts_.forget(token_);
}

void LaneControl::on_fin(Fin fin) {
  claim_for_peer_.release();
  if (fin.quiet == 1) {
    reservation_.reset();
  }
  if (!std::exchange(ended_, true)) {
    const Errc code = errc_from_wire(static_cast<unsigned>(fin.code));
    const bool memory = code == Errc::bad_key || code == Errc::mapping_failed;
    shared_->post_to_lane(
        {.kind = LaneEvent::Kind::ended,
         .reason = Error(code, memory ? "a copy failed, since its region had been deregistered; "
                                        "keep regions until their operations and keys have ended"
                                      : "the peer closed the EFA lane"),
         .fin = fin});
  }
}

void LaneControl::on_end(const Error& reason) {
  if (!shared_) {
    request_->finish(reason);
  } else if (!std::exchange(ended_, true)) {
    shared_->post_to_lane({.kind = LaneEvent::Kind::ended, .reason = reason});
  }
}

}  // namespace railyard::efa
