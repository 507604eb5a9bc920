#pragma once

#include <memory>

#include "base/list.hpp"
#include "ib_pmd/address.hpp"
#include "ib_pmd/connected_qp.hpp"
#include "ib_pmd/link_width.hpp"
#include "ib_pmd/rail.hpp"

namespace railyard::ib {

/// What all of a rail's connections share. The slow path owns it.
struct LocalEnd {
  pmd::RailContext& context;
  std::shared_ptr<verbs::Device> device;
  std::uint8_t port_number;
  Settings settings;
  /// It is empty if rdma_cm is missing, or cannot serve the device.
  std::optional<verbs::CmChannel> channel;
  /// The last address that the port had.
  PortAddress address{};
  Metadata metadata{};
  LinkWidth link{};
  List<ConnectedQp> qps{};
  bool has_bypassed_cm = false;

  /// The port's name, such as `mlx5_0:1`.
  [[nodiscard]] std::string name() const {
    return device->name() + ":" + std::to_string(port_number);
  }

  /// The largest MTU that the settings and the port allow.
  [[nodiscard]] ibv_mtu mtu() const {
    // On RoCE it follows the interface's, and no event tells of that.
    const auto port = device->port(port_number);
    return port ? std::min(settings.mtu, port->active_mtu) : settings.mtu;
  }

  /// The terms of an RC lane, to which XRC adds.
  [[nodiscard]] CmTerms terms(std::uint32_t tag, unsigned lane_index) const {
    return {.tag = tag, .mtu = mtu() & 7U, .lane_index = lane_index % pmd::max_lanes_per_pair};
  }

  [[nodiscard]] CachedPath new_path() const {
    return {context.state<Hooks>().path_records, address.fabric, settings};
  }

  std::shared_ptr<ConnectedQp> add_qp(std::unique_ptr<QueuePair> pair, verbs::CmId id) {
    auto qp = ConnectedQp::create(std::move(pair), std::move(id), context.loop.inbox());
    qps.push_back(*qp);
    return qp;
  }
};

/// How many RDMA reads a queue pair serves, and issues, at once.
struct ReadDepths {
  static ReadDepths of(const verbs::Device& device) {
    const auto capped = [](int limit) { return static_cast<std::uint8_t>(std::min(limit, 16)); };
    return {capped(device.limits().max_qp_rd_atom), capped(device.limits().max_qp_init_rd_atom)};
  }

  std::uint8_t responder;
  std::uint8_t initiator;
};

/// The RNR retry count that means no limit. A peer that does not poll for long is still alive.
inline constexpr std::uint8_t retry_for_ever = 7;

}  // namespace railyard::ib
