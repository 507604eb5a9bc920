#include "rma/gpu_lanes.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_gpu_pairs = 512;
constexpr auto time_to_connect = std::chrono::seconds(1);

}  // namespace

/// Returns null if the peer cannot be told now, or too many pairs of GPUs are known.
GpuLanes::Known* GpuLanes::find_or_add(const Gpus& gpus, bool tell_peer) {
  if (const auto found = std::ranges::find(known_, gpus, &Known::gpus); found != known_.end()) {
    return &*found;
  }
  if (known_.size() == most_gpu_pairs ||
      (tell_peer && !stream_.send(wire::Kind::lane_request,
                                  bytes_of(wire::LaneRequest{*gpus.local, *gpus.peer})))) {
    return nullptr;
  }
  stream_.listener().request_lanes(gpus);
  return &known_.emplace_back(gpus, stream_.worker().loop().read_clock() + time_to_connect);
}

bool GpuLanes::should_wait(const Gpus& gpus, const LaneState& best) {
  if (gpus == Gpus{} || best.driver->capabilities().same_host != nullptr) {
    return false;
  }
  const bool accepted = !stream_.is_connector();
  Known* const known = find_or_add(gpus, accepted && gpus.local && gpus.peer);
  if (known == nullptr || stream_.worker().loop().now() >= known->patience_ends) {
    return false;
  }
  const auto nearness = [](const PathCost& cost) {
    return std::tuple(cost.priority, cost.type, cost.gpu_distance, cost.peer_gpu_distance);
  };
  if (!known->best ||
      nearness(cost_of(best.config.attributes, {.gpus = gpus})) > nearness(*known->best)) {
    return true;
  }
  known->patience_ends = {};  // Never again, so that a failover is not held up.
  return false;
}

void GpuLanes::on_best(const Gpus& gpus, const PathCost& best) {
  std::ranges::find(known_, gpus, &Known::gpus)->best = best;
}

void GpuLanes::on_request(const wire::LaneRequest& request) {
  find_or_add({.local = request.receivers_gpu, .peer = request.senders_gpu}, false);
}

}  // namespace railyard
