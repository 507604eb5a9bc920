#pragma once

#include <memory>

#include "base/guarded.hpp"
#include "base/log.hpp"
#include "lcore/poll_loop.hpp"
#include "memory/region.hpp"
#include "session/control.hpp"
#include "session/handlers.hpp"
#include "session/op.hpp"
#include "session/settings.hpp"

namespace railyard {

/// What belongs to no lane.
struct WorkerCounters {
  Counter sessions;
  Counter lanes;
  Counter callback_exceptions;
  Counter stalled_sessions;  ///< that wait for room in the receive budget
  Counter deferred_calls;    ///< of peers, that a handler has left to be answered later
};

class Receiver;
struct AwaitsOverdraft;
struct InHost;
struct NeedsService;

/// What one worker's sessions share, and the loop that drives them. The worker owns it; other
/// threads may use the pools, the mailbox and the counters. Sessions keep it alive.
class SessionHost : Immovable {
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

  [[nodiscard]] unsigned index() const { return parts_.index; }
  [[nodiscard]] int numa_node() const { return parts_.numa_node; }
  [[nodiscard]] const SessionSettings& settings() const { return parts_.settings; }
  [[nodiscard]] const MemoryDomain& memory() const { return *parts_.memory; }
  [[nodiscard]] const std::shared_ptr<const MemoryDomain>& shared_memory() const {
    return parts_.memory;
  }
  [[nodiscard]] SessionControl& control() const { return *parts_.control; }
  [[nodiscard]] PollLoop& loop() const { return *parts_.loop; }
  [[nodiscard]] const std::shared_ptr<BlockPool>& blocks() const { return parts_.blocks; }
  [[nodiscard]] OpPool& ops() const { return *parts_.ops; }
  unsigned& credit_pool() { return credit_pool_; }
  KnownHost& known_host() { return known_host_; }
  Handlers& handlers() { return handlers_; }
  WorkerCounters& counters() { return counters_; }
  [[nodiscard]] const Owner& owner() const { return owner_; }

  /// Makes the calling thread the worker, after delivering the mail that came before.
  void adopt();
  void abandon();

  /// Whether callbacks may be running.
  [[nodiscard]] bool polling() const { return polling_; }
  std::size_t poll(unsigned tries = 1) { return poll(loop().read_clock(), tries); }
  /// Sessions know no other time than this.
  std::size_t poll(Deadline now, unsigned tries = 1) {
    polling_ = true;
    std::size_t work = loop().poll(now, ready_.empty() ? tries : 1);
    if (work != 0 || !ready_.empty()) {
      work += serve_sessions();
    }
    polling_ = false;
    return work;
  }
  bool prepare_wait(Deadline deadline);
  /// For traffic and tasks, which keep a worker awake. Timers and probes do not.
  void note_activity() { active_ = true; }
  bool take_activity() { return std::exchange(active_, false); }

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

  // For sessions.

  void join(SessionCore& session);
  void leave(SessionCore& session);
  /// `service` is due in this poll or the next.
  void schedule(SessionCore& session);
  /// It is due after the next work on any port, which may have made room in a lane.
  void stall(SessionCore& session);

  /// The sessions whose next message fits only as the receive budget's overdraft, in their turn.
  List<Receiver, AwaitsOverdraft>& overdraft_queue() { return overdraft_queue_; }
  /// Rations the log's lines, since a spent budget may hold up thousands of sessions.
  bool may_warn_of_budget();

  /// False if it threw.
  template <class Callback>
  bool run(const Callback& callback) {
    if (!run_guarded(callback)) [[unlikely]] {
      counters_.callback_exceptions.add();
      return false;
    }
    return true;
  }

 private:
  std::size_t serve_sessions();

  Parts parts_;
  Owner owner_;
  bool polling_ = false;
  bool active_ = false;
  bool draining_ = false;
  Deadline drain_deadline_ = no_deadline;
  std::atomic<bool> refuses_calls_ = false;
  std::atomic<bool> cut_short_ = false;
  unsigned credit_pool_;
  List<SessionCore, InHost> sessions_;
  List<SessionCore, NeedsService> ready_;
  List<SessionCore, NeedsService> stalled_;
  List<Receiver, AwaitsOverdraft> overdraft_queue_;
  Deadline next_budget_warning_{};
  KnownHost known_host_;
  Handlers handlers_;
  WorkerCounters counters_;
};

}  // namespace railyard
