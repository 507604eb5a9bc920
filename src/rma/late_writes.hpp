#pragma once

#include "operations/op.hpp"
#include "stream/stream.hpp"

namespace railyard {

/// Knows whether a put or atomic that has failed, or a write on a dead lane, could still change the
/// peer's memory. No other put or atomic may start until then, since it could be overwritten.
class LateWrites : Immovable {
 public:
  explicit LateWrites(Stream& stream) : stream_(stream) {}

  [[nodiscard]] bool may_land();
  /// A put or atomic has failed after some frames of it had left.
  void on_failed(const Op& op);
  /// Asks the target to say when it has finished with those, if that is due.
  void pump();
  void on_settled() { settling_ -= settling_ != 0 ? 1 : 0; }
  /// Must be called now and then: a mark that was left for 2^31 frames would seem to lie ahead.
  void review();

 private:
  Stream& stream_;
  /// Frames before this may belong to an operation that has failed.
  std::optional<std::uint32_t> failed_end_;
  unsigned settling_ = 0;  ///< questions whether failed puts have stopped landing
  bool owes_settling_ = false;
};

}  // namespace railyard
