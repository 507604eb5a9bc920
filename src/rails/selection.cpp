#include "rails/selection.hpp"

#include <array>
#include <climits>

namespace railyard {
namespace {

unsigned distance_at(const std::vector<unsigned>& distances, int index, unsigned if_unknown) {
  const bool known = index >= 0 && index < std::ssize(distances);
  return known ? distances[static_cast<unsigned>(index)] : if_unknown;
}

unsigned distance_to(std::optional<unsigned> gpu, const std::vector<unsigned>& distances) {
  return gpu ? distance_at(distances, static_cast<int>(*gpu), UINT_MAX) : 0;
}

}  // namespace

PathCost cost_of(const PathAttributes& pair, const Placement& buffers) {
  const bool peer_known =
      pair.peer_numa_node != unknown_numa_node && buffers.peer_numa_node != unknown_numa_node;
  // The distance counts from the NIC's own node. A NIC on no node is as near as any, or it would
  // never be used.
  const std::vector<unsigned>& distances = pair.local.numa_distances;
  const unsigned nearest = distance_at(distances, pair.local.numa_node, 0);
  return {
      .failed = pair.failed,
      .priority = pair.priority,
      .type = pair.type,
      .degraded = pair.degraded,
      .gpu_distance = distance_to(buffers.gpus.local, pair.local.gpu_distances),
      .peer_gpu_distance = distance_to(buffers.gpus.peer, pair.peer_gpu_distances),
      .numa_distance = std::max(distance_at(distances, buffers.numa_node, 0), nearest) - nearest,
      .peer_is_far = peer_known && pair.peer_numa_node != buffers.peer_numa_node};
}

std::string_view why_outranked(const PathCost& worse, const PathCost& better) {
  const auto steps = std::to_array<std::pair<bool, std::string_view>>({
      {worse.failed != better.failed, "it has failed"},
      {worse.priority != better.priority, "another rail has a better priority"},
      {worse.type != better.type, "another rail has a faster driver"},
      {worse.degraded != better.degraded, "it is degraded"},
      {worse.gpu_distance != better.gpu_distance, "another rail is nearer to the GPU"},
      {worse.peer_gpu_distance != better.peer_gpu_distance,
       "another rail is nearer to the peer's GPU"},
      {worse.numa_distance != better.numa_distance, "another rail is on a nearer NUMA node"},
      {worse.peer_is_far != better.peer_is_far, "another of the peer's rails is nearer to it"},
  });
  for (const auto& [differs, reason] : steps) {
    if (differs) {
      return reason;
    }
  }
  return {};
}

}  // namespace railyard
