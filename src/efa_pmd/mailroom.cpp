#include "efa_pmd/mailroom.hpp"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "base/errors.hpp"

namespace railyard::efa {

Result<std::shared_ptr<Mailroom>> Mailroom::create() {
  auto self = std::make_shared<Mailroom>();
  self->bell_.reset(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  self->alarm_.reset(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  self->epoll_.reset(::epoll_create1(EPOLL_CLOEXEC));
  if (!self->bell_ || !self->alarm_ || !self->epoll_ || !self->watch(self->bell_.get()) ||
      !self->watch(self->alarm_.get())) {
    return system_error("create an EFA port's wake-up descriptor");
  }
  return self;
}

Status Mailroom::watch(int watched) const {
  epoll_event event{.events = EPOLLIN, .data = {}};
  return watched < 0 || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, watched, &event) == 0
             ? Status()
             : system_error("watch a completion channel");
}

void Mailroom::forget(int watched) const {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched, nullptr);
}

void Mailroom::post(Notice notice) {
  const std::scoped_lock lock(mutex_);
  notices_.push_back(std::move(notice));
  has_mail_ = true;
  ::eventfd_write(bell_.get(), 1);
}

std::vector<Notice> Mailroom::take() {
  const std::scoped_lock lock(mutex_);
  has_mail_ = false;
  return std::exchange(notices_, {});
}

void Mailroom::prepare_wait(std::optional<Duration> wait) {
  eventfd_t ignored = 0;
  ::eventfd_read(bell_.get(), &ignored);
  if (std::exchange(alarm_is_set_, wait.has_value()) || wait) {
    // Setting it also clears one that has rung, and zero turns it off.
    const Duration time = wait ? std::max(*wait, Duration(1)) : Duration{};
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
    const itimerspec setting{.it_interval = {},
                             .it_value = {seconds.count(), (time - seconds).count()}};
    ::timerfd_settime(alarm_.get(), 0, &setting, nullptr);
  }
}

}  // namespace railyard::efa
