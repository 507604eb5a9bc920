#include "tcp_pmd/port.hpp"

#include <sys/epoll.h>

#include "base/errors.hpp"

namespace railyard::tcp {
namespace {

using namespace std::chrono_literals;

// A lane is active for this long after its last traffic.
constexpr Duration active_time = 10ms;
constexpr unsigned most_read_directly = 2;
// Leaving the epoll set and returning costs two system calls, which this many polls with traffic
// make negligible.
constexpr unsigned busy_polls_to_leave_epoll = 256;
// These bound how long a silent lane's first message waits, beside active lanes and without them.
constexpr Duration active_epoll_interval = 50us;
constexpr Duration quiet_epoll_interval = 100us;
constexpr int events_per_check = 64;
constexpr Duration quiet_time_before_trim = 1s;

}  // namespace

Result<std::shared_ptr<pmd::Port>> Port::open() {
  Fd epoll(::epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) {
    return system_error("create a TCP port's epoll set");
  }
  return std::make_shared<Port>(std::move(epoll));
}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  auto& attached = static_cast<Lane&>(*lane);
  lanes_.emplace(&attached, std::move(lane));
  attached.port_ = this;
  attached.user_ = &user;
  attached.update_epoll(EPOLL_CTL_ADD);
  ++watched_;
  note_traffic(attached);
  return attached;
}

void Port::destroy(Lane& lane) {
  // Closing would not be enough while a forked child holds a copy of the socket.
  if (!lane.is_busy_polled()) {
    lane.update_epoll(EPOLL_CTL_DEL);
    --watched_;
  }
  if (lane.sealed_ && lane.sealed_->has_rejected()) {
    lane.user_->on_rejected_record();
  }
  lane.user_->on_closed(*lane.close_reason_);
  lanes_.erase(&lane);
}

bool Port::prepare_wait() {
  stop_all_busy_polling();
  next_epoll_check_ = {};
  return scheduled_.empty();
}

std::size_t Port::poll(Deadline now) {
  update_active(now);
  if (!schedule_active() || now >= next_epoll_check_) {
    check_epoll(now);
  }
  // A lane that is scheduled again waits for the next poll.
  List<Lane, Scheduled> turn;
  turn.take_all(scheduled_);
  std::size_t work = 0;
  while (Lane* lane = turn.pop_front()) {
    work += lane->serve();
    if (lane->close_reason_) [[unlikely]] {
      destroy(*lane);
      ++work;
    }
  }
  return work;
}

void Port::update_active(Deadline now) {
  while (Lane* lane = just_active_.front()) {
    lane->active_at_ = active_at_ = now;
    ++lane->busy_polls_;
    active_.push_back(*lane);
  }
  while (!active_.empty() && now - active_.front()->active_at_ > active_time) {
    Lane& lane = *active_.pop_front();
    stop_busy_polling(lane);
    lane.settle_output();
    lane.input_.release_if_empty(blocks_);
  }
}

bool Port::schedule_active() {
  unsigned count = 0;
  for (const Lane* lane = active_.front(); lane != nullptr; lane = active_.next(*lane)) {
    if (++count > most_read_directly) {
      stop_all_busy_polling();
      return false;
    }
  }
  for (Lane* lane = active_.front(); lane != nullptr; lane = active_.next(*lane)) {
    // A blocked lane needs epoll to tell it when the socket has room.
    if (!lane->is_busy_polled() && lane->busy_polls_ >= busy_polls_to_leave_epoll &&
        !lane->blocked_) [[unlikely]] {
      start_busy_polling(*lane);
    }
    schedule(*lane);
  }
  return true;
}

void Port::start_busy_polling(Lane& lane) {
  lane.update_epoll(EPOLL_CTL_DEL);
  --watched_;
  busy_polled_.push_back(lane);
}

void Port::stop_busy_polling(Lane& lane) {
  lane.busy_polls_ = 0;
  if (lane.is_busy_polled()) {
    List<Lane, BusyPolled>::remove(lane);
    lane.update_epoll(EPOLL_CTL_ADD);
    ++watched_;
    lane.ready_end_ = lane.ready_;
  }
}

void Port::stop_all_busy_polling() {
  while (Lane* lane = busy_polled_.front()) {
    stop_busy_polling(*lane);
  }
}

void Port::check_epoll(Deadline now) {
  next_epoll_check_ = now + (active_.empty() ? quiet_epoll_interval : active_epoll_interval);
  if (now - active_at_ > quiet_time_before_trim) {
    blocks_.trim();
  }
  if (watched_ == 0) {
    return;
  }
  std::array<epoll_event, events_per_check> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events_per_check, 0);
  for (const epoll_event& event :
       std::span(events).first(static_cast<unsigned>(std::max(count, 0)))) {
    Lane& lane = *static_cast<Lane*>(event.data.ptr);
    lane.writable_ = (event.events & EPOLLOUT) != 0;
    schedule(lane);
  }
}

}  // namespace railyard::tcp
