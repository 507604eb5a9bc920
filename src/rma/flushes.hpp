#pragma once

#include "operations/operations.hpp"

namespace railyard {

/// Holds each flush back until the puts, gets and atomics before it have ended. It then goes on as
/// a message, behind their notifications.
class Flushes : Immovable {
 public:
  explicit Flushes(Operations& ops) : ops_(ops) {}

  /// Whether a put, get or atomic is under way.
  [[nodiscard]] bool must_wait() const { return under_way_ != 0; }
  void hold(Op& flush) {
    flush.blockers = under_way_;
    flush.stage = Stage::blocked;
    held_.push_back(flush);
  }

  void on_started() { ++under_way_; }
  void on_ended(std::uint64_t serial) {
    --under_way_;
    for (Op* next = held_.front(); next != nullptr;) {
      Op& flush = *std::exchange(next, held_.next(*next));
      if (flush.serial > serial && --flush.blockers == 0) {
        ops_.start_message(flush);
      }
    }
  }

 private:
  Operations& ops_;
  List<Op> held_;
  std::size_t under_way_ = 0;
};

}  // namespace railyard
