#pragma once

// How Python waits for the library's operations. Ending one takes no GIL, so a busy interpreter
// holds up no worker.

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "bindings.hpp"

namespace railyard::python {

/// Makes an operation's result, later and with the GIL.
using Value = Function<nb::object()>;
/// The code of a failure that nobody has asked for, which the session's next flush reports.
using Unreported = std::atomic<std::optional<Errc>>;

/// What an `Operation` shares with its callback. Either may outlive the other.
struct Ending {
  Ending() = default;
  Ending(const Ending&) = delete;
  Ending& operator=(const Ending&) = delete;
  ~Ending();

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<CompletionQueue::Slot> event_loops;  ///< under `mutex`
  std::atomic<bool> done = false;                  ///< publishes the next two
  Status status;
  Value value;

  // The callback never touches these.
  Reference borrowed;
  std::shared_ptr<Unreported> unreported;
};

/// An operation's callback. If the library drops it uncalled, the operation ends all the same.
class Finisher {
 public:
  explicit Finisher(std::shared_ptr<Ending> ending) noexcept : ending_(std::move(ending)) {}
  Finisher(Finisher&&) noexcept = default;
  Finisher& operator=(Finisher&&) = delete;
  ~Finisher();

  void operator()(const Status& status, Value value = {});

 private:
  std::shared_ptr<Ending> ending_;
};

/// Python makes this before it submits the operation, so that no signal can come between the
/// submission and the means to cancel it. Every member needs the GIL.
class Operation {
 public:
  /// `borrowed` is None, or is kept alive until the operation has ended.
  explicit Operation(nb::handle borrowed);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  /// Gives `submit` the callback. It throws if the operation is refused, and may then be repeated.
  /// Otherwise it returns what cancels the operation.
  void start(const Function<Function<void()>(Finisher)>& submit,
             std::shared_ptr<Unreported> unreported = {});

  /// One that has not started has nothing to wait for, and counts as done.
  [[nodiscard]] bool done() const { return !ending_ || ending_->done; }
  /// Meanwhile it polls `polled`, unless that is null.
  [[nodiscard]] bool wait(double deadline, const Worker* polled) const;
  /// Has `context` put in the queue when the operation ends.
  void watch(const CompletionQueue& queue, std::uint64_t context) const;
  void cancel() const;
  /// Returns the result of an operation that has ended, or raises its error.
  nb::object result();

 private:
  Reference borrowed_;
  std::shared_ptr<Ending> ending_;
  Function<void()> cancel_;
  Deadline spin_until_;
  nb::object result_ = nb::none();
};

}  // namespace railyard::python
