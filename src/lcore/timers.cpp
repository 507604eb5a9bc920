#include "lcore/timers.hpp"

namespace railyard {
namespace {

constexpr std::size_t timers_per_poll = 256;

}  // namespace

void Timers::start(Timer& timer, Deadline when) {
  if (!timer.running()) {
    timer.position_ = heap_.size();
    heap_.emplace_back();
    timer.timers_ = this;
  }
  settle(timer.position_, {when, &timer});
}

void Timers::remove(Timer& timer) {
  const Entry last = heap_.back();
  heap_.pop_back();
  timer.timers_ = nullptr;
  if (last.timer != &timer) {
    settle(timer.position_, last);
  }
}

/// Puts `entry` where it belongs, starting from the hole at `position`.
void Timers::settle(std::size_t position, Entry entry) {
  const auto fill_from = [&](std::size_t other) {
    heap_[position] = heap_[other];
    heap_[position].timer->position_ = position;
    position = other;
  };
  while (position > 0 && entry.when < heap_[(position - 1) / 2].when) {
    fill_from((position - 1) / 2);
  }
  for (std::size_t child = 2 * position + 1; child < heap_.size(); child = 2 * position + 1) {
    if (child + 1 < heap_.size() && heap_[child + 1].when < heap_[child].when) {
      ++child;
    }
    if (entry.when <= heap_[child].when) {
      break;
    }
    fill_from(child);
  }
  heap_[position] = entry;
  entry.timer->position_ = position;
}

std::size_t Timers::fire(Deadline now) {
  std::size_t fired = 0;
  for (; fired < timers_per_poll && next() <= now; ++fired) {
    Timer& timer = *heap_.front().timer;
    remove(timer);
    timer.fire_(timer.owner_);
  }
  return fired;
}

}  // namespace railyard
