// How operations enter a session, from its worker or from any other thread.

#include "base/errors.hpp"
#include "memory/mapping_cache.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

bool has_completion(const Draft& draft) { return draft.on_done != nullptr && *draft.on_done; }

wire::Record record_of(const Draft& draft) {
  return {static_cast<std::uint32_t>(draft.size), draft.handler, draft.type,
          has_completion(draft) ? wire::Record::watched : draft.status};
}

void write_payload(const Draft& draft, std::byte* to) {
  if (draft.fill != nullptr) {
    (*draft.fill)({to, draft.size});
  } else {
    copy_bytes(to, draft.bytes);
  }
}

bool is_held_back(const Draft& draft) {
  return draft.precondition != nullptr && *draft.precondition;
}

/// Clears a flag for a scope, whether or not that throws.
class Suspended : Immovable {
 public:
  explicit Suspended(bool& flag) : flag_(flag) { flag_ = false; }
  ~Suspended() { flag_ = true; }

 private:
  bool& flag_;
};

}  // namespace

/// Owns an operation until the session has it, and borrows the application's callbacks for it.
class SessionCore::Unsent : railyard::Immovable {
 public:
  Unsent(SessionCore& session, bool reserved, Completion* on_done, ReplyHandler* on_reply,
         Precondition* precondition)
      : caller_(session.host_->owner().caller()),
        on_done_(on_done),
        on_reply_(on_reply),
        precondition_(precondition) {
    OpPool& ops = session.host_->ops();
    if (reserved) {
      op_ = &ops.make_anyway(session, caller_);
    } else if (session.has_room(session.host_->settings().queue_depth)) {
      op_ = ops.make(session, caller_);
    }
  }
  ~Unsent() {
    if (op_ != nullptr) {
      op_->session.host_->ops().destroy(*op_, caller_);
    }
  }

  /// Null if there is no room.
  [[nodiscard]] Op* op() const { return op_; }
  [[nodiscard]] Caller caller() const { return caller_; }

  Op& release() {
    op_->session.load_.add(1, caller_);
    swap_callbacks(*op_);
    return *std::exchange(op_, nullptr);
  }
  void take_back(Op& op) {
    op_ = &op;
    swap_callbacks(op);
    op.session.load_.add(-1, caller_);
  }

 private:
  void swap_callbacks(Op& op) {
    if (on_done_ != nullptr) {
      std::swap(op.on_done, *on_done_);
    }
    if (on_reply_ != nullptr) {
      std::swap(op.on_reply, *on_reply_);
    }
    if (precondition_ != nullptr && (op.precondition || *precondition_)) {
      std::swap(op.precondition, *precondition_);
    }
  }

  Op* op_ = nullptr;
  Caller caller_;
  Completion* on_done_;
  ReplyHandler* on_reply_;
  Precondition* precondition_;
};

std::size_t SessionCore::send_burst_now(std::span<const OutgoingMessage> messages) {
  std::size_t sent = 0;
  while (sent < messages.size() && may_send_now()) {
    const auto rest = messages.subspan(sent);
    std::size_t count = 0;
    std::size_t size = 0;
    const std::size_t longest = link_.longest_batch();
    for (; count < rest.size(); ++count) {
      const std::size_t payload = rest[count].payload.size();
      const std::size_t longer = size + sizeof(wire::Record) + round_up(payload, 8);
      if (payload > small_message_size || (longer > longest && count != 0)) {
        break;
      }
      size = longer;
    }
    std::byte* place = count == 0 ? nullptr : link_.begin(wire::Kind::messages, size);
    if (place == nullptr) {
      break;
    }
    for (const OutgoingMessage& message : rest.first(count)) {
      const wire::Record record{static_cast<std::uint32_t>(message.payload.size()), message.handler,
                                wire::RecordType::message, 0};
      place = write_padded_record(place, record, 0, message.payload);
    }
    sent += count;
    host_->note_activity();
    link_.outbound().tx_messages.add(count);
    link_.commit(wire::Kind::messages, size);
  }
  if (sent != 0 && host_->polling()) {
    schedule();
  } else if (sent != 0) {
    link_.flush();
  }
  return sent;
}

