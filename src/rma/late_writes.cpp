#include "rma/late_writes.hpp"

namespace railyard {

bool LateWrites::may_land() {
  review();
  return owes_settling_ || settling_ != 0 || failed_end_ || stream_.monitor().writes_may_land();
}

void LateWrites::on_failed(const Op& op) {
  failed_end_ = stream_.next_number();
  // The target copies these some time after their frames have arrived.
  owes_settling_ =
      owes_settling_ || op.exposed || (op.transfer && op.transfer->segments.reach_peers_device());
}

/// An empty get is answered in turn, after all that the target has received has been copied.
void LateWrites::pump() {
  if (owes_settling_ &&
      stream_.send(wire::Kind::get, bytes_of(wire::Request{}), wire::flag::last)) {
    owes_settling_ = false;
    ++settling_;
  }
}

void LateWrites::review() {
  if (failed_end_ && stream_.received_up_to(*failed_end_)) {
    failed_end_.reset();
  }
}

}  // namespace railyard
