#include "ib_pmd/bell.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/errors.hpp"

namespace railyard::ib {

Result<std::shared_ptr<Bell>> Bell::create() {
  auto bell = std::make_shared<Bell>();
  bell->signal_.reset(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  bell->epoll_.reset(::epoll_create1(EPOLL_CLOEXEC));
  if (!bell->signal_ || !bell->epoll_ || !bell->watch(bell->signal_.get())) {
    return system_error("create an RDMA port's wake-up descriptor");
  }
  return bell;
}

Status Bell::watch(int watched) const {
  epoll_event event{.events = EPOLLIN, .data = {}};
  return ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, watched, &event) == 0
             ? Status()
             : system_error("watch a completion channel");
}

void Bell::ring() {
  // A worker clears the descriptor and then reads the flag, so it sees one or the other.
  rung_.exchange(true);
  ::eventfd_write(signal_.get(), 1);
}

void Bell::clear_fd() const {
  eventfd_t ignored = 0;
  ::eventfd_read(signal_.get(), &ignored);
}

}  // namespace railyard::ib