Result<OperationId> SessionCore::submit(const Draft& draft) {
  const bool reply = draft.type == wire::RecordType::reply;
  const Admission unless_reply =
      draft.type == wire::RecordType::call ? Admission::all : Admission::no_calls;
  const Admission least = reply ? Admission::replies : unless_reply;
  if (admission_.load(std::memory_order_relaxed) > least) {
    return refusal();
  }
  if (draft.size > peer_max_message_size()) {
    return railyard::fail(
               Errc::too_large,
               "a message of {} bytes is over the limit of {}; use put, or several messages",
               draft.size, format_size(peer_max_message_size()))
        .with(Outcome::not_delivered);
  }
  const bool watched = has_completion(draft) || draft.on_reply != nullptr;
  if (is_held_back(draft) && (!watched || draft.fill != nullptr)) {
    return railyard::fail(
               Errc::invalid_argument,
               "a message with a precondition is read later; give it `on_done`, and one payload")
        .with(Outcome::not_delivered);
  }
  const Result<DevicePlace> place = draft.on_host ? Result<DevicePlace>() : locate(draft.bytes);
  if (!place) {
    return place.error();
  }
  const bool at_once = may_send_now(least) && !*place && !is_held_back(draft) &&
                       (draft.type != wire::RecordType::barrier || initiator_.idle()) &&
                       (!reply || calls_.is_open(draft.call));
  if (at_once && !watched && transmit(draft, draft.call)) {
    note_transmitted(draft.type);
    return OperationId::none;
  }

  Unsent unsent(*this, reply, draft.on_done, draft.on_reply, draft.precondition);
  Op* const op = unsent.op();
  if (op == nullptr) {
    return try_again(0);
  }
  op->record = record_of(draft);
  op->call = reply ? draft.call : static_cast<std::uint64_t>(op->id);
  op->deadline = draft.deadline;
  if (draft.loan != nullptr) {
    op->loan = *draft.loan;
  }
  if (const auto number = at_once && watched ? transmit(draft, op->call) : std::nullopt) {
    host_->ops().admit(unsent.release());
    op->serial = ++serial_;
    if (op->deadline != no_deadline) {
      host_->loop().timers().start(op->timer, op->deadline);
    }
    sender_.on_transmitted(*op, *number);
    return op->id;
  }
  if (const Status kept = keep_payload(draft, *place, *op); !kept) {
    return kept.error();
  }
  return hand_over(unsent);
}

/// Sends the draft in a frame of its own, if it fits one and there is room.
std::optional<std::uint32_t> SessionCore::transmit(const Draft& draft, std::uint64_t call) {
  const wire::Record record = record_of(draft);
  const std::size_t size = record_length(record);
  std::byte* const body = draft.size <= small_message_size || size <= link_.longest_body()
                              ? link_.begin(wire::Kind::messages, size)
                              : nullptr;
  if (body == nullptr) {
    return std::nullopt;
  }
  {
    // Whatever `fill` itself sends must queue behind this frame.
    const Suspended suspended(direct_);
    std::byte* const payload = write_record_head(body, record, call);
    if (draft.fill != nullptr) {
      write_payload(draft, payload);
    } else {
      link_.fill(payload, draft.bytes);
    }
  }
  if (draft.type == wire::RecordType::reply) {
    calls_.answer(call);
  }
  return commit_messages(size, has_completion(draft) ? wire::flag::ack_now : 0);
}

inline Result<DevicePlace> SessionCore::locate(Bytes bytes) const {
  KnownHost* const cache = host_->owner().is_caller() ? &host_->known_host() : nullptr;
  if (cache != nullptr ? is_known_host(*cache, bytes.data()) : !may_have_devices()) [[likely]] {
    return {};
  }
  auto place = host_->memory().registry->locate(bytes, cache);
  return place ? place : place.error().with(Outcome::not_delivered);
}

