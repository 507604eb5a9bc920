#include "messages/receives.hpp"

#include <algorithm>

#include "base/access.hpp"
#include "base/errors.hpp"
#include "messages/tag_inbox.hpp"

namespace railyard {
namespace {

// An id is a place in its low half, and a count of that place's uses in its high half.
constexpr std::uint64_t one_use_of_a_receive = std::uint64_t{1} << 32U;
constexpr std::size_t most_own_free = 4096;

void note_match(Receive& receive, const TagHeader& header) {
  receive.matched = header;
  header.inbox->add_user();
}

void describe(const TagHeader& header, Envelope& envelope) {
  envelope.source = header.inbox->source().number;
  envelope.tag = header.tag;
  envelope.data = header.data;
  envelope.size = header.size;
}

[[gnu::noinline]] Error truncation_of(const Receive& receive) {
  return fail(Errc::truncated,
              "a message of {} bytes was cut to the {} of its receive; post a longer buffer, or "
              "probe for the size",
              receive.matched.size, receive.buffer.size())
      .with(Outcome::delivered);
}

}  // namespace

void Receive::deliver() {
  TagInbox* const inbox = from;
  table.admit(*this);
  if (inbox != nullptr) {
    inbox->listener().drop_reference();
  }
}

void Receive::on_timer() {
  if (stage == Stage::posted) {
    table.unpost(*this);
    table.fail(*this, Errc::timed_out);
  } else {
    matched.inbox->abandon(*this, Errc::timed_out);
  }
}

void Receives::Wakeup::deliver() {
  is_sent = false;
  table.run_callbacks();
}

Result<ReceiveId> Receives::submit(const ReceiveRequest& request) {
  if (const Receive* const posted = post_now(request)) {
    return posted->id;
  }
  bool on_device = false;
  if (!request.on_host && !request.buffer.empty() && !worker_.is_on_host(request.buffer))
      [[unlikely]] {
    const Result<DevicePlace> place = worker_.locate(request.buffer);
    if (!place) {
      return place.error().with(Outcome::not_delivered);
    }
    on_device = static_cast<bool>(*place);
  }
  const bool by_worker = worker_.owner().is_caller();
  if (by_worker && stopped_) [[unlikely]] {
    return Error(Errc::shut_down, Outcome::not_delivered);
  }
  Receive* const receive = make(by_worker);
  if (receive == nullptr) [[unlikely]] {
    return Error(Errc::too_large, "a worker can have 1,048,576 receives; wait for some to end")
        .with(Outcome::not_delivered);
  }
  receive->kind = request.kind;
  receive->filter = {request.tag, request.mask};
  receive->from = request.from;
  receive->source_number = request.source_number;
  receive->claim = request.claim;
  receive->buffer = request.buffer;
  receive->on_device = on_device;
  receive->deadline = request.deadline;
  if (request.kind == Receive::Kind::claim) {
    receive->on_claim = std::move(*request.on_claim);
  } else {
    receive->on_done = std::move(*request.on_done);
  }
  if (request.token != nullptr) {
    receive->token = *request.token;
  }
  if (!by_worker) {
    return mail(*receive, request);
  }
  admit(*receive);
  return receive->id;
}

inline Receive* Receives::make(bool by_worker) {
  if (!by_worker || own_free_ == nullptr) {
    return make_under_lock();
  }
  --own_free_count_;
  return std::exchange(own_free_, own_free_->next_free);
}

[[gnu::noinline]] Receive* Receives::make_under_lock() {
  const std::lock_guard lock(mutex_);
  if (shared_free_ != nullptr) {
    return std::exchange(shared_free_, shared_free_->next_free);
  }
  const auto id = static_cast<ReceiveId>(one_use_of_a_receive + all_.size());
  return all_.size() < most_receives ? &all_.emplace_back(*this, id) : nullptr;
}

/// The mail keeps the session that it names alive until it is delivered.
[[gnu::noinline]] Result<ReceiveId> Receives::mail(Receive& receive,
                                                   const ReceiveRequest& request) {
  const ReceiveId id = receive.id;
  if (request.from != nullptr) {
    request.from->listener().add_reference();
  }
  if (worker_.loop().mailbox().send(receive)) {
    return id;
  }
  if (request.from != nullptr) {
    request.from->listener().drop_reference();
  }
  if (request.kind == Receive::Kind::claim) {
    *request.on_claim = std::move(receive.on_claim);
  } else {
    *request.on_done = std::move(receive.on_done);
  }
  receive.token.reset();
  free_under_lock(receive);
  return Error(Errc::shut_down, Outcome::not_delivered);
}

void Receives::release(Receive& receive) {
  receive.token.reset();
  receive.status.emplace();
  receive.message.reset();
  TagInbox* const inbox = std::exchange(receive.matched.inbox, nullptr);
  recycle(receive);
  if (inbox != nullptr) {
    inbox->drop_user();
  }
}

/// The receive holds nothing but its handler.
inline void Receives::recycle(Receive& receive) {
  receive.stage = Receive::Stage::free;
  receive.on_done.reset();
  // The count of uses skips zero, which could make `ReceiveId::none`.
  const std::uint64_t next = static_cast<std::uint64_t>(receive.id) + one_use_of_a_receive;
  receive.id =
      static_cast<ReceiveId>(next < one_use_of_a_receive ? next + one_use_of_a_receive : next);
  if (own_free_count_ < most_own_free) [[likely]] {
    ++own_free_count_;
    receive.next_free = std::exchange(own_free_, &receive);
  } else {
    free_under_lock(receive);
  }
}

[[gnu::noinline]] void Receives::free_under_lock(Receive& receive) {
  const std::lock_guard lock(mutex_);
  receive.next_free = std::exchange(shared_free_, &receive);
}

/// Null if the id is stale, or its receive is in the mailbox still.
Receive* Receives::find(ReceiveId id) {
  const std::size_t place = static_cast<std::uint32_t>(id);
  const std::lock_guard lock(mutex_);
  Receive* const receive = place < all_.size() ? &all_[place] : nullptr;
  return receive != nullptr && receive->id == id && receive->stage != Receive::Stage::free
             ? receive
             : nullptr;
}

void Receives::cancel(ReceiveId id) {
  const auto end_it = [this, id] {
    Receive* const receive = find(id);
    if (receive != nullptr && receive->stage == Receive::Stage::posted) {
      unpost(*receive);
      fail(*receive, Errc::cancelled);
    }
    return receive != nullptr;
  };
  if (!worker_.owner().is_caller() || !end_it()) {
    worker_.loop().mailbox().post([end_it] { end_it(); });
  }
}

void Receives::discard(ReceiveId claim) {
  const auto drop_it = [this, claim] {
    if (Receive* const holder = find(claim)) {
      release(*holder);
    }
  };
  if (worker_.owner().is_caller()) {
    drop_it();
  } else {
    worker_.loop().mailbox().post(drop_it);
  }
}

inline void Receives::admit(Receive& receive) {
  if (receive.deadline != no_deadline) {
    worker_.loop().timers().start(receive.timer, receive.deadline);
  }
  if (receive.claim != ReceiveId::none) [[unlikely]] {
    admit_claimed(receive);
    return;
  }
  TagSource* const its_source = source_of(receive.from, receive.source_number);
  receive.filter.source = its_source;
  if (TagMatcher::Unexpected* const found = matcher_.find(receive.filter)) {
    on_found(receive, static_cast<KeptMessage&>(*found));
    return;
  }
  if (receive.from != nullptr && its_source->sessions == 0) [[unlikely]] {
    fail(receive, receive.from->reason_for_end());
    return;
  }
  post(receive, its_source);
  // Its timer would let it match whatever the next poll brings. It has still told held-back peers
  // that their tags are wanted.
  if (receive.kind != Receive::Kind::receive && receive.deadline <= worker_.loop().now())
      [[unlikely]] {
    receive.on_timer();
  }
}

[[gnu::noinline]] void Receives::admit_claimed(Receive& receive) {
  Receive& holder = *find(receive.claim);
  if (may_take(receive)) {
    take(receive, std::move(holder.message));
  }
  release(holder);
}

[[gnu::noinline]] void Receives::on_found(Receive& receive, KeptMessage& message) {
  if (receive.kind == Receive::Kind::probe) {
    note_match(receive, message.header());
    end(receive);
  } else if (may_take(receive)) {
    take(receive, extract(message));
  }
}

void Receives::watch_filters(TagInbox& inbox) { watchers_.push_back(inbox); }

/// Tells the sessions that wait to hear of such a receive.
[[gnu::noinline]] void Receives::announce(const TagMatcher::Filter& filter, TagSource* from) {
  while (from != nullptr && !from->dormant.empty()) {
    from->dormant.front()->wake();
  }
  for (TagInbox* next = watchers_.front(); next != nullptr;) {
    std::exchange(next, watchers_.next(*next))->on_posted(filter);
  }
}

TagSource& Receives::find_source(const TagInbox* session, std::optional<std::uint32_t> number) {
  return session != nullptr ? session->source() : source(*number);
}

[[gnu::noinline]] TagSource& Receives::source(std::uint32_t number) {
  TagSource& numbered = sources_[number];
  numbered.number = number;
  return numbered;
}

void Receives::on_message(const TagHeader& header, Bytes payload) {
  auto* const receive = static_cast<Receive*>(matcher_.find(header.tag, &header.inbox->source()));
  // Callbacks run in the order of the endings.
  if (receive == nullptr || receive->kind != Receive::Kind::receive || receive->on_device ||
      receive->token || payload.size() > receive->buffer.size() || !ended_.empty()) [[unlikely]] {
    on_other_message(header, payload);
    return;
  }
  unpost(*receive);
  copy_bytes(receive->buffer.data(), payload);
  run_callback(*receive, {}, header);
  recycle(*receive);
}

/// It takes a copy of the header, so that its caller's stays in registers.
[[gnu::noinline]] void Receives::on_other_message(TagHeader header, Bytes payload) {
  Receive* const receive = match(header);
  if (receive == nullptr || receive->kind == Receive::Kind::claim) {
    keep(receive, header, payload);
    return;
  }
  note_match(*receive, header);
  land(*receive, payload);
  if (ended_.empty()) {
    run_callback(*receive, receive->status, header);
    release(*receive);
  } else {
    end(*receive);
  }
}

[[gnu::noinline]] void Receives::keep(Receive* claim, const TagHeader& header, Bytes payload) {
  KeptMessagePtr message = header.inbox->keep(header, payload);
  if (message && claim != nullptr) {
    take(*claim, std::move(message));
  } else if (message) {
    matcher_.add(*message.release());
    header.inbox->on_unexpected();
  } else if (claim != nullptr) {
    fail(*claim, Errc::no_memory);
  }
}

KeptMessage* Receives::on_offer(KeptMessagePtr message) {
  if (Receive* const receive = match(message->header())) {
    take(*receive, std::move(message));
    return nullptr;
  }
  matcher_.add(*message);
  return message.release();
}

KeptMessagePtr Receives::extract(KeptMessage& message) {
  matcher_.remove(message);
  message.inbox->on_extracted(message);
  return KeptMessagePtr(&message);
}

/// Takes out the receive or claim that gets the message, and ends the probes that are ahead of it.
inline Receive* Receives::match(const TagHeader& header) {
  while (TagMatcher::Posted* const found = matcher_.find(header.tag, &header.inbox->source())) {
    auto& receive = static_cast<Receive&>(*found);
    unpost(receive);
    if (receive.kind == Receive::Kind::probe) [[unlikely]] {
      note_match(receive, header);
      end(receive);
    } else if (may_take(receive)) {
      return &receive;
    }
  }
  return nullptr;
}

inline void Receives::unpost(Receive& receive) {
  matcher_.remove(receive);
  List<Receive>::remove(receive);
}

/// A blocking call that has given up must not use up a message.
inline bool Receives::may_take(Receive& receive) {
  if (receive.token && !receive.token->begin()) [[unlikely]] {
    fail(receive, Errc::timed_out);
    return false;
  }
  return true;
}

[[gnu::noinline]] void Receives::take(Receive& receive, KeptMessagePtr message) {
  note_match(receive, message->header());
  if (receive.kind == Receive::Kind::claim) {
    receive.message = std::move(message);
    end(receive);
  } else if (message->offer) {
    receive.message = std::move(message);
    receive.stage = Receive::Stage::fetching;
    receive.matched.inbox->fetch(receive);
  } else {
    land(receive, message->bytes());
    end(receive);
  }
}

inline void Receives::land(Receive& receive, Bytes payload) {
  if (payload.size() > receive.buffer.size()) [[unlikely]] {
    payload = payload.first(receive.buffer.size());
    receive.status = truncation_of(receive);
  }
  if (!receive.on_device && !receive.token) [[likely]] {
    copy_bytes(receive.buffer.data(), payload);
  } else if (const Status copied = copy_with_care(receive, payload); !copied) {
    receive.status = copied.error().with(Outcome::unknown);
  }
}

/// The buffer is a device's, or another thread may take it back.
[[gnu::noinline]] Status Receives::copy_with_care(const Receive& receive, Bytes payload) {
  const Result<DevicePlace> place =
      receive.on_device ? worker_.locate(receive.buffer) : Result<DevicePlace>();
  if (!place) {
    return place.error();
  }
  const KeyTable::Reader guard = worker_.read_keys();
  if (receive.token && !receive.token->valid()) {
    return Error(Errc::timed_out);
  }
  if (!*place || payload.empty()) {
    copy_bytes(receive.buffer.data(), payload);
    return {};
  }
  place->use->staged_bytes += payload.size();
  return copy_and_wait(place->device, {receive.buffer.data(), payload.data(), payload.size()});
}

void Receives::on_fetched(Receive& receive, const Status& status) {
  receive.region = {};
  if (!status) {
    receive.status = status.error().with(Outcome::unknown);
    receive.message->failure = status.error().code();
  } else if (receive.matched.size > receive.buffer.size()) {
    receive.status = truncation_of(receive);
  }
  receive.message.reset();
  end(receive);
}

void Receives::fail_all(TagSource& directed_at, const Error& reason) {
  while (Receive* const receive = directed_at.directed.front()) {
    unpost(*receive);
    fail(*receive, reason);
  }
}

/// The receive has matched nothing.
[[gnu::noinline]] void Receives::fail(Receive& receive, const Error& reason) {
  receive.status = reason.with(Outcome::not_delivered);
  end(receive);
}

[[gnu::noinline]] void Receives::end(Receive& receive) {
  receive.stage = Receive::Stage::ended;
  receive.timer.stop();
  ended_.push_back(receive);
  if (!wakeup_.is_sent) {
    wakeup_.is_sent = worker_.loop().mailbox().send(wakeup_);
  }
}

void Receives::run_callbacks() {
  // Only receives that have ended by now are due, since a callback may start and end another.
  List<Receive> due;
  due.take_all(ended_);
  while (Receive* const receive = due.pop_front()) {
    worker_.note_activity();
    if (receive->kind == Receive::Kind::claim) {
      run_claim_handler(*receive);
    } else {
      run_callback(*receive, receive->status, receive->matched);
      release(*receive);
    }
  }
}

/// The envelope borrows the session, since counting a handle takes locked instructions.
inline void Receives::run_callback(Receive& receive, const Status& status,
                                   const TagHeader& header) {
  receive.stage = Receive::Stage::ended;
  receive.timer.stop();
  Envelope envelope;
  if (header.inbox != nullptr) [[likely]] {
    describe(header, envelope);
    Access::set_core(envelope.session, Access::core(header.inbox->session()));
  }
  worker_.run([&] { receive.on_done(status, envelope); });
  Access::set_core(envelope.session, nullptr);
}

void Receives::run_claim_handler(Receive& claim) {
  const ClaimHandler on_claim = std::move(claim.on_claim);
  if (!claim.status) {
    const Error error = claim.status.error();
    release(claim);
    worker_.run([&] { on_claim(error); });
    return;
  }
  claim.stage = Receive::Stage::claimed;
  Envelope envelope{.session = claim.matched.inbox->session()};
  describe(claim.matched, envelope);
  worker_.run([&] { on_claim(Access::make<ClaimedMessage>(std::move(envelope), claim.id)); });
}

void Receives::stop() {
  stopped_ = true;
  clear();
}

void Receives::clear() {
  const auto all_in = [this](Receive::Stage stage) {
    const std::lock_guard lock(mutex_);
    std::vector<Receive*> found;
    for (Receive& receive : all_) {
      if (receive.stage == stage) {
        found.push_back(&receive);
      }
    }
    return found;
  };
  std::vector<Receive*> posted = all_in(Receive::Stage::posted);
  matcher_.hash_newest();
  std::ranges::sort(posted, {}, &Receive::serial);
  for (Receive* const receive : posted) {
    unpost(*receive);
    fail(*receive, Errc::shut_down);
  }
  run_callbacks();
  for (Receive* const holder : all_in(Receive::Stage::claimed)) {
    release(*holder);
  }
  while (TagMatcher::Unexpected* const message = matcher_.find(TagMatcher::Filter{})) {
    extract(static_cast<KeptMessage&>(*message));
  }
}

}  // namespace railyard
