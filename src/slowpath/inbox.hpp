#pragma once

#include <memory>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"

namespace railyard {

/// The way into an event loop from other threads. It is shared, and outlives the loop.
class Inbox : Immovable {
 public:
  static Result<std::shared_ptr<Inbox>> create();
  explicit Inbox(Fd signal);
  ~Inbox();

  /// Any thread may post, and tasks run in order. Once the inbox is closed a task is destroyed
  /// instead, so what it owns must clean up by itself.
  void post(Function<void()> task);

  // Only the loop calls these.
  [[nodiscard]] int fd() const { return signal_.get(); }
  void run();
  void close();

 private:
  struct Queue;

  void discard();

  Fd signal_;
  std::unique_ptr<Queue> queue_;
};

}  // namespace railyard
