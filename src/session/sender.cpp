#include "session/sender.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "rails/topology.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// Below this, staging costs less than registering the receiver's buffer.
constexpr std::size_t shortest_direct_message = 256 * kib;

Error error_of(const wire::Nack& nack, bool is_notification) {
  const Errc code = errc_from_wire(nack.error);
  if (nack.type == wire::RecordType::reply) {
    return Sender::nobody_waits();
  }
  if (code == Errc::shut_down) {
    const bool alone = nack.type == wire::RecordType::message && !is_notification;
    return peer_is_draining().with(alone ? Outcome::not_delivered : Outcome::unknown);
  }
  const bool threw = code == Errc::handler_threw;
  const std::string cause =
      threw ? fmt::format("the peer's handler {} threw an exception; see the peer's log",
                          nack.handler)
            : fmt::format("the peer has no handler {}; set it there with on_message", nack.handler);
  if (nack.type == wire::RecordType::barrier) {
    return fail(code, "an earlier message was not handled: {}", cause).with(Outcome::unknown);
  }
  if (is_notification) {
    return fail(code, "the bytes have moved, but the notification was not handled: {}", cause)
        .with(threw ? Outcome::delivered : Outcome::unknown);
  }
  return Error(code, cause).with(threw ? Outcome::delivered : Outcome::not_delivered);
}

}  // namespace

Error Sender::nobody_waits() {
  return fail(Errc::cancelled, "the caller had stopped waiting for the reply")
      .with(Outcome::not_delivered);
}

bool Sender::has_calls() const {
  for (const List<Op>* const list : {&called_, &sent_, &queued_}) {
    for (const Op* op = list->front(); op != nullptr; op = list->next(*op)) {
      if (op->on_reply) {
        return true;
      }
    }
  }
  return false;
}

void Sender::enqueue(Op& op) {
  op.stage = Stage::queued;
  queued_.push_back(op);
}

void Sender::on_transmitted(Op& op, std::uint32_t number) {
  session_.note_transmitted(op.record.type);
  op.reached_peer = true;
  op.frame_number = number;
  const bool offered = List<Op, OnOffer>::is_listed(op);
  if (offered || op.on_done) {
    op.stage = Stage::sent;
    sent_.push_back(op);
  } else if (op.on_reply) {
    op.stage = Stage::called;
    called_.push_back(op);
  } else {
    session_.complete(op);
    return;
  }
  if (!offered) {
    op.copy.reset();
  }
}

void Sender::send_endings() {
  for (; !endings_.empty(); endings_.pop_back()) {
    const auto [offer, error] = endings_.back();
    if (error ? !link_.send(wire::Kind::withdrawn,
                            bytes_of(wire::Withdrawn{offer, static_cast<std::uint32_t>(*error)}))
              : !link_.send(wire::Kind::filled, bytes_of(offer))) {
      return;
    }
  }
}

/// The receiver keeps the credits of all that waits behind an offer, and its put needs some.
bool Sender::may_go(const Op& op) const {
  return !op.held_back() &&
         (unfilled_ == 0 || (op.goes_by_put() && link_.was_delivered(offers_by_put_.front())));
}

/// What waits behind an offer keeps its credits at the receiver, and would leave the offer's bytes
/// only a few for each round trip. A put is itself a request, so `may_go` looks after that.
void Sender::reserve_for_chunks() {
  reserves_half_ = !(offered_.empty() && streaming_.empty()) && unfilled_ == 0;
  link_.reserve_half(reserves_half_);
}

bool Sender::pump() {
  send_endings();
  reserve_for_chunks();
  std::size_t moved = 0;
  while (Op* const op = queued_.front()) {
    if (moved >= Link::turn_size) {
      stream();
      return true;
    }
    if (refuse_if_too_large(*op)) {
      continue;
    }
    if (!may_go(*op)) {
      break;
    }
    std::optional<KeyTable::Reader> guard;
    if (!may_touch(*op, guard)) {
      continue;
    }
    if (op->goes_by_put() || record_length(op->record) > link_.longest_body()) {
      if (!send_offer(*op)) {
        break;
      }
    } else if (const auto sent = send_batch()) {
      moved += *sent;
    } else {
      break;
    }
  }
  return stream();
}

/// Keeps a borrowed payload from being taken back while `guard` lives. If it has been taken back
/// already, the operation fails.
bool Sender::may_touch(Op& op, std::optional<KeyTable::Reader>& guard) {
  if (!op.loan) [[likely]] {
    return true;
  }
  guard.emplace(*session_.host().memory().keys, session_.host().index());
  if (op.loan->stands()) {
    return true;
  }
  session_.fail(op, op.loss());
  return false;
}

