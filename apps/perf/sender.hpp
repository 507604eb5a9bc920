#pragma once

#include <cstdint>
#include <vector>

#include <railyard/session.hpp>

#include "base/immovable.hpp"
#include "perf/checker.hpp"
#include "perf/histogram.hpp"
#include "perf/memory.hpp"
#include "perf/plan.hpp"

namespace railyard::perf {

/// Issues a plan's operations, within its depth. It belongs to the session's worker, and must
/// outlive its operations.
class Sender : Immovable {
 public:
  /// Messages and calls go to `handler`. What verified gets fetch is judged by `fetched`.
  Sender(const Plan& plan, Session session, HandlerId handler, Memory memory, Checker& fetched);

  /// Names the peer's buffer for puts and gets.
  void set_remote_key(const Key& key) { remote_ = key; }
  /// Issues until `issued()` is `total`, or there is no room.
  void issue(std::uint64_t total);

  [[nodiscard]] std::uint64_t issued() const { return issued_; }
  /// A plain send or put counts as soon as it is accepted.
  [[nodiscard]] std::uint64_t completed() const { return completed_; }
  /// The first failure.
  [[nodiscard]] const Status& status() const { return status_; }
  /// For `pages`: the nanoseconds of each call that was accepted.
  Histogram& submit_times() { return submit_times_; }

 private:
  /// `submit_one` takes the operation's number.
  template <class Submit>
  void issue_each(std::uint64_t total, Submit submit_one);
  void issue_bursts(std::uint64_t total);
  void issue_tracked(std::uint64_t total);
  /// Gives a verified operation a slot of its own, with its payload in place.
  bool claim_slot(std::uint64_t number);
  Result<OperationId> submit(std::uint64_t number);
  Result<OperationId> submit_timed(std::uint64_t number);
  void on_completion(std::uint64_t number, const Error* error);

  template <class T>
  bool accepted(const Result<T>& result);
  void point_at(std::size_t slot);

  Plan plan_;
  Session session_;
  HandlerId handler_;
  Memory memory_;
  Checker& fetched_;
  Key remote_;

  // The arguments of the next operation, built ahead of time.
  std::vector<Bytes> pages_;
  std::vector<Range> ranges_;
  std::vector<OutgoingMessage> burst_;

  std::uint64_t issued_ = 0;
  std::uint64_t completed_ = 0;
  std::vector<std::uint64_t> slot_owners_;  ///< an operation's number, or 0
  Status status_;
  Histogram submit_times_;
};

}  // namespace railyard::perf
