#include "shm_pmd/port.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

#include "base/errors.hpp"

namespace railyard::shm {
namespace {

// How often a port parks the lanes that did nothing since last time, and looks for peers that died
// without ringing its doorbell.
constexpr auto sweep_interval = std::chrono::milliseconds(10);
constexpr int sockets_per_poll = 32;

}  // namespace

Result<std::shared_ptr<pmd::Port>> Port::open() {
  Fd epoll(::epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) {
    return system_error("create an epoll set");
  }
  auto file = Doorbell::create_file();
  if (!file) {
    return file.error();
  }
  auto doorbell = Doorbell::map(*file);
  if (!doorbell) {
    return doorbell.error();
  }
  return std::make_shared<Port>(std::move(epoll), std::move(*file), std::move(*doorbell));
}

Port::Port(Fd epoll, Fd doorbell_file, std::shared_ptr<Doorbell> doorbell)
    : epoll_(std::move(epoll)),
      doorbell_file_(std::move(doorbell_file)),
      doorbell_(std::move(doorbell)) {}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  auto& attached = static_cast<Lane&>(*lane);
  lanes_.emplace(&attached, std::move(lane));
  attached.start(*this, user);
  epoll_event event{.events = EPOLLIN, .data = {.ptr = &attached}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, attached.socket().get(), &event) != 0) {
    attached.fail(system_error("watch a lane's socket"));
  }
  return attached;
}

void Port::retire(Lane& lane) {
  // Closing the socket would not take it out of the epoll set while a forked child holds it too.
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, lane.socket().get(), nullptr);
  lane.report_failure();
  lanes_.erase(&lane);
}

void Port::activate(Lane& lane) {
  if (!lane.linked()) {
    lane.unpark();
    active_.push_back(lane);
  }
}

bool Port::prepare_wait() {
  if (doorbell_->rung()) {
    return false;
  }
  List<Lane> all;
  all.take_all(active_);
  park(all);
  waited_ = true;
  return active_.empty();
}

void Port::handle_events(Deadline now) {
  if (now >= next_sweep_) {
    next_sweep_ = now + sweep_interval;
    park_quiet_lanes();
  }
  waited_ = false;
  doorbell_->clear();
  if (!lanes_.empty()) {
    drain_sockets();
  }
}

void Port::drain_sockets() {
  std::array<epoll_event, sockets_per_poll> events{};
  const int count = std::max(::epoll_wait(epoll_.get(), events.data(), sockets_per_poll, 0), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<unsigned>(count))) {
    static_cast<Lane*>(event.data.ptr)->drain_socket();
  }
  if (count == sockets_per_poll) {
    doorbell_->ring();  // More sockets may be readable.
  }
}

void Port::park_quiet_lanes() {
  List<Lane> quiet;
  for (Lane* lane = active_.front(); lane != nullptr;) {
    Lane& visited = *std::exchange(lane, active_.next(*lane));
    if (!visited.take_busy()) {
      quiet.push_back(visited);
    }
  }
  park(quiet);
}

/// Parks all of `lanes` and empties the list. A lane that turns out to have work is active again.
void Port::park(List<Lane>& lanes) {
  if (lanes.empty()) {
    return;
  }
  for (Lane* lane = lanes.front(); lane != nullptr; lane = lanes.next(*lane)) {
    lane->park();
  }
  // Pairs with the `waker_barrier` in Lane::flush and Lane::deliver: either the peer sees that we
  // are parked, or we see what it published.
  sleeper_barrier();
  while (Lane* lane = lanes.pop_front()) {
    if (lane->has_work()) {
      activate(*lane);
    }
  }
}

}  // namespace railyard::shm
