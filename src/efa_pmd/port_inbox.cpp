#include "efa_pmd/port_inbox.hpp"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "base/errors.hpp"

namespace railyard::efa {

Result<std::shared_ptr<PortInbox>> PortInbox::create() {
  auto self = std::make_shared<PortInbox>();
  self->event_fd_.reset(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  self->timer_fd_.reset(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  self->epoll_.reset(::epoll_create1(EPOLL_CLOEXEC));
  if (!self->event_fd_ || !self->timer_fd_ || !self->epoll_ ||
      !self->watch(self->event_fd_.get()) || !self->watch(self->timer_fd_.get())) {
    return system_error("create an EFA port's wake-up descriptor");
  }
  return self;
}

Status PortInbox::watch(int watched) const {
  epoll_event event{.events = EPOLLIN, .data = {}};
  return watched < 0 || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, watched, &event) == 0
             ? Status()
             : system_error("watch a completion channel");
}

void PortInbox::forget(int watched) const {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched, nullptr);
}

void PortInbox::post(LaneEvent event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  has_events_ = true;
  ::eventfd_write(event_fd_.get(), 1);
}

std::vector<LaneEvent> PortInbox::take() {
  const std::scoped_lock lock(mutex_);
  has_events_ = false;
  return std::exchange(events_, {});
}

void PortInbox::prepare_wait(std::optional<Duration> wait) {
  eventfd_t ignored = 0;
  ::eventfd_read(event_fd_.get(), &ignored);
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
