#include "efa_pmd/port_inbox.hpp"

#include <sys/timerfd.h>

#include "base/errors.hpp"

namespace railyard::efa {

Result<std::shared_ptr<PortInbox>> PortInbox::create() {
  auto waker = verbs::Waker::create();
  if (!waker) {
    return waker.error();
  }
  auto self = std::make_shared<PortInbox>();
  self->waker_ = std::move(*waker);
  self->timer_fd_.reset(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!self->timer_fd_ || !self->waker_->watch(self->timer_fd_.get())) {
    return system_error("create an EFA port's timer");
  }
  return self;
}

void PortInbox::post(LaneEvent event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  waker_->wake();
}

std::vector<LaneEvent> PortInbox::take() {
  const std::scoped_lock lock(mutex_);
  waker_->acknowledge();
  return std::exchange(events_, {});
}

void PortInbox::prepare_wait(std::optional<Duration> wait) {
  waker_->clear_fd();
  if (std::exchange(timer_is_set_, wait.has_value()) || wait) {
    // Setting the timer also clears an expiry, and a time of zero turns it off.
    const Duration time = wait ? std::max(*wait, Duration(1)) : Duration{};
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
    const itimerspec setting{.it_interval = {},
                             .it_value = {seconds.count(), (time - seconds).count()}};
    ::timerfd_settime(timer_fd_.get(), 0, &setting, nullptr);
  }
}

}  // namespace railyard::efa
