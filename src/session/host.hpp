#pragma once

#include <memory>

#include "messages/receiver.hpp"
#include "session/control.hpp"

namespace railyard {

struct InHost;
class UserTimers;
class WorkerCore;

/// One worker's sessions, and the loop that drives them. The worker owns it, and sessions keep it
/// alive.
class SessionHost : public WorkerContext {
 public:
  struct Parts {
    unsigned index = 0;
    SessionSettings settings{};
    std::shared_ptr<const MemoryDomain> memory{};
    std::shared_ptr<SessionControl> control{};
    std::unique_ptr<PollLoop> loop{};
    std::shared_ptr<BlockPool> blocks{};
    std::unique_ptr<OpPool> ops{};
    int numa_node = 0;
  };

  /// Adds the loop and the pools to `parts`.
  static Result<std::shared_ptr<SessionHost>> create(Parts parts, int numa_node);
  explicit SessionHost(Parts parts);
  ~SessionHost();

  [[nodiscard]] SessionControl& control() const { return *control_; }
  [[nodiscard]] OpPool& ops() const { return *ops_; }
  Handlers& handlers() { return handlers_; }
  ReceiveBudget& receive_budget() { return receive_budget_; }
  [[nodiscard]] UserTimers& user_timers() const { return *user_timers_; }
  /// Any thread may use these as far as their own comments say.
  Receives& receives() { return receives_; }

  /// Makes the calling thread the worker. If it gives true, the thread must `catch_up` before it
  /// starts anything, or it could overtake its own mail.
  bool adopt() {
    owner_.become();
    blocks()->owner.become();
    return loop().mailbox().has_mail();
  }
  /// Delivers all the mail that has been sent so far, and says how much.
  std::size_t catch_up(Deadline now);
  void abandon() {
    owner_.resign();
    blocks()->owner.resign();
  }

  std::size_t poll(unsigned tries = 1) { return poll(loop().read_clock(), tries); }
  /// Sessions know no other time than this.
  std::size_t poll(Deadline now, unsigned tries = 1) {
    polling_ = true;
    std::size_t work = loop().poll(now, ready_.empty() ? tries : 1);
    if (!ready_.empty() || (work != 0 && !stalled_.empty())) {
      work += serve_sessions();
    }
    if (work != 0) {
      handlers_.release_replaced();
    }
    polling_ = false;
    return work;
  }
  bool prepare_wait(Deadline deadline);

  /// Fails the transfers whose local region has been destroyed.
  void fail_lost_transfers();

  /// The first step of a shutdown. Sessions stay open, for the sake of the accepted calls.
  void refuse_calls();
  /// Any thread may ask these two.
  [[nodiscard]] bool refuses_calls() const { return refuses_calls_; }
  [[nodiscard]] bool has_answered_all_calls() const {
    return refuses_calls_ && counters_.deferred_calls.get() == 0;
  }
  /// The second step. Closes every session, and those that come later.
  void drain(Deadline deadline);
  [[nodiscard]] bool draining() const { return draining_; }
  [[nodiscard]] bool drained() const { return draining_ && sessions_.empty(); }
  /// Once drained: ends what is still in the mailbox, and lets go of ports and callbacks.
  void stop();
  void note_cut_short() { cut_short_ = cut_short_ || loop().now() >= drain_deadline_; }
  [[nodiscard]] bool cut_short() const { return cut_short_; }

  // Sessions call these.

  void join(SessionCore& session);
  void leave(SessionCore& session);

  /// What polls this, so that a blocking call can do so while no thread has it.
  std::weak_ptr<WorkerCore> worker;
  /// Session events beyond the capacity of their completion queue, which stop new sessions.
  std::atomic<std::size_t> excess_events = 0;

 private:
  std::size_t serve_sessions();

  std::shared_ptr<SessionControl> control_;
  std::unique_ptr<OpPool> ops_;
  bool draining_ = false;
  Deadline drain_deadline_ = no_deadline;
  std::atomic<bool> refuses_calls_ = false;
  std::atomic<bool> cut_short_ = false;
  List<SessionCore, InHost> sessions_;
  ReceiveBudget receive_budget_;
  Receives receives_{*this};
  Handlers handlers_;
  std::unique_ptr<UserTimers> user_timers_;
};

}  // namespace railyard
