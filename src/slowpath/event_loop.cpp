#include "slowpath/event_loop.hpp"

#include <algorithm>
#include <array>

#include "base/errors.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

// One turn of the loop can count for no more than its planned wait and this much work.
constexpr Duration longest_turn = 100ms;
// While a timer is pending, this bounds how much of a stop can pass for waiting.
constexpr Duration longest_timed_wait = 250ms;

}  // namespace

Subscription& Subscription::operator=(Subscription&& other) noexcept {
  reset();
  loop_ = std::exchange(other.loop_, nullptr);
  id_ = other.id_;
  return *this;
}

void Subscription::reset() {
  if (loop_ != nullptr) {
    std::exchange(loop_, nullptr)->remove(id_);
  }
}

void Subscription::change(std::uint32_t events) {
  if (const auto found = loop_->entries_.find(id_); found != loop_->entries_.end()) {
    epoll_event event{.events = events, .data = {.u64 = id_}};
    ::epoll_ctl(loop_->epoll_.get(), EPOLL_CTL_MOD, found->second->fd, &event);
  }
}

Result<std::unique_ptr<EventLoop>> EventLoop::create() {
  Fd epoll(::epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) {
    return system_error("create the slow path's epoll set");
  }
  auto inbox = Inbox::create();
  if (!inbox) {
    return inbox.error();
  }
  return std::make_unique<EventLoop>(std::move(epoll), std::move(*inbox));
}

EventLoop::EventLoop(Fd epoll, std::shared_ptr<Inbox> inbox)
    : epoll_(std::move(epoll)),
      inbox_(std::move(inbox)),
      inbox_watch_(watch(inbox_->fd(), EPOLLIN, [this](std::uint32_t) { inbox_->run(); })) {}

EventLoop::~EventLoop() { inbox_->close(); }

Subscription EventLoop::watch(int fd, std::uint32_t events,
                              Function<void(std::uint32_t)> on_ready) {
  epoll_event event{.events = events, .data = {.u64 = ++last_id_}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    return after({}, [on_ready = std::move(on_ready)] { on_ready(EPOLLERR); });
  }
  entries_.emplace(last_id_, std::make_shared<Entry>(Entry{fd, nullptr, {}, std::move(on_ready)}));
  return {*this, last_id_};
}

Subscription EventLoop::after(Duration wait, Function<void()> on_time) {
  return enqueue(timers_, now_ + wait, std::move(on_time));
}

Subscription EventLoop::defer(Deadline since, Function<void()> task) {
  return enqueue(deferred_, since, std::move(task));
}

Subscription EventLoop::enqueue(TimerQueue& queue, Deadline when, Function<void()> task) {
  const auto place = queue.emplace(when, ++last_id_);
  auto callback = [task = std::move(task)](std::uint32_t) { task(); };
  entries_.emplace(last_id_,
                   std::make_shared<Entry>(Entry{-1, &queue, place, std::move(callback)}));
  return {*this, last_id_};
}

void EventLoop::run_first(const TimerQueue& queue) {
  const std::uint64_t id = queue.begin()->second;
  const std::shared_ptr<Entry> entry = entries_.at(id);
  remove(id);
  entry->callback(0);
}

void EventLoop::remove(std::uint64_t id) {
  // The entry is extracted first, since destroying its callback may end other subscriptions.
  const auto node = entries_.extract(id);
  if (node.empty()) {
    return;
  }
  if (node.mapped()->queue == nullptr) {
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, node.mapped()->fd, nullptr);
  } else {
    node.mapped()->queue->erase(node.mapped()->place);
  }
}

void EventLoop::advance_clock(Duration expected) {
  const Deadline read = Clock::now();
  now_ += std::min(read - std::exchange(clock_read_, read), expected + longest_turn);
}

void EventLoop::run_once(Duration longest_wait) {
  advance_clock({});
  if (!deferred_.empty()) {
    longest_wait = {};
  } else if (!timers_.empty()) {
    longest_wait = std::clamp(timers_.begin()->first - now_, Duration{},
                              std::min(longest_wait, longest_timed_wait));
  }
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(longest_wait);
  std::array<epoll_event, 128> events{};
  const int count =
      ::epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(wait.count()));
  advance_clock(wait);
  for (const epoll_event& event :
       std::span(events).first(static_cast<unsigned>(std::max(count, 0)))) {
    const std::uint64_t id = event.data.u64;
    if (const auto found = entries_.find(id); found != entries_.end()) {
      const std::shared_ptr<Entry> entry = found->second;
      entry->callback(event.events);
    }
  }
  fire_timers();
  if (!deferred_.empty()) {
    run_first(deferred_);
  }
}

void EventLoop::fire_timers() {
  // Timers set from here on wait for the next turn, so one that renews itself cannot spin.
  const std::uint64_t newest = last_id_;
  while (!timers_.empty() && timers_.begin()->first <= now_ && timers_.begin()->second <= newest) {
    run_first(timers_);
  }
}

}  // namespace railyard
