// Events, and the queues and batches that they come in.

#include "c_api/events.hpp"

#include <vector>

namespace railyard::c {
namespace {

using Entry = CompletionQueue::Entry;

static_assert(RY_EVENT_CALL == static_cast<int>(Entry::Kind::call) &&
              RY_EVENT_DOWN == RY_EVENT_UP + static_cast<int>(SessionEvent::down));

/// An event, and where the functions that take one find what it stands for.
struct Event : ry_event {
  Event(int its_kind, void* its_context) : ry_event{} {
    struct_size = sizeof(ry_event);
    kind = its_kind;
    context = its_context;
  }

  template <class T>
  void set_result(const Result<T>& result) {
    if (!result) {
      status = static_cast<ry_status>(result.error().code());
      error = handle_to(result.error());
    }
  }
  void set_bytes(const Session& from, Bytes bytes) {
    session = lend<ry_session>(from);
    data = bytes.data();
    size = bytes.size();
  }
  void set_message(const Message& lent) {
    set_bytes(lent.session(), lent.payload());
    message = &lent;
  }
  /// Takes an `Envelope`, or the same fields of an `Entry`.
  void set_envelope(const auto& envelope, std::uint64_t its_value) {
    session = lend<ry_session>(envelope.session);
    size = envelope.size;
    value = its_value;
    tag = envelope.tag;
    source = envelope.source.value_or(0);
    has_source = envelope.source.has_value();
  }

  const Message* message = nullptr;  ///< in a callback
  Payload* payload = nullptr;        ///< in a batch
  Status* verdict = nullptr;
};

const Event& event_of(const ry_event* event) { return *static_cast<const Event*>(require(event)); }

Event event_for(Entry& entry) {
  const int kind = entry.kind == Entry::Kind::session ? RY_EVENT_UP + static_cast<int>(entry.event)
                                                      : static_cast<int>(entry.kind);
  Event event(kind, reinterpret_cast<void*>(entry.context));
  event.set_result(entry.status);
  event.set_envelope(entry, entry.value);
  if (entry.payload) {
    event.set_bytes(entry.session, entry.payload.bytes());
    event.payload = &entry.payload;
  }
  event.responder = entry.responder ? handle_to<ry_responder>(entry.responder) : nullptr;
  event.claim = entry.claimed ? handle_to<ry_claim>(entry.claimed) : nullptr;
  return event;
}

struct Batch {
  void clear() {
    for (Entry& entry : std::span(entries).first(events.size())) {
      entry = {};
    }
    events.clear();
  }

  std::vector<Entry> entries;
  /// One for each entry in use. Its capacity is reserved, so the events never move.
  std::vector<Event> events;
};

/// Moves a lent responder or claim into one of the caller's own.
template <class C>
ry_status keep(C* ry_event::* field, const ry_event* event, C** kept) {
  return guard_into(kept, [&] {
    C* const lent = require(event)->*field;
    if (lent == nullptr || !*pointer_to(lent)) {
      refuse("the event has no responder or claim to keep; keep it once, and before you use it");
    }
    return std::move(*pointer_to(lent));
  });
}

}  // namespace

void Callback::operator()(const Status& status) const {
  Event event(RY_EVENT_DONE, context);
  event.set_result(status);
  function(&event);
}

void Callback::operator()(const Result<Message>& reply) const {
  Event event(RY_EVENT_REPLY, context);
  event.set_result(reply);
  if (reply) {
    event.set_message(*reply);
  }
  function(&event);
}

void Callback::operator()(const Result<std::uint64_t>& old_value) const {
  Event event(RY_EVENT_ATOMIC, context);
  event.set_result(old_value);
  event.value = old_value.value_or(0U);
  function(&event);
}

void Callback::operator()(const Status& status, const Envelope& envelope) const {
  Event event(RY_EVENT_RECEIVE, context);
  event.set_result(status);
  event.set_envelope(envelope, envelope.data);
  function(&event);
}

void Callback::operator()(Result<ClaimedMessage> claimed) const {
  Event event(RY_EVENT_CLAIM, context);
  event.set_result(claimed);
  // The copy keeps the session, in case the callback is done with the claim before the event.
  const Envelope envelope = claimed ? claimed->envelope() : Envelope();
  event.set_envelope(envelope, envelope.data);
  event.claim = claimed ? handle_to<ry_claim>(*claimed) : nullptr;
  function(&event);
}

void Callback::operator()(const Message& message) const {
  Event event(RY_EVENT_MESSAGE, context);
  event.set_message(message);
  function(&event);
}

void Callback::operator()(const Message& request, Responder responder) const {
  Event event(RY_EVENT_CALL, context);
  event.set_message(request);
  event.responder = handle_to<ry_responder>(responder);
  function(&event);
}

void Callback::operator()(const Session& session, SessionEvent what) const {
  Event event(RY_EVENT_UP + static_cast<int>(what), context);
  const Status status = what == SessionEvent::down ? session.status() : Status();
  event.set_result(status);
  event.session = lend<ry_session>(session);
  function(&event);
}

Status Callback::operator()(const Session& session, Bytes greeting) const {
  Status verdict;
  Event event(RY_EVENT_ACCEPT, context);
  event.set_bytes(session, greeting);
  event.verdict = &verdict;
  function(&event);
  return verdict;
}

template <>
struct Counterpart<ry_batch> {
  using Type = Batch;
};

}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_status ry_event_keep_payload(const ry_event* event, ry_payload** payload) {
  return guard_into(payload, [&]() -> Result<Payload> {
    const Event& lent = event_of(event);
    if (lent.message != nullptr) {
      return lent.message->retain();
    }
    if (lent.payload == nullptr || !*lent.payload) {
      refuse("the event has no payload to keep; keep that of a message, call or reply, and once");
    }
    return std::move(*lent.payload);
  });
}