/// The peer's limit is not known until the session is up, so some messages meet it only here.
bool Sender::refuse_if_too_large(Op& op) {
  if (op.record.size <= session_.peer_max_message_size()) {
    return false;
  }
  if (!op.on_done && !op.on_reply && op.record.type != wire::RecordType::reply) {
    // There is no other way to tell the application.
    session_.abort(Errc::too_large);
  }
  session_.fail(op, Errc::too_large);
  return true;
}

/// Packs as many from the front of the queue as may share a frame, and always the first.
std::optional<std::size_t> Sender::send_batch() {
  std::size_t size = 0;
  std::size_t count = 0;
  std::uint8_t flags = 0;
  const std::size_t longest = link_.longest_batch();
  for (const Op* op = queued_.front(); op != nullptr; op = queued_.next(*op), ++count) {
    const std::size_t longer = round_up(size, 8) + record_length(op->record);
    if (count != 0 && (longer > longest || op->held_back() || op->goes_by_put() || op->loan)) {
      break;
    }
    size = longer;
    flags |= op->on_done ? wire::flag::ack_now : std::uint8_t{0};
  }
  std::byte* place = link_.begin(wire::Kind::messages, size);
  if (place == nullptr) {
    return std::nullopt;
  }
  const std::uint32_t number = link_.next_number();
  for (std::uint16_t index = 0; count > 0; --count) {
    Op& op = *queued_.front();
    op.record_index = index++;
    if (count > 1) {
      place = write_padded_record(place, op.record, op.call, op.payload);
    } else {
      link_.fill(write_record_head(place, op.record, op.call), op.payload);
    }
    on_transmitted(op, number);
  }
  link_.commit(wire::Kind::messages, size, flags);
  return size;
}

bool Sender::send_offer(Op& op) {
  std::byte* const place = link_.begin(wire::Kind::offer, sizeof(wire::Offer));
  if (place == nullptr) {
    return false;
  }
  const auto source = op.goes_by_put() ? std::nullopt : session_.lend(op, op.payload);
  const Path& path = *link_.paths().primary();
  store(place, wire::Offer{op.record, op.call, source.value_or(pmd::RemoteMemory{}), path.id});
  path.counters.tx_bytes.add(source ? op.payload.size() : 0);  // the peer will read it unseen
  offered_.push_back(op);
  // With a larger window, the next message of this size could go in one frame.
  const bool could_fit = record_length(op.record) <= path.longest_body();
  const std::uint8_t flags = could_fit ? wire::flag::hungry : 0;
  if (op.goes_by_put()) {
    if (unfilled_++ == 0) {
      offers_by_put_.fill(link_.last_delivered());
    }
    std::ranges::rotate(offers_by_put_, offers_by_put_.begin() + 1);
    offers_by_put_.back() = link_.next_number();
  }
  on_transmitted(op, link_.commit(wire::Kind::offer, sizeof(wire::Offer),
                                  op.goes_by_put() ? wire::flag::by_put : flags));
  reserve_for_chunks();
  return true;
}

bool Sender::stream() {
  std::size_t moved = 0;
  while (Op* const op = streaming_.front()) {
    if (moved >= Link::turn_size) {
      return true;
    }
    std::optional<KeyTable::Reader> guard;
    if (!may_touch(*op, guard)) {
      continue;
    }
    const wire::Data where{.id = op->frame_number, .offset = op->streamed, .segment = 0, .key = {}};
    const auto sent = link_.send_data(wire::Kind::chunk, where,
                                      {op->payload.subspan(op->streamed), op}, {op->numa_node});
    if (!sent) {
      break;
    }
    moved += *sent;
    op->streamed += *sent;
    if (op->streamed == op->payload.size()) {
      List<Op, OnOffer>::remove(*op);
    }
  }
  return false;
}

void Sender::end_delivered() {
  for (Op* op = sent_.front(); op != nullptr && link_.was_delivered(op->frame_number);
       op = sent_.front()) {
    on_handled(*op);
  }
}

void Sender::on_handled(Op& op) {
  if (op.on_reply) {
    List<Op, OnOffer>::remove(op);
    link_.replay().disown(op);
    op.copy.reset();
    op.exposed = false;
    op.stage = Stage::called;
    called_.push_back(op);
    return;
  }
  if (missed_ && op.record.type == wire::RecordType::barrier) [[unlikely]] {
    report_missed(op);
  }
  session_.complete(op);
}

