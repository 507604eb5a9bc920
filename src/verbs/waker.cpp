#include "verbs/waker.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/errors.hpp"

namespace railyard::verbs {

Result<std::shared_ptr<Waker>> Waker::create() {
  auto waker = std::make_shared<Waker>();
  waker->event_fd_.reset(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  waker->epoll_.reset(::epoll_create1(EPOLL_CLOEXEC));
  if (!waker->event_fd_ || !waker->epoll_ || !waker->watch(waker->event_fd_.get())) {
    return system_error("create an RDMA port's wake-up descriptor");
  }
  return waker;
}

Status Waker::watch(int watched) const {
  epoll_event event{.events = EPOLLIN, .data = {}};
  return watched < 0 || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, watched, &event) == 0
             ? Status()
             : system_error("watch a completion channel");
}

void Waker::unwatch(int watched) const {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched, nullptr);
}

void Waker::wake() {
  // A worker clears the descriptor and then reads the flag, so it sees one or the other.
  woken_.exchange(true);
  ::eventfd_write(event_fd_.get(), 1);
}

void Waker::clear_fd() const {
  eventfd_t ignored = 0;
  ::eventfd_read(event_fd_.get(), &ignored);
}

}  // namespace railyard::verbs
