#include "sim/ledger.hpp"

#include <algorithm>

#include "base/access.hpp"
#include "session/session_core.hpp"

namespace railyard::sim {
namespace {

using Kind = Operation::Kind;

bool is_stale(const Operation& op) {
  return op.window != nullptr && op.window->incarnation != op.party->peer_incarnation;
}

bool was_not_delivered(const Operation& op) {
  return op.error && op.error->outcome() == Outcome::not_delivered;
}

std::size_t thread_of(const Operation& op) {
  return op.by_worker || op.party->process->takes_turns ? 0 : 1;
}

/// The messages among which this one keeps its place. Replies may pass a backlog.
std::deque<Operation*>& order_of(const Operation& op) {
  const bool passes = op.kind == Kind::reply && op.party->process->host().settings().backlog != 0;
  return op.party->in_order.at(thread_of(op) + (passes ? 2 : 0));
}

std::uint64_t failovers_around(const Operation& op) {
  return op.party->process->counters->failovers.get() +
         op.party->other->process->counters->failovers.get();
}

}  // namespace

Operation& Ledger::add(Kind kind, Party& party, bool by_worker) {
  return operations_.emplace_back(static_cast<HandlerId>(operations_.size()), kind, &party,
                                  by_worker);
}

Operation* Ledger::lender_of(const std::byte* address) {
  const auto found = std::ranges::find_if(operations_, [&](const Operation& op) {
    return op.accepted && !op.ended && address >= op.buffer.data() &&
           address < op.buffer.data() + op.buffer.size();
  });
  return found == operations_.end() ? nullptr : &*found;
}

void Ledger::on_accepted(Operation& op) {
  world_.trace("{} starts in session {}: {} bytes{}{}", op, op.party->number,
               op.is_transfer() ? op.buffer.size() : op.message.size(),
               op.by_worker ? "" : ", from another thread", op.watched ? "" : ", unwatched");
  world_.require(!op.ended, "promise 1: {} ended inside the call that started it", op);
  op.accepted = true;
  op.failovers_before = failovers_around(op);
  world_.count(Seen::backlogs, Access::core(op.party->session)->ops().has_waiting() ? 1 : 0);
  op.key_was_dead =
      op.window != nullptr && (op.window->state == Window::State::revoked || is_stale(op));
  if (!op.is_transfer()) {
    if (op.kind != Kind::flush && op.kind != Kind::atomic && op.has_handler) {
      order_of(op).push_back(&op);
    }
    return;
  }
  world_.trace("{} uses {} pages of window {}, from page {}", op, op.pages.size(),
               op.window->number, op.pages.front());
  for (const std::size_t index : op.pages) {
    op.window->pages[index].busy = true;
    if (op.kind == Kind::put) {
      op.window->pages[index].last_put = op.id;
    }
  }
}

void Ledger::on_refused(Operation& op, const Error& reason) {
  world_.trace("{} is refused: {}", op, reason.detail());
  op.error = reason.with(Outcome::not_delivered);
  if (reason.code() == Errc::try_again) {
    world_.count(Seen::try_agains);
    op.party->awaits_writable = true;
  } else {
    world_.require(op.party->safe_until != no_deadline, "{} was refused without cause: {}", op,
                   reason.detail());
  }
}

void Ledger::on_cancel(Operation& op) {
  world_.trace("{} is cancelled", op);
  op.cancelled = true;
  op.deadline = std::min(op.deadline, world_.now());
}

void Ledger::on_delivered(Operation& op, const Message& message) {
  world_.trace("{} is delivered", op);
  world_.record(op.id);
  const Party& receiver = *op.party->other;
  world_.require(message.session() == receiver.session && !receiver.down,
                 "promise 2: {} came outside its session", op);
  world_.require(!std::exchange(op.delivered, true), "promise 2: {} was delivered twice", op);
  world_.require(!was_not_delivered(op), "promise 1: {} came after \"not delivered\"", op);
  world_.require(same(message.payload(), op.message), "promises 2 and 4: {} is damaged", op);
  world_.require(op.kind != Kind::call || !receiver.draining, "{} ran during a shutdown", op);
  if (op.is_transfer()) {
    world_.count(Seen::notifications);
    check_landed(op);
  } else {
    world_.count(op.kind == Kind::call ? Seen::calls : Seen::messages);
    check_order(op);
  }
}

void Ledger::check_order(Operation& op) {
  auto& queue = order_of(op);
  for (; !queue.empty() && queue.front() != &op; queue.pop_front()) {
    const Operation& passed = *queue.front();
    const bool unseen = passed.kind == Kind::reply && passed.partner->may_expire();
    // A node that is shutting down still takes the replies to its own calls.
    const bool refused = op.party->other->draining && passed.kind != Kind::reply &&
                         (passed.kind == Kind::call || op.kind == Kind::reply);
    world_.require(passed.may_expire() || unseen || refused, "promise 2: {} overtook {}", op,
                   passed);
  }
  world_.require(!queue.empty(), "promise 2: {} came after a later message", op);
  if (!queue.empty()) {
    queue.pop_front();
  }
}

void Ledger::on_reply(Operation& call, const Result<Message>& reply) {
  if (reply) {
    world_.require(call.partner != nullptr, "promise 2: {} got a reply that nobody sent", call);
    if (call.partner != nullptr) {
      on_delivered(*call.partner, *reply);
    }
  }
  on_ended(call, reply ? Status() : Status(reply.error()));
}

/// Answers come in the order of the calls, so every earlier addition has been counted by now.
void Ledger::on_fetched(Operation& atomic, const Result<std::uint64_t>& old) {
  Tally& tally = *static_cast<Tally*>(atomic.window);
  if (old) {
    world_.count(Seen::atomics);
    world_.count(Seen::atomics_over_failovers,
                 failovers_around(atomic) != atomic.failovers_before ? 1 : 0);
    world_.require(!atomic.key_was_dead, "promise 4: {} succeeded with a dead key", atomic);
    world_.require(atomic.id >= tally.next_id, "promise 7: {} came after a later one", atomic);
    world_.require(*old >= tally.least && *old <= tally.most,
                   "promise 7: {} found {}, and not from {} to {}", atomic, *old, tally.least,
                   tally.most);
    tally.least = *old + 1;
    tally.next_id = atomic.id + 1U;
    atomic.delivered = true;
  }
  tally.most += old || old.error().outcome() != Outcome::not_delivered ? 1 : 0;
  on_ended(atomic, old ? Status() : Status(old.error()));
}

void Ledger::on_ended(Operation& op, const Status& status) {
  if (world_.tracing()) {
    world_.trace("{} ends: {}", op, status ? "success" : status.error().message());
  }
  world_.record(op.id + (status ? 0 : static_cast<std::uint64_t>(status.error().code()) << 16U));
  world_.require(op.accepted && !op.ended, "promise 1: {} ended twice, or unaccepted", op);
  op.ended = true;
  check_punctual(op);
  if (!status) {
    op.error = status.error();
    check_error(op, status.error());
  } else if (op.kind == Kind::flush) {
    check_flush(op);
  } else {
    world_.require(op.delivered || (op.is_transfer() && !op.notifies),
                   "promise 2: {} succeeded and was not delivered", op);
  }
  if (op.is_transfer()) {
    end_transfer(op);
  }
  op.party->memory->scribble(op.buffer, Scribble::handed_back);
}

void Ledger::check_punctual(const Operation& op) {
  if (op.deadline == no_deadline) {
    return;
  }
  const Process& process = *op.party->process;
  Duration fence{};
  for (const Rail& rail : process.rails) {
    if ((op.is_transfer() && rail.is(NetType::o2ib)) ||
        (op.kind == Kind::put && rail.is(NetType::shm))) {
      fence = std::max(fence, process.host().settings().fence_timeout + rail.longest_fence);
    }
  }
  world_.require(world_.now() <= process.polled_after(op.deadline) + fence,
                 "promise 1: {} ended {} us after its deadline", op,
                 (world_.now() - op.deadline) / 1us);
}

void Ledger::check_error(const Operation& op, const Error& error) {
  const Errc code = error.code();
  bool excused = false;
  if (error.outcome() == Outcome::delivered) {
    const Operation* const reply = op.partner;
    excused = op.kind == Kind::call && op.delivered &&
              (op.refusal == code || (reply != nullptr && (reply->may_expire() || reply->error)));
  } else if (code == Errc::timed_out) {
    world_.count(Seen::timeouts);
    excused = world_.now() >= op.deadline || (op.kind == Kind::flush && op.party->may_miss_tagged);
  } else if (code == Errc::cancelled) {
    world_.count(Seen::cancellations);
    excused =
        op.cancelled || op.lost_region || (op.kind == Kind::reply && op.partner->may_expire());
  } else if (code == Errc::mapping_failed) {
    excused = op.lost_region;
  } else if (code == Errc::unknown_handler) {
    excused = op.kind == Kind::flush ? report_unhandled(*op.party) : !op.has_handler;
  } else if (code == Errc::bad_key) {
    excused = op.window != nullptr && op.window->state != Window::State::open;
  } else if (code == Errc::stale_key) {
    world_.count(Seen::stale_keys);
    excused = is_stale(op);
  } else if (code == Errc::closed || code == Errc::peer_lost || code == Errc::shut_down) {
    excused = world_.now() >= op.party->safe_until;
  }
  // A flush has one error for all that failed before it.
  if (op.kind == Kind::flush && error.detail().starts_with("an earlier operation failed")) {
    report_unhandled(*op.party);
  }
  world_.require(excused, "promise 2: {} failed without cause: {}", op, error.detail());
  world_.require(error.outcome() != Outcome::none, "promise 1: {} failed with no outcome", op);
  world_.require(!was_not_delivered(op) || !op.delivered,
                 "promise 1: {} was delivered, and ended \"not delivered\"", op);
  world_.count(Seen::not_delivered, was_not_delivered(op) ? 1 : 0);
}

/// False if a flush has nothing of the kind to report.
bool Ledger::report_unhandled(const Party& party) {
  bool any = false;
  for (Operation& op : operations_) {
    if (op.party == &party && op.accepted && !op.has_handler && !op.watched) {
      any = op.reported = true;
    }
  }
  return any;
}

void Ledger::check_flush(const Operation& flush) {
  world_.count(Seen::flushes);
  for (HandlerId id = 0; id < flush.id; ++id) {
    const Operation& op = operations_[id];
    if (op.party == flush.party && thread_of(op) == thread_of(flush) && op.accepted &&
        op.kind != Kind::reply && op.kind != Kind::flush) {
      const bool refused = op.party->other->draining;
      world_.require(op.ended || op.delivered || op.reported || refused,
                     "promise 2: {} succeeded before {} was handled", flush, op);
    }
  }
}

/// At the notification or the completion, whichever is first.
void Ledger::check_landed(Operation& op) {
  if (std::exchange(op.landed, true)) {
    return;
  }
  world_.count(op.kind == Kind::put ? Seen::puts : Seen::gets);
  world_.require(!op.key_was_dead, "promise 4: {} succeeded with a dead key", op);
  Window& window = *op.window;
  world_.count(Seen::leased_transfers, window.slots.empty() ? 0 : 1);
  const bool reuses = world_.random.chance(50);
  for (std::size_t place = 0; place < op.pages.size(); ++place) {
    const std::size_t index = op.pages[place];
    Window::Page& page = window.pages[index];
    const auto part = [&](Bytes all) {
      return all.subspan(place * window.page_size, window.page_size);
    };
    if (op.kind == Kind::put && page.last_put == op.id) {
      world_.require(same(window.page_bytes(index), part(op.content)),
                     "promise 3: {} was reported before page {} was visible", op, index);
    }
    if (op.error) {
      continue;  // It gave up while its notification was on the way; the pages have moved on.
    }
    if (op.kind == Kind::put) {
      page.content = part(op.content).data();
      page.spoilt_by = nullptr;
    } else if (page.content != nullptr) {
      world_.require(same(part(op.buffer), {page.content, window.page_size}),
                     "promises 3 and 4: {} read the wrong bytes from page {}", op, index);
    } else {
      world_.require(!is_scribble(part(op.buffer), Scribble::revoked),
                     "promise 4: {} read page {} after its revocation", op, index);
    }
    if (reuses && page.content != nullptr) {
      op.party->other->memory->rewrite(window, index);
    }
  }
}

void Ledger::end_transfer(Operation& op) {
  if (!op.error) {
    check_landed(op);
  }
  const bool spoils = op.kind == Kind::put && !op.landed && !was_not_delivered(op);
  for (const std::size_t index : op.pages) {
    Window::Page& page = op.window->pages[index];
    page.busy = false;
    if (spoils) {
      page.content = nullptr;
      page.spoilt_by = op.party;
    }
  }
}

void Ledger::on_down(Party& party) {
  const Error reason = party.session.status().error();
  world_.trace("{} session {} is down: {}", party.process->name(), party.number, reason.detail());
  world_.require(reason.code() != Errc::protocol, "honest peers disagreed: {}", reason.detail());
  world_.require(party.safe_until != no_deadline, "promise 2: {}'s session ended without cause: {}",
                 party.process->name(), reason.detail());
  world_.require(!std::exchange(party.down, true), "a session went down twice");
}

const Operation* Ledger::first_open() {
  for (; first_open_ < operations_.size(); ++first_open_) {
    const Operation& op = operations_[first_open_];
    const bool excused = !op.has_handler || op.party->other->down ||
                         world_.now() >= op.party->safe_until ||
                         (op.kind == Kind::reply && op.partner->ended);
    if (op.responder || (op.accepted && (op.watched ? !op.ended : !op.delivered && !excused))) {
      return &op;
    }
  }
  return nullptr;
}

}  // namespace railyard::sim
