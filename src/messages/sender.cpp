#include "messages/sender.hpp"

#include "base/access.hpp"
#include "base/errors.hpp"

namespace railyard {
namespace {

Error nobody_waits() {
  return fail(Errc::cancelled, "the caller had stopped waiting for the reply")
      .with(Outcome::not_delivered);
}

bool is_open_offer(const Op& op) {
  return op.record.type == wire::RecordType::tag_offer && op.reached_peer;
}

Error error_of(const wire::Nack& nack, bool is_notification) {
  const Errc code = errc_from_wire(nack.error);
  if (nack.type == wire::RecordType::reply) {
    return nobody_waits();
  }
  if (code == Errc::shut_down) {
    const bool alone = nack.type != wire::RecordType::barrier && !is_notification;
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

[[gnu::noinline]] Result<OperationId> Sender::submit(const SendRequest& request) {
  const bool is_reply = request.type == wire::RecordType::reply;
  const Admission unless_reply =
      request.type == wire::RecordType::call ? Admission::all : Admission::no_calls;
  const Admission least = is_reply ? Admission::replies : unless_reply;
  if (!ops_.admits(least) ||
      (request.size > stream_.peer_max_message_size() && !request.is_unlimited())) [[unlikely]] {
    return refuse(request.size, least);
  }
  const bool at_once = may_go_now(request) && (!is_reply || calls_.is_open(request.call));
  const Sent sent = at_once ? send_at_once(request) : std::nullopt;
  return sent ? *sent : submit_later(request);
}

/// A flush may have to wait for transfers, which the queue sees to.
inline bool Sender::may_go_now(const SendRequest& request) const {
  return may_send_now() && !request.is_held_back() && request.type != wire::RecordType::barrier &&
         (!wire::has_tag(request.type) ||
          (request.type == wire::RecordType::tagged && !tags_.is_paused())) &&
         request.size <= stream_.peer_max_message_size() && fits_a_frame(request.record()) &&
         (request.on_host || stream_.worker().is_on_host(request.bytes));
}

/// Sends without queueing, or gives an empty result if there is no room.
inline Sender::Sent Sender::send_at_once(const SendRequest& request) {
  const bool is_reply = request.type == wire::RecordType::reply;
  Operations::NewOp op = request.has_callback() ? ops_.make(is_reply) : nullptr;
  const bool is_call = request.type == wire::RecordType::call;
  const Outgoing message{request.record(),
                         is_call && op ? static_cast<std::uint64_t>(op->id) : request.call,
                         request.bytes,
                         request.fill,
                         true,
                         request.data};
  const std::uint32_t frame = stream_.next_number();
  if ((request.has_callback() && !op) || transmit(&message, &message + 1) == 0) [[unlikely]] {
    return std::nullopt;
  }
  if (is_reply) {
    calls_.answer(request.call);
    calls_.on_reply_sent();
  }
  if (!op) {
    return OperationId::none;
  }
  op->record = message.record;
  op->call = message.call;
  op->sent_at_once = true;
  Op& entered = ops_.enter(std::move(op), request);
  await_ending(entered, frame, 0);
  return entered.id;
}

[[gnu::flatten]] Status Sender::send(HandlerId handler, Bytes payload, bool promised_host) {
  const SendRequest message{
      .handler = handler, .size = payload.size(), .bytes = payload, .on_host = promised_host};
  if (ops_.admits(Admission::no_calls) && may_go_now(message) && send_at_once(message)) {
    return {};
  }
  const auto queued = submit(SendRequest(message));
  return queued ? Status() : queued.error();
}

[[gnu::flatten]] Result<OperationId> Sender::call(HandlerId handler, Bytes request,
                                                  ReplyHandler& on_reply, CallOptions& options) {
  const SendRequest call{.type = wire::RecordType::call,
                         .handler = handler,
                         .size = request.size(),
                         .bytes = request,
                         .on_reply = &on_reply,
                         .precondition = &options.precondition,
                         .deadline = options.deadline,
                         .on_host = options.on_host};
  const Sent sent = fits_window(call, Admission::all) ? send_at_once(call) : std::nullopt;
  return sent ? *sent : submit(SendRequest(call));
}

[[gnu::flatten]] Result<OperationId> Sender::reply(std::uint64_t call, Bytes payload,
                                                   Options& options) {
  SendRequest reply{.type = wire::RecordType::reply,
                    .size = payload.size(),
                    .bytes = payload,
                    .precondition = &options.precondition,
                    .deadline = options.deadline,
                    .call = call,
                    .on_host = options.on_host};
  if (!options.on_done && fits_window(reply, Admission::replies) && calls_.is_running(call)) {
    return *send_at_once(reply);
  }
  reply.on_done = &options.on_done;
  return submit(SendRequest(reply));
}

Result<std::size_t> Sender::send_burst(std::span<const OutgoingMessage> messages,
                                       bool promised_host) {
  auto next = messages.begin();
  if (may_send_now() && ops_.admits(Admission::no_calls)) {
    const auto is_on_host = [this](Bytes payload) { return stream_.worker().is_on_host(payload); };
    const auto last =
        promised_host || !may_have_devices()
            ? messages.end()
            : std::ranges::find_if_not(messages, is_on_host, &OutgoingMessage::payload);
    for (std::ptrdiff_t sent = 1;
         next != last && sent != 0 && next->payload.size() <= small_message_size; next += sent) {
      sent = static_cast<std::ptrdiff_t>(transmit(next, last));
    }
  }
  for (; next != messages.end(); ++next) {
    if (const Status queued = send(next->handler, next->payload, promised_host); !queued) {
      if (next == messages.begin()) {
        return queued.error();
      }
      break;
    }
  }
  return static_cast<std::size_t>(next - messages.begin());
}

void Sender::refuse_call(std::uint64_t call, Errc reason) {
  // This fails only if the session is over, and then the caller hears of that instead.
  std::ignore = submit(
      {.type = wire::RecordType::reply, .call = call, .status = static_cast<std::uint8_t>(reason)});
}

[[gnu::noinline]] Error Sender::refuse(std::size_t size, Admission least) const {
  if (!ops_.admits(least)) {
    return ops_.refusal();
  }
  return fail(Errc::too_large,
              "a message of {} bytes is over the limit of {}; use put, or several messages", size,
              format_size(stream_.peer_max_message_size()))
      .with(Outcome::not_delivered);
}

/// Makes an operation for the queue.
Result<OperationId> Sender::submit_later(const SendRequest& request) {
  if (request.is_held_back() && (!request.has_callback() || request.fill != nullptr)) {
    return fail(Errc::invalid_argument,
                "a message with a precondition is read later; give it `on_done`, and one payload")
        .with(Outcome::not_delivered);
  }
  const Result<DevicePlace> place =
      request.on_host ? Result<DevicePlace>() : stream_.worker().locate(request.bytes);
  if (!place) {
    return place.error().with(Outcome::not_delivered);
  }
  if (wire::has_tag(request.type)) {
    return submit_tagged(request, *place);
  }
  const bool is_reply = request.type == wire::RecordType::reply;
  Operations::NewOp op = is_reply ? ops_.make(true) : ops_.make_or_queue();
  if (!op) {
    return ops_.try_again(0);
  }
  op->call = is_reply ? request.call : static_cast<std::uint64_t>(op->id);
  return ops_.submit(std::move(op), request, *place);
}

Result<OperationId> Sender::submit_tagged(SendRequest request, const DevicePlace& place) {
  Operations::NewOp op = ops_.make_tagged();
  if (!op) {
    return ops_.try_again(0);
  }
  Result<Charge> charge = tags_.admit(request);
  if (!charge) {
    return charge.error();
  }
  if (request.size > max_message_size) {
    request.type = wire::RecordType::tag_offer;  // Only an offer has room for the size.
  }
  request.charge = &*charge;
  op->call = request.call;
  op->data = request.data;
  op->lent = request.lent != nullptr ? *request.lent : nullptr;
  return ops_.submit(std::move(op), request, place);
}

/// Whatever `fill` itself sends must queue behind this frame, and it must not poll.
[[gnu::noinline]] void Sender::fill_in_place(const Function<void(MutableBytes)>& fill,
                                             MutableBytes payload) {
  const auto resume = [](Owner* owner) { owner->set_building_frame(false); };
  const std::unique_ptr<Owner, decltype(resume)> suspended(&stream_.worker().owner());
  suspended->set_building_frame(true);
  fill(payload);
}

void Sender::start(Op& op) {
  if (op.record.type == wire::RecordType::reply && !calls_.answer(op.call)) [[unlikely]] {
    op.error = nobody_waits();
    ops_.complete(op);
  } else {
    enqueue(op);
  }
}

void Sender::enqueue(Op& op) {
  op.stage = Stage::queued;
  offer_if_paused(op);
  queued_.push_back(op);
  stream_.close_window();
}

void Sender::send_own(wire::RecordType type, std::uint64_t call, Errc status) {
  if (stream_.is_closed()) {
    return;
  }
  Op& op = ops_.enter(ops_.make(true), {});
  op.record = {0, 0, type, static_cast<std::uint8_t>(status)};
  op.call = call;
  enqueue(op);
  // What ends an offer goes ahead of further offers, which may be waiting for just that.
  if (type == wire::RecordType::tag_taken || type == wire::RecordType::tag_withdrawn) {
    queued_.insert_after(nullptr, op);
  }
  stream_.schedule();
}

bool Sender::pump() {
  offers_.send_endings();
  std::size_t moved = 0;
  while (!queued_.empty() && moved < Stream::quantum) {
    const auto sent = send_from_queue();
    if (!sent) {
      break;
    }
    moved += *sent;
  }
  if (has_queue()) {
    stream_.close_window();
  }
  return offers_.send_chunks() || (!queued_.empty() && moved >= Stream::quantum);
}

/// Sends a frame, or fails the first operation. Gives the bytes; nothing if it must wait.
std::optional<std::size_t> Sender::send_from_queue() {
  Op& op = *queued_.front();
  // The peer's limit is not known until the session is up, so some messages meet it only here.
  if (op.record.size > stream_.peer_max_message_size() && !wire::has_tag(op.record.type)) {
    if (!op.on_done && !op.on_reply && op.record.type != wire::RecordType::reply) {
      stream_.listener().abort(Errc::too_large);  // There is no other way to tell the application.
    }
    ops_.fail(op, Errc::too_large);
    return 0;
  }
  if (op.held_back() || !offers_.lets_pass(op)) {
    return std::nullopt;
  }
  if (op.record.type == wire::RecordType::tagged &&
      (op.goes_by_put() || !fits_a_frame(op.record))) {
    op.record.type = wire::RecordType::tag_offer;
  }
  if (op.record.type == wire::RecordType::tag_offer) {
    return send_tag_offer(op);
  }
  std::optional<KeyTable::Reader> guard;
  if (!ops_.may_touch(op, guard)) {
    return 0;
  }
  const std::uint32_t frame = stream_.next_number();
  const bool is_offered = op.goes_by_put() || !fits_a_frame(op.record);
  const std::size_t count =
      is_offered ? std::size_t{offers_.send(op)} : transmit(queued_.begin(), queued_.end());
  std::size_t size = 0;
  for (std::size_t index = 0; index < count; ++index) {
    Op& sent = *queued_.front();
    size += is_offered ? 0 : record_length(sent.record);
    if (sent.record.type == wire::RecordType::reply) {
      calls_.on_reply_sent();
    }
    if (!is_offered) {
      sent.copy.reset();
    }
    await_ending(sent, frame, index);
  }
  return count != 0 ? std::optional(size) : std::nullopt;
}

void Sender::offer_if_paused(Op& op) const {
  if (op.record.type == wire::RecordType::tagged && tags_.is_paused()) {
    op.record.type = wire::RecordType::tag_offer;
  }
}

bool Sender::on_tag_pause(bool paused) {
  const bool allowed = tags_.on_pause(paused);
  for (Op& op : queued_) {
    offer_if_paused(op);
  }
  return allowed;
}

/// The offer takes the message's place in the order, and holds nothing up there.
std::optional<std::size_t> Sender::send_tag_offer(Op& op) {
  if (offers_.blocks_queue() || !tags_.may_offer()) {
    return std::nullopt;
  }
  if (!op.lent && !op.payload.empty()) {
    auto lent = lend_payload(stream_.worker(), op.payload,
                             op.on_device ? Access::core(op.on_device)->place() : DevicePlace());
    if (!lent) {
      ops_.fail(op, lent.error());
      return 0;
    }
    op.lent = std::move(*lent);
  }
  std::optional<KeyTable::Reader> guard;
  if (!ops_.may_touch(op, guard)) {
    return 0;
  }
  wire::TagOffer offer{static_cast<std::uint64_t>(op.id), op.payload.size(), {}};
  if (op.lent) {
    store(offer.key.data(), fields_of(op.lent->key()));
  }
  const Outgoing message{{sizeof offer, 0, wire::RecordType::tag_offer, 0},
                         op.call,
                         bytes_of(offer),
                         nullptr,
                         false,
                         op.data,
                         offers_.flags_for(op)};
  if (transmit(&message, &message + 1) == 0) {
    return std::nullopt;
  }
  tags_.add(op);
  return record_length(message.record);
}

void Sender::on_taken(std::uint64_t operation, std::uint8_t status) {
  Op* const op = ops_.find(static_cast<OperationId>(operation));
  if (op == nullptr || !is_open_offer(*op)) {
    return;  // It has been given up.
  }
  tags_.remove(*op);
  if (status != 0) {
    const Error cause(errc_from_wire(status));
    op->error = fail(cause.code(), "the peer's receive for the message failed: {}", cause.detail())
                    .with(Outcome::unknown);
  }
  ops_.complete(*op);
}

/// The operation's record has left, at this place in this frame.
inline void Sender::await_ending(Op& op, std::uint32_t frame, std::size_t index) {
  op.reached_peer = true;
  op.frame_number = frame;
  op.record_index = static_cast<std::uint16_t>(index);
  if (op.on_done || List<Op, OnOffer>::is_listed(op)) {
    op.stage = Stage::sent;
    sent_.push_back(op);
  } else if (op.on_reply) {
    op.stage = Stage::called;
    called_.push_back(op);
  } else {
    ops_.complete(op);
  }
}

void Sender::on_handled(Op& op) {
  if (op.on_reply) {
    List<Op, OnOffer>::remove(op);
    stream_.ring().withdraw(op);
    op.copy.reset();
    op.exposed = false;
    op.stage = Stage::called;
    called_.push_back(op);
    return;
  }
  if (op.record.type == wire::RecordType::barrier) [[unlikely]] {
    ops_.report_missed(op);
  }
  ops_.complete(op);
}

bool Sender::on_reply(std::uint64_t call, const Result<Message>& reply) {
  Op* const op = ops_.find(static_cast<OperationId>(call));
  if (op != nullptr && op->on_reply && op->reached_peer) [[likely]] {
    const ReplyHandler on_reply = std::move(op->on_reply);
    ops_.destroy_call(*op);
    stream_.worker().run([&] { on_reply(reply); });
    return true;
  }
  if (abandoned_calls_ != 0) {
    --abandoned_calls_;
    ops_.add_load(-1);
  } else {
    stream_.listener().protocol_error("a reply answers no call");
  }
  return false;
}

bool Sender::on_nack(const wire::Nack& nack) {
  if (!wire::before(nack.frame, stream_.next_number())) {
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
    ops_.note_missed(0, error_of(nack, false));  // That flush has given up, so the next must tell.
  }
  stream_.ack_now();
  return true;
}

void Sender::on_goodbye() {
  for (const List<Op>* const list : {&called_, &sent_}) {
    for (Op& op : *list) {
      op.reached_peer = op.transfer || stream_.received_up_to(op.frame_number + 1);
    }
  }
}

bool Sender::has_calls() const {
  for (const List<Op>* const list : {&called_, &sent_, &queued_}) {
    for (const Op& op : *list) {
      if (op.on_reply) {
        return true;
      }
    }
  }
  return false;
}

void Sender::abandon(Op& op) {
  offers_.abandon(op);
  if (is_open_offer(op)) {
    tags_.remove(op);
    send_own(wire::RecordType::tag_withdrawn, static_cast<std::uint64_t>(op.id));
  }
  if (op.record.type == wire::RecordType::call && op.reached_peer) {
    ++abandoned_calls_;
    ops_.add_load(1);
    send_own(wire::RecordType::cancel, op.call);
  }
  // Every call gets a reply, if only to say that the real one is not coming. The handler has run,
  // which some codes would deny.
  if (op.record.type == wire::RecordType::reply && !op.reached_peer) {
    const Errc code = op.error->code();
    const bool denies = code == Errc::unknown_handler || code == Errc::shut_down;
    send_own(wire::RecordType::reply, op.call, denies ? Errc::no_reply : code);
  }
  ops_.complete(op);
}

void Sender::fail_all(const Error& reason) {
  for (const List<Op>* const list :
       std::array<const List<Op>*, 4>{&called_, &tags_.offers(), &sent_, &queued_}) {
    while (Op* const op = list->front()) {
      ops_.fail(*op, reason);
    }
  }
}

}  // namespace railyard
