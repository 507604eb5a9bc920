#include "session/user_timers.hpp"

namespace railyard {

Result<TimerId> UserTimers::start(Deadline when, Completion on_done) {
  const auto id = static_cast<TimerId>(last_id_.fetch_add(1, std::memory_order_relaxed) + 1);
  if (worker_.owner().is_caller() && !stopped_) {
    add(id, when, std::move(on_done));
    return id;
  }
  // The mailbox closes before the timers stop.
  const bool taken =
      worker_.loop().mailbox().post([this, id, when, on_done = std::move(on_done)]() mutable {
        add(id, when, std::move(on_done));
      });
  return taken ? Result<TimerId>(id) : Error(Errc::shut_down);
}

void UserTimers::add(TimerId id, Deadline when, Completion on_done) {
  Entry& entry = entries_.try_emplace(id, *this, id, when, std::move(on_done)).first->second;
  worker_.loop().timers().start(entry.timer, when);
}

void UserTimers::cancel(TimerId id) {
  // Another thread may have started the timer, and it may be in the mailbox still.
  if (!worker_.owner().is_caller() || !cancel_if_added(id)) {
    worker_.loop().mailbox().post([this, id] { cancel_if_added(id); });
  }
}

/// The callback is left to a poll, since none runs inside the call that causes it.
bool UserTimers::cancel_if_added(TimerId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) {
    return false;
  }
  found->second.cancelled = true;
  worker_.loop().timers().start(found->second.timer, Deadline{});
  return true;
}

void UserTimers::Entry::on_time() {
  PollLoop& loop = timers.worker_.loop();
  if (cancelled) {
    timers.end(*this, Error(Errc::cancelled));
  } else if (Clock::now() >= when) {
    timers.end(*this, {});
  } else {
    // The loop's clock has run a little ahead of the real one.
    loop.timers().start(timer, loop.now() + Duration(1));
  }
}

void UserTimers::end(Entry& entry, const Status& status) {
  const Completion on_done = std::move(entry.on_done);
  const TimerId id = entry.id;
  entries_.erase(id);
  worker_.run([&] { on_done(status); });
}

void UserTimers::stop() {
  stopped_ = true;
  while (!entries_.empty()) {
    Entry& first = entries_.begin()->second;
    end(first, Error(first.cancelled ? Errc::cancelled : Errc::shut_down));
  }
}

}  // namespace railyard