ry_status ry_event_keep_responder(const ry_event* event, ry_responder** responder) {
  return keep(&ry_event::responder, event, responder);
}

ry_status ry_event_keep_claim(const ry_event* event, ry_claim** claim) {
  return keep(&ry_event::claim, event, claim);
}

ry_status ry_event_reject(const ry_event* event, const char* reason) {
  return guard([&] {
    Status* const verdict = event_of(event).verdict;
    if (verdict == nullptr) {
      refuse("only the event of an accept handler can be rejected");
    }
    *verdict = Error(Errc::rejected);  // It stands even if there is no memory for the reason.
    *verdict = Error(Errc::rejected, std::string(text_or_empty(reason)));
  });
}

const void* ry_payload_data(const ry_payload* payload) { return borrow(payload)->bytes().data(); }
size_t ry_payload_size(const ry_payload* payload) { return borrow(payload)->bytes().size(); }
void ry_payload_destroy(ry_payload* payload) { drop(payload); }

ry_status ry_queue_create(size_t capacity, ry_queue** queue) {
  return guard_into(queue, [&] {
    return CompletionQueue::create(capacity != 0 ? capacity : CompletionQueue::default_capacity);
  });
}

void ry_queue_release(ry_queue* queue) { drop(queue); }

const ry_event* ry_queue_take(ry_queue* queue, ry_batch* batch) {
  return guard_or<const ry_event*>(nullptr, [&] {
    object(batch).clear();
    auto& [entries, events] = object(batch);
    for (Entry& entry : std::span(entries).first(borrow(queue)->take(entries))) {
      events.push_back(event_for(entry));
      if (events.size() > 1) {
        events[events.size() - 2].next = &events.back();
      }
    }
    return events.empty() ? nullptr : events.data();
  });
}

ry_status ry_queue_wait(ry_queue* queue, ry_deadline deadline) {
  return guard([&] { return borrow(queue)->wait(deadline_of(deadline)); });
}

int ry_queue_fd(ry_queue* queue) {
  return guard_or(-1, [&] { return borrow(queue)->fd(); });
}

ry_status ry_queue_post(ry_queue* queue, void* context) {
  return guard([&] {
    return borrow(queue)->reserve(queue_context(context)).transform([](CompletionQueue::Slot slot) {
      slot.fill({});
    });
  });
}

ry_status ry_batch_create(size_t capacity, ry_batch** batch) {
  return guard_into(batch, [&] {
    if (capacity == 0 || capacity > CompletionQueue::default_capacity) {
      refuse("a batch holds from 1 to 65,536 events; choose a capacity in that range");
    }
    Batch made{std::vector<Entry>(capacity), {}};
    made.events.reserve(capacity);
    return made;
  });
}

void ry_batch_clear(ry_batch* batch) {
  if (batch != nullptr) {
    pointer_to(batch)->clear();
  }
}

void ry_batch_destroy(ry_batch* batch) { delete pointer_to(batch); }

}  // extern "C"
