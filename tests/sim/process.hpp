#pragma once

#include <stdexcept>

#include "session/host.hpp"
#include "sim/driver.hpp"

namespace railyard::sim {

template <class T>
T or_throw(Result<T> result) {
  if (!result) {
    throw std::runtime_error(result.error().message());
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

/// Each operation of a run has a handler to itself, so that even an empty message says which it is.
inline constexpr std::size_t most_operations = 2048;

class Application : Immovable {
 public:
  virtual void on_accept(const Session& session, Bytes greeting) = 0;
  virtual void on_session(const Session& session, SessionEvent event) = 0;
  virtual void on_message(HandlerId id, const Message& message) = 0;
  virtual void on_call(HandlerId id, const Message& message, Responder responder) = 0;

 protected:
  Application() = default;
  ~Application() = default;
};

/// A real worker. Its pools are costly to make, so it serves one run after another.
struct Worker : Immovable {
  static constexpr std::size_t profiles = 8;

  /// The profile picks the settings, from the defaults to the tightest that are allowed.
  static std::size_t draw_profile(Random& random, bool has_backlog);

  explicit Worker(std::size_t profile);
  ~Worker();

  std::shared_ptr<MemoryDomain> memory = std::make_shared<MemoryDomain>();
  std::shared_ptr<SessionHost> host;
  Application* application = nullptr;
  SessionControl* slow_path = nullptr;
};

/// One side of a run: a worker, its rails, and when it gets the CPU.
class Process : Immovable {
 public:
  /// `lag` is the longest that the worker takes to notice work.
  Process(World& world, char name, Worker& its_worker, std::vector<Rail> its_rails, Duration lag);
  ~Process();

  [[nodiscard]] SessionHost& host() const { return *worker.host; }
  [[nodiscard]] char name() const { return nic.name; }

  /// The worker sleeps whenever a poll finds nothing, so a missing wake-up shows as a hang.
  Deadline next_poll();
  void poll();
  void pause(Duration time);
  /// The time by which the worker has had a few polls since `time`.
  [[nodiscard]] Deadline polled_after(Deadline time) const;

  void post(Function<void()> task);
  /// Runs `action` as the worker's own thread would, or as any other.
  template <class Action>
  void act(bool as_worker, const Action& action) {
    const bool was_worker = host().owner().is_caller();
    set_owner(as_worker);
    if (as_worker) {
      take_turn();
    }
    action();
    set_owner(was_worker);
    nic.has_work = true;
  }

  /// Once its sessions are down. False if there is one.
  bool check_for_leaks();

  Worker& worker;
  /// One thread, which sometimes has the worker and sometimes not, stands for all. So its
  /// operations share one order.
  bool takes_turns = false;
  Nic nic;
  std::vector<Rail> rails;
  const std::shared_ptr<Port> port;
  const std::shared_ptr<LaneCounters> counters = std::make_shared<LaneCounters>();  ///< of all

 private:
  void set_owner(bool is_caller) const;
  void take_turn();

  World& world_;
  Duration lag_;
  Deadline wakes_at_ = no_deadline;
  Deadline paused_until_{};
};

}  // namespace railyard::sim