/// The whole allocation, whose mapping the next message from it finds in the cache.
Status SessionCore::borrow_from_device(Bytes payload, const DevicePlace& place, Op& op) {
  const MutableBytes own(const_cast<std::byte*>(payload.data()), payload.size());
  const MutableBytes whole = place.allocation.extent;
  const bool cacheable = !whole.empty() && whole.size() <= MappingCache::most_bytes;
  auto region =
      RegionCore::on_demand(host_->shared_memory(), cacheable ? whole : own, Rights::none, place);
  if (!region) {
    return region.error().with(Outcome::not_delivered);
  }
  op.on_device = std::move(*region);
  return {};
}

Status SessionCore::keep_payload(const Draft& draft, const DevicePlace& place, Op& op) {
  const bool small = draft.size <= small_message_size;
  if (draft.fill == nullptr && (!small || is_held_back(draft)) &&
      (has_completion(draft) || draft.on_reply != nullptr)) {
    op.payload = draft.bytes;
    return place ? borrow_from_device(draft.bytes, place, op) : Status();
  }
  if (draft.size == 0) {
    return {};
  }
  Charge charge = small ? Charge() : send_account_->try_charge(draft.size);
  if (!small && !charge) {
    return try_again(draft.size);
  }
  op.copy = small ? host_->blocks()->take(draft.size)
                  : host_->blocks()->take(draft.size, std::move(charge));
  if (!op.copy) {
    return Error(Errc::no_memory, Outcome::not_delivered);
  }
  op.payload = op.copy->bytes();
  if (!place) {
    write_payload(draft, op.copy->bytes().data());
    return {};
  }
  place.use->staged_bytes += draft.size;
  const Status copied =
      copy_and_wait(place.device, {op.copy->bytes().data(), draft.bytes.data(), draft.size});
  return copied ? copied : copied.error().with(Outcome::not_delivered);
}

Result<OperationId> SessionCore::submit(Transfer::Direction direction,
                                        std::span<const Range> ranges, TransferOptions& options,
                                        const std::shared_ptr<Loan>& loan) {
  if (admission_.load(std::memory_order_relaxed) > Admission::no_calls) {
    return refusal();
  }
  const Notification notify = options.notify.value_or(Notification{});
  if (ranges.size() > Segments::max_ranges || notify.payload.size() > small_message_size) {
    return railyard::fail(Errc::too_large,
                          "a transfer can have {} ranges and a notification of {} bytes; split it",
                          Segments::max_ranges, small_message_size)
        .with(Outcome::not_delivered);
  }
  const std::size_t list_size = Segments::storage_for(ranges.size());
  const bool long_list = list_size > small_message_size;
  Unsent unsent(*this, false, &options.on_done, nullptr, &options.precondition);
  Op* const op = unsent.op();
  Charge charge = op != nullptr && long_list ? send_account_->try_charge(list_size) : Charge();
  if (op == nullptr || (long_list && !charge)) {
    return try_again(long_list ? list_size : 0);
  }
  BlockPtr list = long_list ? host_->blocks()->take(list_size, std::move(charge))
                            : host_->blocks()->take(list_size);
  if (!list) {
    return Error(Errc::no_memory, Outcome::not_delivered);
  }

  Transfer& transfer = op->transfer.emplace();
  transfer.direction = direction;
  transfer.notifies = options.notify.has_value();
  const Draft notification{.handler = notify.handler,
                           .size = notify.payload.size(),
                           .bytes = notify.payload,
                           .on_done = &options.on_done};
  const Rights needed = direction == Transfer::Direction::put ? Rights::write : Rights::read;
  Status ready = transfer.segments.assign(ranges, needed, host_->memory(), std::move(list));
  if (ready) {
    const Result<DevicePlace> place = locate(notify.payload);
    ready = place ? keep_payload(notification, *place, *op) : place.error();
  }
  if (!ready) {
    return ready.error().with(Outcome::not_delivered);
  }
  op->record = record_of(notification);
  op->deadline = options.deadline;
  op->loan = loan;
  return hand_over(unsent);
}

