#include "efa_pmd/lane_shared.hpp"

#include "efa_pmd/lane_control.hpp"

namespace railyard::efa {

void LaneShared::post_to_lane(LaneEvent event) const {
  event.token = token;
  inbox->post(std::move(event));
}

void LaneShared::post_to_control(Function<void(LaneControl&)> task) const {
  slow_path_->post([control = control_, task = std::move(task)] {
    if (const auto live = control.lock()) {
      task(*live);
    }
  });
}

AddressHandle LaneShared::take_first_handle() {
  const std::scoped_lock lock(mutex_);
  return std::move(first_handle_);
}

void LaneShared::fence(bool both_ways) {
  rdma_qp->fence(rdma_use, both_ways);
  post_to_lane(
      {.kind = LaneEvent::Kind::ended,
       .reason = Error(Errc::closed,
                       "the lane was fenced, to take back memory that the peer could reach")});
  // The FIN does not go through the lane, whose worker may not be polled.
  post_to_control([](LaneControl& control) { control.send_fin({}); });
}

}  // namespace railyard::efa
