#pragma once

#include <algorithm>
#include <vector>

#include "stream/context.hpp"
#include "stream/lane_state.hpp"

namespace railyard {

/// Waits, up to `fence-timeout`, for a peer on this host that is in the middle of reading a buffer
/// which has been withdrawn from it. The peer copies a put straight into its region, so a source
/// that changed under it would stay there.
class Readers : Immovable {
 public:
  Readers(const WorkerContext& worker, Function<void()> on_gone)
      : worker_(worker), on_gone_(std::move(on_gone)) {}

  [[nodiscard]] bool empty() const { return gates_.empty(); }

  void await(const LaneState& lane) {
    if (lane.gate && lane.gate->lent_reads() != nullptr &&
        lane.gate->lent_reads()->is_being_read() &&
        std::ranges::find(gates_, lane.gate) == gates_.end()) {
      gates_.push_back(lane.gate);
      due_ = worker_.loop().now() + worker_.settings().fence_timeout;
      review_later();
    }
  }
  /// Stops waiting. The peer then wipes what it is reading.
  void disown() {
    for (const auto& gate : std::exchange(gates_, {})) {
      gate->lent_reads()->disown_read();
    }
    timer_.stop();
    on_gone_();
  }

 private:
  void review_later() {
    worker_.loop().timers().start(timer_,
                                  std::min(due_, worker_.loop().now() + pmd::read_review_interval));
  }
  void review() {
    std::erase_if(gates_, [](const auto& gate) { return !gate->lent_reads()->is_being_read(); });
    if (gates_.empty() || worker_.loop().now() >= due_) {
      disown();
    } else {
      review_later();
    }
  }

  const WorkerContext& worker_;
  Function<void()> on_gone_;
  std::vector<std::shared_ptr<pmd::Gate>> gates_;  ///< their lanes may have closed
  Deadline due_{};
  Timer timer_ = Timer::calling<&Readers::review>(this);
};

}  // namespace railyard
