#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/counter.hpp"
#include "base/immovable.hpp"
#include "stream/wire.hpp"

namespace railyard {

/// The peer's calls for which the application holds a responder. A call is open until it is
/// answered, or its caller gives up. The worker owns this, save where a comment says "any thread".
class OpenCalls : Immovable {
 public:
  /// `deferred` counts the worker's calls that are still open after their handlers have returned.
  explicit OpenCalls(Counter& deferred) : deferred_count_(deferred) {}

  /// A call has come. False if that makes too many whose replies have not left.
  [[nodiscard]] bool on_call() { return ++unreplied_ <= wire::max_open_calls; }
  void on_reply_sent() { --unreplied_; }
  [[nodiscard]] bool owes_replies() const { return unreplied_ != 0; }

  /// Most calls are answered between these two, and so never enter a table.
  void begin_handler(std::uint64_t call) { running_ = call; }
  void end_handler() {
    if (running_) {
      defer();
    }
  }

  [[nodiscard]] bool is_running(std::uint64_t call) const { return running_ == call; }
  [[nodiscard]] bool is_open(std::uint64_t call) const {
    return running_ == call || is_deferred(call);
  }
  /// The responder has been used. False if the caller has given up, and so has had its reply.
  bool answer(std::uint64_t call) {
    if (running_ != call) {
      return answer_deferred(call);
    }
    running_.reset();
    return true;
  }
  /// Notes that the caller has given up. Returns false if the call has been answered already.
  bool abandon(std::uint64_t call);
  /// Any thread may ask.
  [[nodiscard]] bool is_abandoned(std::uint64_t call) const;

  /// Gives back the memory that a burst of calls has left behind.
  void trim() { deferred_.shrink_to_fit(); }
  void clear();

 private:
  void defer();
  [[nodiscard]] bool is_deferred(std::uint64_t call) const;
  bool answer_deferred(std::uint64_t call);
  bool remove_deferred(std::uint64_t call);

  unsigned unreplied_ = 0;
  std::optional<std::uint64_t> running_;
  std::vector<std::uint64_t> deferred_;  ///< sorted, and bounded by `wire::max_open_calls`
  Counter& deferred_count_;
  mutable std::mutex mutex_;  ///< for `abandoned_`
  std::set<std::uint64_t> abandoned_;
};

}  // namespace railyard
