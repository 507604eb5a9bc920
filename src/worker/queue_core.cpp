#include "worker/queue_core.hpp"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/access.hpp"
#include "session/session_core.hpp"

namespace railyard {

bool QueueCore::reserve() {
  const std::lock_guard lock(mutex_);
  if (reserved_ == capacity_) {
    return false;
  }
  add_spare();
  ++reserved_;
  ++unfilled_;
  return true;
}

void QueueCore::unreserve() {
  const std::lock_guard lock(mutex_);
  --reserved_;
  --unfilled_;
}

void QueueCore::fill(Entry& entry) {
  const std::lock_guard lock(mutex_);
  --unfilled_;
  if (!closed_) {
    push(entry, Role::ending);
  }
}

bool QueueCore::add_message(Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (!closed_) {
    add_spare();
    push(entry, Role::message);
  }
  return !closed_;
}

/// A session has few events, save `writable`, of which one in the queue says all. So events are
/// bounded once the worker takes no more sessions.
void QueueCore::add_event(Entry& entry) {
  SessionCore& session = *Access::core(entry.session);
  const std::lock_guard lock(mutex_);
  add_spare();
  if (closed_ ||
      (entry.event == SessionEvent::writable && session.writable_queued.exchange(true))) {
    return;
  }
  const bool excess = events_++ >= capacity_;
  if (excess) {
    ++session.host().excess_events;
  }
  push(entry, excess ? Role::excess_event : Role::event);
}

void QueueCore::add_spare() {
  if (spare_.size() == unfilled_) {
    spare_.emplace_back();
  }
}

void QueueCore::push(Entry& entry, Role role) {
  spare_.front() = {std::move(entry), role};
  entries_.splice(entries_.end(), spare_, spare_.begin());
  size_.store(entries_.size(), std::memory_order_relaxed);
  if (entries_.size() == 1) {
    filled_.notify_all();
    if (watched_) {
      ::eventfd_write(event_.get(), 1);
    }
  }
}

void QueueCore::on_taken(const Node& node) {
  if (node.role == Role::ending) {
    --reserved_;
  } else if (node.role != Role::message) {
    SessionCore& session = *Access::core(node.entry.session);
    --events_;
    if (node.role == Role::excess_event) {
      --session.host().excess_events;
    }
    if (node.entry.event == SessionEvent::writable) {
      session.writable_queued = false;
    }
  }
}

std::size_t QueueCore::take(std::span<Entry> entries) {
  entries = entries.first(std::min(entries.size(), size_.load(std::memory_order_relaxed)));
  if (entries.empty()) {
    return 0;
  }
  for (Entry& old : entries) {
    old = {};
  }
  const std::lock_guard lock(mutex_);
  entries = entries.first(std::min(entries.size(), entries_.size()));
  for (Entry& taken : entries) {
    on_taken(entries_.front());
    taken = std::move(entries_.front().entry);
    spare_.splice(spare_.begin(), entries_, entries_.begin());
  }
  size_.store(entries_.size(), std::memory_order_relaxed);
  if (eventfd_t ignored = 0; watched_ && entries_.empty()) {
    ::eventfd_read(event_.get(), &ignored);
  }
  return entries.size();
}

void QueueCore::sleep_while_empty(Deadline limit) {
  std::unique_lock lock(mutex_);
  if (!entries_.empty()) {
    return;
  }
  if (limit == no_deadline) {
    filled_.wait(lock);
  } else {
    filled_.wait_until(lock, limit);
  }
}

int QueueCore::watch() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(watched_, true) && !entries_.empty()) {
    ::eventfd_write(event_.get(), 1);
  }
  return event_.get();
}

void QueueCore::close() {
  std::list<Node> dropped;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  dropped.swap(entries_);
  for (const Node& node : dropped) {
    on_taken(node);
  }
}

}  // namespace railyard
