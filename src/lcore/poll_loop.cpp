#include "lcore/poll_loop.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "base/errors.hpp"

namespace railyard {
namespace {

constexpr unsigned room_for_other_mail = 1024;
constexpr auto longest_nap = std::chrono::milliseconds(1);

bool watch(const Fd& epoll, int fd) {
  epoll_event event{.events = EPOLLIN, .data = {}};
  return ::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

/// Setting an alarm also clears one that has rung.
void set_alarm(const Fd& alarm, Deadline when) {
  itimerspec setting{};
  if (when != no_deadline) {
    const auto time = std::max(when.time_since_epoch(), Duration(1));
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
    setting.it_value = {seconds.count(), (time - seconds).count()};
  }
  ::timerfd_settime(alarm.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace

Result<std::unique_ptr<PollLoop>> PollLoop::create(unsigned operations, int numa_node) {
  auto ring = Ring<Mail>::create(operations + room_for_other_mail, Consumers::one, numa_node);
  if (!ring) {
    return ring.error();
  }
  Parts parts{std::move(*ring), Fd(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
              Fd(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)),
              Fd(::epoll_create1(EPOLL_CLOEXEC))};
  if (!parts.doorbell || !parts.alarm || !parts.epoll ||
      !watch(parts.epoll, parts.doorbell.get()) || !watch(parts.epoll, parts.alarm.get())) {
    return system_error("create a worker's descriptors");
  }
  return std::make_unique<PollLoop>(std::move(parts), operations);
}

PollLoop::PollLoop(Parts parts, unsigned operations)
    : timers_(operations),
      alarm_(std::move(parts.alarm)),
      epoll_(std::move(parts.epoll)),
      mailbox_(std::move(parts.ring), std::move(parts.doorbell)) {}

void PollLoop::add(std::shared_ptr<pmd::Port> port) {
  naps_ = port->fd() < 0 || !watch(epoll_, port->fd()) || naps_;
  ports_.push_back(std::move(port));
}

void PollLoop::remove(const std::shared_ptr<pmd::Port>& port) {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, port->fd(), nullptr);
  std::erase(ports_, port);
}

bool PollLoop::prepare_wait(Deadline deadline) {
  if (std::exchange(kept_readable_, false)) {
    end_wait();
  }
  prepared_ = true;
  if (!mailbox_.prepare_wait() ||
      !std::ranges::all_of(ports_, [](const auto& port) { return port->prepare_wait(); })) {
    return false;
  }
  set_alarm(alarm_, std::min({deadline, timers_.next(), naps_ ? after(longest_nap) : no_deadline}));
  return true;
}

void PollLoop::wait() const {
  pollfd readable{.fd = epoll_.get(), .events = POLLIN, .revents = 0};
  ::poll(&readable, 1, -1);
}

void PollLoop::end_wait() {
  prepared_ = false;
  mailbox_.end_wait();
}

}  // namespace railyard
