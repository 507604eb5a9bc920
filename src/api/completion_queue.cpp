// The public `CompletionQueue`.

#include <sys/eventfd.h>

#include "base/access.hpp"
#include "base/errors.hpp"
#include "base/fork.hpp"
#include "worker/queue_core.hpp"
#include "worker/wait.hpp"

namespace railyard {
namespace {

using QueueEntry = CompletionQueue::Entry;

/// What a queue's handles share. Its callbacks hold only the core, so that entries, which hold
/// sessions and through them the callbacks, do not keep each other alive.
struct OpenQueue : Immovable {
  explicit OpenQueue(QueueCore& opened) : core(opened) {}
  ~OpenQueue() {
    if (in_forked_child()) {
      core->add_reference();  // Another of the parent's threads may have held its lock.
    } else {
      core->close();
    }
  }

  Ref<QueueCore> core;
};

/// What the copies of a `CompletionQueue::Handler` share.
struct QueueFeed {
  Ref<QueueCore> core;
  std::uint64_t context;
};

QueueCore& core_of(const CompletionQueue& queue) { return *Access::shared<OpenQueue>(queue).core; }

/// It throws if it cannot, which is how a handler tells the sender that it has failed.
void enqueue(const QueueFeed& feed, QueueEntry::Kind kind, const Message& message,
             Responder responder) {
  QueueEntry entry{.kind = kind,
                   .context = feed.context,
                   .session = message.session(),
                   .payload = message.retain().value(),
                   .responder = std::move(responder)};
  if (!feed.core->add_message(entry)) {
    throw BadResultAccess(fail(
        Errc::closed, "the handler's completion queue is gone; keep it, or set another handler"));
  }
}

QueueEntry entry_for(QueueEntry::Kind kind, const Status& status, const Envelope& envelope) {
  return {.kind = kind,
          .status = status,
          .session = envelope.session,
          .value = envelope.data,
          .tag = envelope.tag,
          .size = envelope.size,
          .source = envelope.source};
}

}  // namespace

Result<CompletionQueue> CompletionQueue::create(std::size_t capacity) {
  if (capacity == 0) {
    return fail(Errc::invalid_argument, "a completion queue needs a capacity of at least 1");
  }
  if (in_forked_child()) {
    return forked_child_error();
  }
  Fd event(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!event) {
    return system_error("create a completion queue's descriptor");
  }
  return Access::share<CompletionQueue>(
      std::make_shared<OpenQueue>(*new QueueCore(capacity, std::move(event))));
}

Result<CompletionQueue::Slot> CompletionQueue::reserve(std::uint64_t context) const {
  QueueCore& core = core_of(*this);
  if (in_forked_child() || !core.reserve()) {
    return in_forked_child() ? forked_child_error() : Error(Errc::try_again);
  }
  core.add_reference();
  return Access::make<Slot>(&core, context);
}

CompletionQueue::Handler CompletionQueue::handler(std::uint64_t context) const {
  return Access::share<Handler>(
      std::make_shared<QueueFeed>(QueueFeed{Ref<QueueCore>(core_of(*this)), context}));
}

std::size_t CompletionQueue::take(std::span<Entry> entries) const {
  return in_forked_child() ? 0 : core_of(*this).take(entries);
}

Status CompletionQueue::wait(Deadline deadline) const {
  if (in_forked_child() || WorkerCore::in_callback()) {
    return in_forked_child() ? forked_child_error() : Error(Errc::would_deadlock);
  }
  QueueCore& core = core_of(*this);
  Wait workers;
  while (core.empty()) {
    if (workers.has_workers()) {
      workers.pause();
    } else {
      core.sleep_while_empty(deadline);
    }
    if (core.empty() && Clock::now() >= deadline) {
      return Error(Errc::timed_out);
    }
  }
  return {};
}

int CompletionQueue::fd() const { return in_forked_child() ? -1 : core_of(*this).watch(); }

CompletionQueue::Slot& CompletionQueue::Slot::operator=(Slot&& other) noexcept {
  Slot old(std::move(other));
  std::swap(core_, old.core_);
  std::swap(context_, old.context_);
  return *this;
}

CompletionQueue::Slot::~Slot() {
  if (core_ != nullptr && !in_forked_child()) {
    core_->unreserve();
    core_->drop_reference();
  }
}

void CompletionQueue::Slot::fill(Entry entry) {
  if (core_ != nullptr && !in_forked_child()) {
    // Whoever takes the entry may destroy this slot.
    QueueCore* const core = std::exchange(core_, nullptr);
    entry.context = context_;
    core->fill(entry);
    core->drop_reference();
  }
}

void CompletionQueue::Slot::operator()(const Status& status) { fill({.status = status}); }

void CompletionQueue::Slot::operator()(const Result<Message>& reply) {
  Result<Payload> payload = reply.and_then(&Message::retain);
  if (payload) {
    fill({.kind = Entry::Kind::reply, .session = reply->session(), .payload = *std::move(payload)});
  } else {
    const Error& error = payload.error();
    fill({.kind = Entry::Kind::reply, .status = reply ? error.with(Outcome::delivered) : error});
  }
}

void CompletionQueue::Slot::operator()(const Result<std::uint64_t>& old_value) {
  fill({.kind = Entry::Kind::atomic,
        .status = old_value ? Status() : old_value.error(),
        .value = old_value.value_or(0U)});
}

void CompletionQueue::Slot::operator()(const Status& status, const Envelope& envelope) {
  fill(entry_for(Entry::Kind::receive, status, envelope));
}

void CompletionQueue::Slot::operator()(Result<ClaimedMessage> claimed) {
  if (!claimed) {
    fill({.kind = Entry::Kind::claim, .status = claimed.error()});
    return;
  }
  Entry entry = entry_for(Entry::Kind::claim, {}, claimed->envelope());
  entry.claimed = *std::move(claimed);
  fill(std::move(entry));
}

void CompletionQueue::Handler::operator()(const Message& message) const {
  enqueue(Access::shared<QueueFeed>(*this), Entry::Kind::message, message, {});
}

void CompletionQueue::Handler::operator()(const Message& request, Responder responder) const {
  enqueue(Access::shared<QueueFeed>(*this), Entry::Kind::call, request, std::move(responder));
}

void CompletionQueue::Handler::operator()(const Session& session, SessionEvent event) const {
  const QueueFeed& feed = Access::shared<QueueFeed>(*this);
  Entry entry{.kind = Entry::Kind::session,
              .event = event,
              .context = feed.context,
              .status = event == SessionEvent::down ? session.status() : Status(),
              .session = session};
  feed.core->add_event(entry);
}

}  // namespace railyard
