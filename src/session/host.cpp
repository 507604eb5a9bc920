#include "session/host.hpp"

#include "session/session_core.hpp"
#include "session/user_timers.hpp"

namespace railyard {

Result<std::shared_ptr<SessionHost>> SessionHost::create(Parts parts, int numa_node) {
  const SessionSettings& settings = parts.settings;
  auto loop = PollLoop::create(settings.operations, numa_node);
  if (!loop) {
    return loop.error();
  }
  auto blocks = BlockPool::create(settings.send_budget, settings.receive_budget, numa_node);
  if (!blocks) {
    return blocks.error();
  }
  auto ops = OpPool::create(settings.operations, numa_node);
  if (!ops) {
    return ops.error();
  }
  parts.loop = std::move(*loop);
  parts.blocks = std::move(*blocks);
  parts.ops = std::move(*ops);
  parts.numa_node = numa_node;
  return std::make_shared<SessionHost>(std::move(parts));
}

SessionHost::SessionHost(Parts parts)
    : WorkerContext(parts.index, parts.numa_node, parts.settings),
      control_(std::move(parts.control)),
      ops_(std::move(parts.ops)),
      user_timers_(std::make_unique<UserTimers>(*this)) {
  memory_ = std::move(parts.memory);
  loop_ = std::move(parts.loop);
  blocks_ = std::move(parts.blocks);
}

SessionHost::~SessionHost() = default;

std::size_t SessionHost::catch_up(Deadline now) {
  polling_ = true;
  const std::size_t delivered = loop().catch_up(now);
  polling_ = false;
  return delivered;
}

std::size_t SessionHost::serve_sessions() {
  // Sessions that become ready meanwhile wait for the next poll, which bounds this one.
  List<Scheduled> due;
  due.take_all(ready_);
  due.take_all(stalled_);
  std::size_t served = 0;
  while (Scheduled* const next = due.pop_front()) {
    static_cast<SessionCore&>(static_cast<Stream*>(next)->listener()).service();
    ++served;
  }
  if (served > 1) {
    shared_at_ = loop().now();
  }
  return served;
}

bool SessionHost::prepare_wait(Deadline deadline) {
  return ready_.empty() && loop().prepare_wait(deadline);
}

void SessionHost::fail_lost_transfers() {
  for (SessionCore& session : sessions_) {
    session.fail_lost_transfers();
  }
}

void SessionHost::refuse_calls() {
  for (SessionCore& session : sessions_) {
    session.begin_drain();
  }
  refuses_calls_ = true;
}

void SessionHost::drain(Deadline deadline) {
  draining_ = true;
  drain_deadline_ = deadline;
  for (SessionCore& session : sessions_) {
    session.begin_close(deadline, Errc::shut_down);
  }
}

void SessionHost::stop() {
  polling_ = true;
  loop().mailbox().close();
  // These sessions came too late to get a lane, so one round ends them.
  serve_sessions();
  user_timers_->stop();
  receives_.stop();
  handlers_.clear();
  polling_ = false;
  loop().drop_ports();
  blocks()->trim();
}

void SessionHost::join(SessionCore& session) {
  sessions_.push_back(session);
  counters_.sessions.add();
}

void SessionHost::leave(SessionCore& session) {
  List<SessionCore, InHost>::remove(session);
  List<Scheduled>::remove(session.stream());
  counters_.sessions.subtract();
}

}  // namespace railyard