Result<Op*> SessionCore::start_own_put(const Range& range, Completion on_done) {
  BlockPtr list = host_->blocks()->take(Segments::storage_for(1));
  Op* const op = list ? host_->ops().make(*this, Caller::owner) : nullptr;
  if (op == nullptr) {
    return railyard::fail(Errc::no_memory,
                          "the worker has too many operations; raise `max-operations`");
  }
  const Status ready = op->transfer.emplace().segments.assign({&range, 1}, Rights::write,
                                                              host_->memory(), std::move(list));
  if (!ready) {
    host_->ops().destroy(*op, Caller::owner);
    return ready.error();
  }
  op->on_done = std::move(on_done);
  load_.add(1, Caller::owner);
  admit(*op);
  return op;
}

Result<OperationId> SessionCore::hand_over(Unsent& unsent) {
  Op& op = unsent.release();
  const OperationId id = op.id;
  if (unsent.caller() == Caller::owner) {
    // Behind a queue, or inside a poll, the next service does it for less.
    const bool at_once = direct_ && !host_->polling() && !sender_.has_queue();
    admit(op);
    if (at_once) {
      std::ignore = pump();  // `admit` has asked for a service, which does the rest
      link_.flush();
    }
    return id;
  }
  add_reference();
  if (host_->loop().mailbox().send(op)) {
    return id;
  }
  drop_reference();
  unsent.take_back(op);
  return Error(Errc::shut_down, Outcome::not_delivered);
}

void Op::deliver() {
  SessionCore& core = session;
  core.admit(*this);
  core.drop_reference();
}

void SessionCore::refuse_call(std::uint64_t call, Errc reason) {
  // This fails only if the session is over, and then the caller hears of that instead.
  std::ignore = submit(
      {.type = wire::RecordType::reply, .call = call, .status = static_cast<std::uint8_t>(reason)});
}

void SessionCore::cancel(OperationId id) {
  const auto end_it = [id](SessionCore& self) {
    Op* const op = self.host_->ops().find(id, self);
    if (op != nullptr) {
      op->cancelled = true;
      self.fail(*op, Errc::cancelled);
    }
    return op != nullptr;
  };
  // By mail if need be: another thread may have submitted it, and it may be in the mailbox still.
  if (!host_->owner().is_caller() || !end_it(*this)) {
    host_->loop().mailbox().post([self = SessionRef(*this), end_it] { end_it(*self); });
  }
}

/// A session may have as many operations as it leaves free, so stuck ones cannot use up the pool.
bool SessionCore::has_room(std::int64_t depth) const {
  return load_.get() < std::min(depth, host_->ops().free_count());
}

Error SessionCore::refusal() const {
  const std::lock_guard lock(mutex_);
  if (!reason_ && admission_ == Admission::no_calls) {
    return peer_is_draining();
  }
  return reason_.value_or(Errc::closed).with(Outcome::not_delivered);
}

Error SessionCore::try_again(std::size_t bytes) {
  wanted_bytes_.store(bytes, std::memory_order_relaxed);
  if (wants_writable_.load(std::memory_order_relaxed) || wants_writable_.exchange(true)) {
    return Errc::try_again;
  }
  // The worker may have made room already, and have nothing left to remind it.
  add_reference();
  if (!host_->loop().mailbox().send(nudge_)) {
    drop_reference();
  }
  return Errc::try_again;
}

void SessionCore::Nudge::deliver() {
  session.schedule();
  session.drop_reference();
}

std::optional<pmd::RemoteMemory> SessionCore::lend(Op& op, Bytes bytes) {
  // Exposed for reading only.
  const MutableBytes lent(const_cast<std::byte*>(bytes.data()), bytes.size());
  const Path& path = *link_.paths().primary();
  const auto memory = path.outlet->expose({.bytes = lent, .group = lent_buffers_group});
  op.exposed = op.exposed || memory.has_value();
  if (memory && op.loan) {
    op.loan->share_with(path.gate);
  }
  return memory;
}

}  // namespace railyard
