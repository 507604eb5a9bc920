#include "operations/operations.hpp"

#include "base/errors.hpp"
#include "gpudirect/asking.hpp"

namespace railyard {
namespace {

Asking::Devices devices_of(const Op& op) {
  Asking::Devices devices;
  const auto add = [&](const RegionCore* region) {
    if (region != nullptr && region->place()) {
      devices.insert(region->place().device->name);
    }
  };
  add(Access::core(op.on_device));
  for (const Segment& segment : op.transfer ? op.transfer->segments.all() : std::span<Segment>()) {
    add(segment.region);
  }
  return devices;
}

}  // namespace

Error peer_is_draining() {
  return fail(Errc::closed,
              "the peer is shutting down, and takes no new work; use another, or connect again "
              "when it is back")
      .with(Outcome::not_delivered);
}

Operations::Operations(Stream& stream, OpPool& pool, OpRouter& router)
    : stream_(stream),
      worker_(stream.worker()),
      pool_(pool),
      router_(router),
      send_account_(std::make_shared<Account>(worker_.blocks(), worker_.blocks()->sending)) {}

void Operations::Discard::operator()(Op* op) const {
  Operations& table = *op->table;
  const Caller caller = table.worker_.owner().caller();
  if (op->in_backlog) {
    --table.backlog_;
  } else {
    table.load_.add(-1, caller);
  }
  table.pool_.destroy(*op, caller);
}

Operations::NewOp Operations::make_tagged() {
  if (backlog_.load(std::memory_order_relaxed) != 0 || !has_room()) {
    return make_for_backlog();
  }
  load_.add(1, worker_.owner().caller());
  return NewOp(&pool_.make_extra(*this));
}

Admission Operations::restrict_to(Admission admission) {
  Admission was = admission_;
  while (was < admission && !admission_.compare_exchange_weak(was, admission)) {
  }
  return was;
}

bool Operations::set_reason(const Error& reason) {
  const std::lock_guard lock(mutex_);
  admission_ = Admission::none;
  const bool first = reason_.has_value();
  if (first) {
    reason_ = reason;
  }
  return first;
}

Status Operations::status() const {
  const std::lock_guard lock(mutex_);
  return reason_;
}

Error Operations::refusal() const {
  const Status reason = status();
  if (reason && admission_ == Admission::no_calls) {
    return peer_is_draining();
  }
  return (reason ? Error(Errc::closed) : reason.error()).with(Outcome::not_delivered);
}

Status Operations::borrow_from_device(Op& op, const DevicePlace& place) {
  auto region = RegionCore::borrow(worker_.shared_memory(), op.payload, place);
  if (!region) {
    return region.error();
  }
  op.on_device = std::move(*region);
  return {};
}

Status Operations::keep_payload(Op& op, const SendRequest& request, const DevicePlace& place) {
  const bool small = request.size <= small_message_size;
  const bool borrows = !small || (request.is_held_back() && !op.transfer);
  if (borrows && request.fill == nullptr && request.has_callback()) {
    op.payload = request.bytes;
    return place ? borrow_from_device(op, place) : Status();
  }
  if (request.size == 0) {
    return {};
  }
  const bool prepaid = request.charge != nullptr && *request.charge;
  Charge own = small || prepaid ? Charge() : send_account_->try_charge(request.size);
  Charge& charge = prepaid ? *request.charge : own;
  if (!small && !charge && !has_backlog()) {
    return try_again(request.size);
  }
  op.copy = small ? worker_.blocks()->take(request.size)
                  : worker_.blocks()->take(request.size, std::move(charge));
  if (!op.copy) {
    return Error(Errc::no_memory);
  }
  const MutableBytes copy = op.copy->bytes();
  op.payload = copy;
  if (place) {
    place.use->staged_bytes += request.size;
    return copy_and_wait(place.device, {copy.data(), request.bytes.data(), request.size});
  }
  if (request.fill != nullptr) {
    (*request.fill)(copy);
  } else {
    copy_bytes(copy.data(), request.bytes);
  }
  return {};
}

Result<OperationId> Operations::submit(NewOp op, const SendRequest& request,
                                       const DevicePlace& place) {
  if (const Status kept = keep_payload(*op, request, place); !kept) {
    return kept.try_again() ? kept.error() : kept.error().with(Outcome::not_delivered);
  }
  const OperationId id = op->id;
  op->record = request.record();
  if (request.token != nullptr) {
    op->token = *request.token;
  }
  take_callbacks(*op, request);
  if (worker_.owner().is_caller()) {
    admit(*op.release());
    if (!worker_.polling() && worker_.owner().may_transmit()) {
      router_.kick();
    }
    return id;
  }
  if (mail(*op)) {
    std::ignore = op.release();  // The worker has it.
    return id;
  }
  const auto give_back = [](auto* to, auto& callback) {
    if (callback) {
      *to = std::move(callback);
    }
  };
  give_back(request.on_done, op->on_done);
  give_back(request.on_reply, op->on_reply);
  give_back(request.precondition, op->precondition);
  return Error(Errc::shut_down, Outcome::not_delivered);
}

Result<OperationId> Operations::submit(Transfer::Direction direction, const Ranges& ranges,
                                       TransferOptions& options,
                                       const std::shared_ptr<AccessToken>& token) {
  if (!admits(Admission::no_calls)) {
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
  NewOp op = make_or_queue();
  Charge charge = op && long_list ? send_account_->try_charge(list_size) : Charge();
  if (!op || (long_list && !charge && !has_backlog())) {
    return try_again(long_list ? list_size : 0);
  }
  BlockPtr list = long_list ? worker_.blocks()->take(list_size, std::move(charge))
                            : worker_.blocks()->take(list_size);
  if (!list) {
    return Error(Errc::no_memory, Outcome::not_delivered);
  }
  Transfer& transfer = op->transfer.emplace();
  transfer.direction = direction;
  transfer.notifies = options.notify.has_value();
  const Rights needed = direction == Transfer::Direction::put ? Rights::write : Rights::read;
  const Status checked =
      transfer.segments.assign(ranges, needed, worker_.memory(), std::move(list));
  const Result<DevicePlace> place = checked ? worker_.locate(notify.payload) : checked.error();
  if (!place) {
    return place.error().with(Outcome::not_delivered);
  }
  return submit(std::move(op),
                {.handler = notify.handler,
                 .size = notify.payload.size(),
                 .bytes = notify.payload,
                 .on_done = &options.on_done,
                 .precondition = &options.precondition,
                 .deadline = options.deadline,
                 .token = &token},
                *place);
}

Result<Op*> Operations::start_own(Transfer::Direction direction, const Range& range,
                                  Completion on_done) {
  BlockPtr list = worker_.blocks()->take(Segments::storage_for(1));
  NewOp op = make(true);
  if (!list || op->id == OperationId::none) {
    return railyard::fail(Errc::no_memory,
                          "the worker has too many operations; raise `max-operations`");
  }
  op->transfer.emplace().direction = direction;
  const Rights needed = direction == Transfer::Direction::put ? Rights::write : Rights::read;
  const Status checked = op->transfer->segments.assign(std::span(&range, 1), needed,
                                                       worker_.memory(), std::move(list));
  if (!checked) {
    return checked.error();
  }
  op->on_done = std::move(on_done);
  enter(*op);
  if (has_waiting()) {
    op->serial = waiting_.front()->serial - 1;  // The flushes that it passes will wait for it.
  }
  start(*op);
  return op.release();
}

/// The mail keeps the session alive until it is delivered.
bool Operations::mail(Mail& mail) {
  stream_.listener().add_reference();
  if (worker_.loop().mailbox().send(mail)) {
    return true;
  }
  stream_.listener().drop_reference();
  return false;
}

Error Operations::try_again(std::size_t bytes) {
  wanted_bytes_.store(bytes, std::memory_order_relaxed);
  if (!owes_writable() && !owes_writable_.exchange(true)) {
    mail(nudge_);
  }
  return Errc::try_again;
}

void Operations::Nudge::deliver() {
  stream.schedule();
  stream.listener().drop_reference();
}

bool Operations::take_writable() {
  // Waiting for half the depth gives the application room for more than one operation.
  // With a backlog the budget refuses nothing, and a tagged offer's copy may hold it for ever.
  const bool writable =
      has_room((worker_.settings().queue_depth + 1) / 2) &&
      (has_backlog() || send_account_->has_room(wanted_bytes_.load(std::memory_order_relaxed)));
  return writable && owes_writable_.exchange(false);
}

void Operations::cancel(OperationId id) {
  const auto end_it = [this, id] {
    Op* const op = find(id);
    if (op != nullptr) {
      op->cancelled = true;
      fail(*op, Errc::cancelled);
    }
    return op != nullptr;
  };
  // Another thread may have submitted the operation, and it may be in the mailbox still.
  if (!worker_.owner().is_caller() || !end_it()) {
    worker_.loop().mailbox().post([session = Ref<>(stream_.listener()), end_it] { end_it(); });
  }
}

void Operations::admit(Op& op) {
  // Replies pass, or two peers whose calls fill their queues would wait for each other.
  if (op.in_backlog || (has_waiting() && op.record.type != wire::RecordType::reply)) [[unlikely]] {
    join_backlog(op);
    return;
  }
  if (wire::has_tag(op.record.type)) {
    pool_.make_findable(op);
  }
  enter(op);
  start(op);
}

void Operations::start(Op& op) {
  worker_.note_activity();
  if (shut_) [[unlikely]] {
    op.stage = Stage::ended;
    op.error = refusal();
    run_callback(op);
    return;
  }
  stream_.schedule();
  if (op.precondition) {
    held_back_.push_back(op);
  }
  const OperationId id = op.id;
  const bool has_token = op.token != nullptr;
  router_.start(op);
  if (Op* const lent = has_token ? find(id) : nullptr) [[unlikely]] {
    if (!lent->token->begin()) {
      fail(op, op.loss());
    } else if (!op.transfer && op.payload.size() <= small_message_size) {
      op.token.reset();  // It has a copy of its payload.
    }
  }
}

OperationId Operations::complete_later(Completion& on_done) {
  Op& op = enter(make(true), {.on_done = &on_done});
  complete(op);
  return op.id;
}

/// Asks a few preconditions in each poll, in turn, to keep the poll short.
void Operations::ask_preconditions() {
  constexpr unsigned most_in_a_poll = 16;
  if (!held_back_.empty()) {
    stream_.poll_again();
  }
  List<Op, HeldBack> due;
  for (unsigned count = 0; count < most_in_a_poll && !held_back_.empty(); ++count) {
    due.push_back(*held_back_.front());
  }
  while (Op* const op = due.front()) {
    // A precondition is the application's code, and may end its own operation.
    Precondition asked = std::move(op->precondition);
    Status met = Error(Errc::cancelled, "the operation's precondition threw");
    const Asking asking([&] { return due.front() == op ? devices_of(*op) : Asking::Devices(); });
    worker_.run([&] { met = asked(); });
    if (due.front() != op) {
      continue;
    }
    List<Op, HeldBack>::remove(*op);
    if (met.try_again()) {
      op->precondition = std::move(asked);
      held_back_.push_back(*op);
    } else if (!met) {
      fail(*op, met.error());
    } else if (op->transfer) {
      router_.resume(*op);
    }
  }
}

bool Operations::may_touch(Op& op, std::optional<KeyTable::Reader>& guard) {
  if (!op.token) [[likely]] {
    return true;
  }
  guard.emplace(*worker_.memory().keys, worker_.index());
  if (op.token->valid()) {
    return true;
  }
  fail(op, op.loss());
  return false;
}

void Operations::on_deadline(Op& op) {
  const OperationId id = op.id;
  if (op.error) {
    router_.fence(op);
    return;
  }
  // An answer that has arrived beats its deadline. It may end the operation, which has no id if
  // it is a reply that found the pool empty.
  if (id != OperationId::none) {
    stream_.read_unread_header();
  }
  if (id == OperationId::none || find(id) != nullptr) {
    fail(op, Errc::timed_out);
  }
}

void Operations::fail(Op& op, const Error& reason) {
  if (op.error) {
    return;
  }
  op.error = reason.with(op.reached_peer ? Outcome::unknown : Outcome::not_delivered);
  if (op.in_backlog) {
    leave_backlog(op);
    stream_.schedule();
    complete(op);
    return;
  }
  List<Op, HeldBack>::remove(op);
  for (const auto& lane : stream_.lanes()) {
    if (op.exposed && lane->gate) {
      lane->gate->withdraw(mask_of(lent_buffers_group));
    }
  }
  stream_.schedule();
  router_.abandon(op);
}

void Operations::complete(Op& op) {
  op.stage = Stage::ended;
  op.timer.stop();
  List<Op, OnOffer>::remove(op);
  List<Op, HeldBack>::remove(op);
  stream_.ring().withdraw(op);
  if (op.on_done || op.on_reply) {
    ended_.push_back(op);
    stream_.schedule();
    return;
  }
  if (op.error && (op.record.type == wire::RecordType::message || wire::has_tag(op.record.type)) &&
      !op.cancelled) [[unlikely]] {
    note_missed(op.serial, railyard::fail(op.error->code(), "an earlier operation failed: {}",
                                          op.error->detail())
                               .with(Outcome::unknown));
  }
  destroy(op);
}

void Operations::note_missed(std::uint64_t serial, const Error& reason) {
  if (!missed_) {
    missed_ = {reason, serial, serial};
  }
  missed_->first = std::min(missed_->first, serial);
  missed_->last = std::max(missed_->last, serial);
}

void Operations::report_missed(Op& flush) {
  if (!missed_ || flush.serial < missed_->first) {
    return;
  }
  flush.error = flush.error.value_or(missed_->error);
  missed_->first = flush.serial;
  if (flush.serial > missed_->last) {
    missed_.reset();
  }
}

/// The operation goes first, so that its callback finds room for the next.
void Operations::run_callback(Op& op) {
  const Completion on_done = std::move(op.on_done);
  const ReplyHandler on_reply = std::move(op.on_reply);
  const Status status = op.error ? Status(*op.error) : Status();
  destroy(op);
  if (on_done) {
    worker_.run([&] { on_done(status); });
  } else if (on_reply) {
    worker_.run([&] { on_reply(status.error()); });
  }
}

void Operations::run_callbacks() {
  // Only operations that have ended by now are due, since a callback may start and end another.
  List<Op> due;
  due.take_all(ended_);
  while (Op* const op = due.front()) {
    run_callback(*op);
  }
}

}  // namespace railyard
