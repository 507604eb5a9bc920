#include "connect/path.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace railyard {

PathAttributes attributes_of(const pmd::RailInfo& local, const Position& position,
                             const Health& link_health, const pmd::RailInfo& remote,
                             const Health& health) {
  return {.failed = health.failed() || link_health.damped(),
          .priority = local.priority + std::min(remote.priority, UINT_MAX - local.priority),
          .type = local.nid.net.type,
          .degraded = health.degraded() || link_health.degraded(),
          .local = position,
          .peer_numa_node = remote.numa_node,
          .peer_gpu_distances = remote.gpu_distances};
}

void Path::follow(const LocalRail& rail, pmd::RailInfo info) {
  local = std::move(info);
  position = rail.position;
  link_health = rail.health;
  fault = rail.fault;
}

LaneConfig Path::config() const {
  using enum LaneConfig::AdminState;
  const LaneConfig::AdminState admin_state = leaving() ? drain : serve;
  return {.admin_state = up() ? admin_state : close,
          .attributes = attributes_of(local, position, link_health, remote, health),
          .recovering = health.score() != Health::full,
          .may_widen = width(true) > width(false),
          .fault = fault};
}

unsigned Path::width(bool busy) const {
  const auto [fewer, more] = std::minmax(local.lanes, remote.lanes);
  if (local.nid.net.traits().same_host) {
    return 1;
  }
  if (local.lanes_are_set != remote.lanes_are_set) {
    return (local.lanes_are_set ? local : remote).lanes;
  }
  if (local.lanes_are_set) {
    return fewer;
  }
  // A slow link cannot fill a fast one, but a bond at either end needs more than one lane.
  return busy ? std::min(more, 2 * fewer) : 1;
}

std::string Path::name() const {
  return fmt::format("{} to {}", local.nid.to_string(), remote.nid.to_string());
}

}  // namespace railyard
