#pragma once

#include <memory>

#include "base/guarded.hpp"
#include "base/list.hpp"
#include "lcore/poll_loop.hpp"
#include "memory/blocks.hpp"
#include "memory/providers.hpp"
#include "memory/region.hpp"
#include "stream/settings.hpp"

namespace railyard {

/// The counters that belong to no lane.
struct WorkerCounters {
  Counter sessions;
  Counter lanes;
  Counter callback_exceptions;
  Counter stalled_sessions;  ///< that wait for room in the receive budget
  Counter deferred_calls;    ///< of peers, that a handler has left to be answered later
  Counter unexpected_bytes;  ///< of tagged messages that wait for a receive
  Counter backlog_operations;
};

class Scheduled;

/// What every part of a session may use of its worker. Other threads may use the pools, the mailbox
/// and the counters.
class WorkerContext : Immovable {
 public:
  [[nodiscard]] unsigned index() const { return index_; }
  [[nodiscard]] int numa_node() const { return numa_node_; }
  [[nodiscard]] const SessionSettings& settings() const { return settings_; }
  [[nodiscard]] const MemoryDomain& memory() const { return *memory_; }
  [[nodiscard]] const std::shared_ptr<const MemoryDomain>& shared_memory() const { return memory_; }
  [[nodiscard]] PollLoop& loop() const { return *loop_; }
  [[nodiscard]] const std::shared_ptr<BlockPool>& blocks() const { return blocks_; }
  [[nodiscard]] const Owner& owner() const { return owner_; }
  Owner& owner() { return owner_; }
  unsigned& credit_pool() { return credit_pool_; }
  WorkerCounters& counters() { return counters_; }

  /// Whether callbacks may be running.
  [[nodiscard]] bool polling() const { return polling_; }
  /// Whether a recent poll served more than one session.
  [[nodiscard]] bool is_shared() const {
    return loop_->now() < shared_at_ + std::chrono::milliseconds(10);
  }
  /// Traffic and tasks keep a worker awake. Timers and probes do not.
  void note_activity() { active_ = true; }
  bool take_activity() { return std::exchange(active_, false); }

  /// Any thread: whether a payload is known to be the host's, without asking a device provider.
  [[nodiscard]] bool is_known_host(Bytes payload) const {
    return !may_have_devices() || (owner_.is_caller() && known_host_.holds(payload.data()));
  }
  /// Any thread: finds where a payload lies.
  Result<DevicePlace> locate(Bytes payload) {
    return is_known_host(payload)
               ? Result<DevicePlace>()
               : memory_->registry->locate(payload, owner_.is_caller() ? &known_host_ : nullptr);
  }

  /// Any thread: whether a payload is the host's. False too if that cannot be found out.
  [[nodiscard]] bool is_on_host(Bytes payload) {
    return is_known_host(payload) || is_found_on_host(payload);
  }

  /// Keeps keys live, and borrowed buffers from being taken back, for as long as the result lives.
  [[nodiscard]] KeyTable::Reader read_keys() const { return {*memory_->keys, index_}; }

  /// Runs a callback of the application's. False if it threw.
  template <class Callback>
  bool run(const Callback& callback) {
    if (!run_guarded(callback)) [[unlikely]] {
      counters_.callback_exceptions.add();
      return false;
    }
    return true;
  }

 protected:
  friend class Scheduled;

  WorkerContext(unsigned index, int numa_node, const SessionSettings& settings)
      : credit_pool_(settings.credit_pool),
        index_(index),
        numa_node_(numa_node),
        settings_(settings) {}
  ~WorkerContext() = default;

  [[gnu::noinline]] bool is_found_on_host(Bytes payload) {
    const Result<DevicePlace> place = locate(payload);
    return place && !*place;
  }

  Owner owner_;
  bool polling_ = false;
  bool active_ = false;
  unsigned credit_pool_;
  Deadline shared_at_ = Deadline::min();
  const unsigned index_;
  const int numa_node_;
  const SessionSettings settings_;
  std::shared_ptr<const MemoryDomain> memory_;
  std::unique_ptr<PollLoop> loop_;
  std::shared_ptr<BlockPool> blocks_;
  List<Scheduled> ready_;
  List<Scheduled> stalled_;
  KnownHost known_host_;
  WorkerCounters counters_;
};

/// A session's place in its worker's queue for service, which comes at the end of a poll.
class Scheduled : public ListHook<> {
 public:
  explicit Scheduled(WorkerContext& worker) : worker_(worker) {}

  [[nodiscard]] WorkerContext& worker() const { return worker_; }

  /// Asks for a service in this poll or the next.
  void schedule() {
    if (!scheduled_) {
      scheduled_ = true;
      worker_.ready_.push_back(*this);
    }
  }
  /// Asks for one after the next work on any port, which may have made room in a lane.
  void schedule_after_work() {
    if (!scheduled_) {
      worker_.stalled_.push_back(*this);
    }
  }
  /// Keeps the worker awake and the session served, for something that no event will report.
  void poll_again() {
    polls_again_ = true;
    worker_.note_activity();
  }
  bool take_poll_again() { return std::exchange(polls_again_, false); }
  /// While this is set, `schedule` does nothing: a service is under way, or none may follow.
  void set_scheduled(bool scheduled) { scheduled_ = scheduled; }

 protected:
  WorkerContext& worker_;
  bool scheduled_ = false;
  bool polls_again_ = false;
};

}  // namespace railyard
