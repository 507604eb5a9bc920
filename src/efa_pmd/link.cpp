#include "efa_pmd/link.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

// A peer that takes longer finds that its copies are refused, and asks again.
constexpr auto peer_releases_within = std::chrono::milliseconds(40);
constexpr std::size_t longest_backlog = 16;
constexpr std::size_t longest_refusal = 1024;

}  // namespace

std::optional<LaneOffer> read_offer(Decoder& fields) {
  const auto offer = fields.get<LaneOffer>();
  const bool good = fields.ok() && (offer.token & errand_flag) == 0 &&
                    fields.rest().size() <= pmd::max_ticket_size;
  return good ? std::optional(offer) : std::nullopt;
}

void refuse(Dialogue& dialogue, const Error& reason) {
  const Bytes detail = as_bytes(reason.detail().substr(0, longest_refusal));
  dialogue.send(Word::refusal, Encoder().put(reason.code()).append(detail).bytes());
}

Link::Link(const Parts& parts, std::uint32_t token, const Gid& peer)
    : parts_(parts),
      token_(token),
      own_claim_(parts.handles, peer,
                 {[this](const Status& answer) { on_own_handle(answer); },
                  [this] { tie_->tell_lane({.kind = Notice::Kind::handle_recalled}); },
                  [this] { return tie_->last_use.load(std::memory_order_relaxed); }}),
      claim_for_peer_(parts.handles, peer,
                      {[this](const Status& answer) { on_handle_for_peer(answer); },
                       [this] { recall_from_peer(); }, [this] { return lent_at_; }}) {}

Link::~Link() { say_farewell({.quiet = static_cast<std::uint8_t>(!tie_)}); }

// The handshake.

void Link::connect(Dialogues& dialogues, const Metadata& peer, std::shared_ptr<Port> port,
                   Bytes ticket, Function<void(Result<pmd::Connection>)> on_done) {
  port_ = std::move(port);
  on_done_ = std::move(on_done);
  dialogue_ = dialogues.begin(peer, *this);
  send_offer(Word::request, *port_, ticket);
}

void Link::give_up() {
  if (on_done_) {
    parts_.forget(token_);
  }
}

std::unique_ptr<pmd::Lane> Link::accept(Dialogue::Ref dialogue, const LaneOffer& offer, Port& port,
                                        Bytes ticket) {
  dialogue_ = std::move(dialogue);
  dialogue_->report_to(*this);
  send_offer(Word::accept, port, ticket);
  return make_lane(offer, port);
}

void Link::send_offer(Word word, const Port& port, Bytes ticket) {
  const LaneOffer offer{token_, port.address(), parts_.nic.abilities};
  dialogue_->send(word, Encoder().put(offer).append(ticket).bytes());
}

void Link::on_answer(Word word, Decoder fields) {
  if (word == Word::refusal) {
    said_farewell_ = true;
    const Errc code = errc_from_wire(fields.get<std::uint8_t>());
    on_end({code, printable(as_text(fields.rest()))});
  } else if (const auto offer = word == Word::accept ? read_offer(fields) : std::nullopt) {
    const Bytes ticket = fields.rest();
    auto lane = make_lane(*offer, *std::exchange(port_, nullptr));
    std::exchange(on_done_, {})(pmd::Connection{std::move(lane), {ticket.begin(), ticket.end()}});
  } else {
    on_end({Errc::protocol, "the peer's answer is malformed; run the same release on both nodes"});
  }
}

std::unique_ptr<pmd::Lane> Link::make_lane(const LaneOffer& offer, const Port& port) {
  tie_ = std::make_shared<Tie>(token_, port.mailroom(), port.door(), parts_.loop.inbox(),
                               weak_from_this());
  tie_->last_use = Clock::now();
  tie_->tell_lane({.kind = Notice::Kind::born});
  own_claim_.take_if_ready();
  return std::make_unique<Lane>(tie_, dialogue_->peer().gid, offer,
                                in_common(parts_.nic.abilities, offer.abilities),
                                own_claim_.handle());
}

// The open lane.

void Link::on_message(Word word, Decoder fields) {
  if (!tie_) {
    on_answer(word, fields);
  } else if (word == Word::hold) {
    on_hold();
  } else if (word == Word::released) {
    recall_timer_.reset();
    claim_for_peer_.release();
  } else if (word == Word::held && std::exchange(awaits_door_, false)) {
    has_door_ = true;
    tie_->tell_lane({.kind = Notice::Kind::door, .door = fields.get<QueueAddress>()});
  } else if (word == Word::recall && std::exchange(has_door_, false)) {
    tie_->tell_lane({.kind = Notice::Kind::door_recalled});
  } else if (word == Word::closed) {
    on_farewell(fields.get<Farewell>());
  }
}

void Link::want_handle() {
  if (own_claim_.request()) {
    on_own_handle({});
  }
}

void Link::on_own_handle(const Status& answer) {
  if (answer) {
    tie_->tell_lane({.kind = Notice::Kind::handle, .handle = own_claim_.handle()});
  } else {
    on_end(answer.error());
  }
}

void Link::want_door() {
  // Here, so that the worker need not sleep on the firmware. It finds any failure for itself.
  std::ignore = Door::Access(*tie_->door).open();
  awaits_door_ = true;
  has_door_ = false;
  dialogue_->send(Word::hold);
}

void Link::on_hold() {
  if (dialogue_->backlog() > longest_backlog) {
    on_end({Errc::protocol, "the peer asks for more than it listens to"});
    return;
  }
  recall_timer_.reset();
  claim_for_peer_.release();
  if (!said_farewell_ && claim_for_peer_.request()) {
    on_handle_for_peer({});
  }
}

void Link::on_handle_for_peer(const Status& answer) {
  const auto address = answer ? tie_->door->show(tie_->pass) : answer.error();
  if (address) {
    lent_at_ = Clock::now();
    dialogue_->send(Word::held, bytes_of(*address));
  } else if (address.error().code() != Errc::closed) {
    say_farewell({address.error().code()});
    on_end(address.error());
  }
}

void Link::recall_from_peer() {
  dialogue_->send(Word::recall);
  recall_timer_ = parts_.loop.after(peer_releases_within, [this] { claim_for_peer_.release(); });
}

void Link::check_peer() {
  if (dialogue_->idle()) {
    dialogue_->send(Word::ping);
  }
}

// The end.

void Link::say_farewell(Farewell farewell) {
  if (dialogue_ && !std::exchange(said_farewell_, true)) {
    dialogue_->send(Word::closed, bytes_of(farewell));
  }
}

void Link::on_farewell(Farewell farewell) {
  claim_for_peer_.release();
  if (!std::exchange(ended_, true)) {
    const Errc code = errc_from_wire(static_cast<unsigned>(farewell.code));
    const bool memory = code == Errc::bad_key || code == Errc::mapping_failed;
    tie_->tell_lane(
        {.kind = Notice::Kind::ended,
         .reason = Error(code, memory ? "a copy failed, since its region had been deregistered; "
                                        "keep regions until their operations and keys have ended"
                                      : "the peer closed the EFA lane"),
         .farewell = farewell});
  }
}

void Link::on_end(const Error& reason) {
  if (!tie_) {
    const auto on_done = std::move(on_done_);
    parts_.forget(token_);
    on_done(reason);
  } else if (!std::exchange(ended_, true)) {
    tie_->tell_lane({.kind = Notice::Kind::ended, .reason = reason});
  }
}

}  // namespace railyard::efa