bool Sender::on_nack(const wire::Nack& nack) {
  if (!wire::before(nack.frame, link_.next_number())) {
    return false;
  }
  // The peer delivers in order, so it has handled all that went before.
  const auto went_before = [&nack](const Op& op) {
    return op.frame_number == nack.frame ? op.record_index < nack.index
                                         : wire::before(op.frame_number, nack.frame);
  };
  while (!sent_.empty() && went_before(*sent_.front())) {
    on_handled(*sent_.front());
  }
  Op* const op = sent_.front();
  if (op != nullptr && op->on_done && op->frame_number == nack.frame &&
      op->record_index == nack.index) {
    op->error = error_of(nack, op->transfer.has_value());
    on_handled(*op);
  } else if (nack.type == wire::RecordType::barrier) {
    // That flush has given up, so the next one must say it.
    note_missed(0, error_of(nack, false));
  }
  link_.ack_now();
  return true;
}

void Sender::note_missed(std::uint64_t serial, const Error& reason) {
  if (!missed_) {
    missed_ = {reason, serial, serial};
  }
  missed_->first = std::min(missed_->first, serial);
  missed_->last = std::max(missed_->last, serial);
}

void Sender::report_missed(Op& flush) {
  if (flush.serial < missed_->first) {
    return;
  }
  flush.error = flush.error.value_or(missed_->error);
  missed_->first = flush.serial;
  if (flush.serial > missed_->last) {
    missed_.reset();
  }
}

void Sender::on_goodbye() {
  for (List<Op>* const list : {&called_, &sent_}) {
    for (Op* op = list->front(); op != nullptr; op = list->next(*op)) {
      op->reached_peer = op->transfer || link_.received_up_to(op->frame_number + 1);
    }
  }
}

bool Sender::on_pull(std::uint32_t number, Bytes key) {
  for (Op* op = offered_.front(); op != nullptr; op = offered_.next(*op)) {
    if (op->frame_number == number && op->goes_by_put()) {
      const auto decoded = Key::decode(key);
      if (decoded) {
        fill(*op, *decoded);
      }
      return decoded.has_value();
    }
    if (op->frame_number == number) {
      op->exposed = false;
      op->pulled = true;
      op->numa_node = link_.paths().numa_node_by([op] { return numa_node_of(op->payload.data()); });
      streaming_.push_back(*op);
      return true;
    }
  }
  endings_.push_back({number, Errc::cancelled});
  return endings_.size() <= wire::max_credits;
}

void Sender::fill(Op& op, const Key& key) {
  List<Op, OnOffer>::remove(op);
  op.pulled = true;
  const auto offset = static_cast<std::size_t>(op.payload.data() - op.on_device.bytes().data());
  const auto put =
      session_.start_own_put({&op.on_device, offset, &key, 0, op.payload.size()},
                             [this, offer = op.frame_number, id = op.id](const Status& status) {
                               on_filled(offer, id, status);
                             });
  if (!put) {
    on_filled(op.frame_number, op.id, put.error());
    return;
  }
  op.filler = (*put)->id;
  (*put)->loan = op.loan;
  (*put)->transfer->frames_only = op.payload.size() < shortest_direct_message &&
                                  Access::core(op.on_device)->place().may_stage();
  (*put)->on_device = std::move(op.on_device);  // A cancelled message ends before its put.
}

void Sender::on_filled(std::uint32_t offer, OperationId message, const Status& status) {
  --unfilled_;
  Op* const op = session_.host().ops().find(message, session_);
  if (status) {
    endings_.push_back({offer, op != nullptr ? std::nullopt : std::optional(Errc::cancelled)});
    return;
  }
  endings_.push_back({offer, status.error().code()});
  if (op != nullptr) {
    session_.fail(*op, status.error());
  }
}

void Sender::abandon(Op& op) {
  // An offer that has not been pulled yet gets its tombstone when it is.
  if (op.pulled && List<Op, OnOffer>::is_listed(op)) {
    endings_.push_back({op.frame_number, op.error->code()});
  }
  if (op.goes_by_put() && List<Op, OnOffer>::is_listed(op)) {
    --unfilled_;
  } else if (Op* const put = session_.host().ops().find(op.filler, session_)) {
    session_.fail(*put, *op.error);
  }
}

void Sender::fail_all(const Error& reason) {
  for (List<Op>* const list : {&called_, &sent_, &queued_}) {
    while (Op* const op = list->front()) {
      session_.fail(*op, reason);
    }
  }
  endings_.clear();
}

}  // namespace railyard
