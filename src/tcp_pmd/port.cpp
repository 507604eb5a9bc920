#include "tcp_pmd/port.hpp"

#include <sys/epoll.h>

#include "base/errors.hpp"

namespace railyard::tcp {
namespace {

using namespace std::chrono_literals;

constexpr Duration active_time = 10ms;
constexpr unsigned most_read_directly = 2;
// How long a silent lane's first message can wait, beside active lanes and on a quiet port.
constexpr Duration active_scan_interval = 50us;
constexpr Duration quiet_scan_interval = 100us;
constexpr int events_per_scan = 64;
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
  attached.watch(EPOLL_CTL_ADD);
  note_traffic(attached);
  return attached;
}

void Port::retire(Lane& lane) {
  // Closing would not be enough while a forked child holds a copy of the socket.
  lane.watch(EPOLL_CTL_DEL);
  lane.user_->on_closed(*lane.ending_);
  lanes_.erase(&lane);
}

bool Port::prepare_wait() {
  next_scan_ = {};
  return due_.empty();
}

std::size_t Port::poll(Deadline now) {
  update_active(now);
  if (!schedule_active() || now >= next_scan_) {
    scan(now);
  }
  // A lane that is scheduled again waits for the next poll.
  List<Lane, Due> turn;
  turn.take_all(due_);
  std::size_t work = 0;
  while (Lane* lane = turn.pop_front()) {
    work += lane->serve();
    if (lane->ending_) [[unlikely]] {
      retire(*lane);
      ++work;
    }
  }
  return work;
}

void Port::update_active(Deadline now) {
  while (Lane* lane = stirred_.front()) {
    lane->active_at_ = active_at_ = now;
    active_.push_back(*lane);
  }
  while (!active_.empty() && now - active_.front()->active_at_ > active_time) {
    active_.pop_front();
  }
}

bool Port::schedule_active() {
  unsigned count = 0;
  for (const Lane* lane = active_.front(); lane != nullptr; lane = active_.next(*lane)) {
    if (++count > most_read_directly) {
      return false;
    }
  }
  for (Lane* lane = active_.front(); lane != nullptr; lane = active_.next(*lane)) {
    schedule(*lane);
  }
  return true;
}

void Port::scan(Deadline now) {
  next_scan_ = now + (active_.empty() ? quiet_scan_interval : active_scan_interval);
  if (now - active_at_ > quiet_time_before_trim) {
    blocks_.trim();
  }
  if (lanes_.empty()) {
    return;
  }
  std::array<epoll_event, events_per_scan> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events_per_scan, 0);
  for (const epoll_event& event :
       std::span(events).first(static_cast<unsigned>(std::max(count, 0)))) {
    Lane& lane = *static_cast<Lane*>(event.data.ptr);
    lane.writable_ = (event.events & EPOLLOUT) != 0;
    schedule(lane);
  }
}

}  // namespace railyard::tcp
