#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include <railyard/railyard.hpp>

#include "soak/random/dice.hpp"

namespace railyard::soak {

/// How far a round has come. Each stage is announced before it takes effect.
enum class Stage : std::uint8_t {
  running,
  draining,  ///< Operations that were accepted before it must still succeed.
  breaking,  ///< Any operation may fail.
};

/// One operation, which its callback shares.
class Operation {
 public:
  Operation(std::string name, Deadline limit) : deadline(limit), name_(std::move(name)) {}

  /// `action` runs as the operation ends, and takes back what it has borrowed.
  void on_end(Function<void(const Status&)> action);
  void end(const Status& status);
  [[nodiscard]] bool ended() const { return ended_; }
  /// Ends the run if the operation has failed with no reason to.
  [[nodiscard]] const Status& verdict(Stage stage) const;

  // Only the thread that submits it uses these.
  const Deadline deadline;
  OperationId id = OperationId::none;
  bool accepted_in_time = false;  ///< while the round was running
  std::set<Errc> expected_errors;

 private:
  std::string name_;
  std::mutex mutex_;
  Function<void(const Status&)> on_end_;
  Status status_;
  bool overdue_ = false;
  std::atomic<bool> ended_ = false;
};

using SharedOperation = std::shared_ptr<Operation>;

inline Completion completion_of(SharedOperation operation) {
  return [operation = std::move(operation)](const Status& status) { operation->end(status); };
}

/// One thread's use of a session.
struct Caller {
  /// Has a deadline now and then.
  SharedOperation new_operation(std::string name);
  /// Repeats `attempt` while it says "try again". A refusal ends the operation.
  void submit(Operation& operation, const Function<Result<OperationId>()>& attempt);
  /// Cancels it after a moment, so that the cancel can meet it anywhere on its way.
  void cancel(Operation& operation);
  void wait_a_moment(const Operation& operation);
  const Status& wait_for(const Operation& operation) const;
  void wait_until(const Function<bool()>& condition) const;

  const std::atomic<Stage>& stage;
  Session session;
  /// The session's worker if it is this thread's. Otherwise other threads share the session.
  std::optional<Worker> own_worker;
  Dice dice;
};

}  // namespace railyard::soak
