#include "tcp_pmd/lane_count.hpp"

#include <algorithm>
#include <array>

#include "pmd/rail.hpp"

namespace railyard::tcp {
namespace {

// A flow stays on one receive queue and one path, and clouds cap it at about this.
constexpr unsigned flow_gbits = 10;
// EC2's cap outside a cluster placement group.
constexpr unsigned ena_flow_gbits = 5;
// A worker copies every byte, and more lanes than it can keep busy would only cost memory.
constexpr unsigned worker_gbits = 40;
// These virtual NICs seldom report a speed, and are taken to have a common one.
constexpr auto cloud_drivers =
    std::to_array<std::string_view>({"ena", "gve", "hv_netvsc", "vif", "virtio_net"});
constexpr unsigned cloud_gbits = 25;

}  // namespace

unsigned lanes_for(const LinkInfo& link) {
  const bool is_cloud = std::ranges::find(cloud_drivers, link.driver) != cloud_drivers.end();
  const unsigned gbits = is_cloud && link.mbit_per_s == 0 ? cloud_gbits : link.mbit_per_s / 1000;
  return pmd::lanes_to_fill(std::min(gbits, worker_gbits),
                            link.driver == "ena" ? ena_flow_gbits : flow_gbits, link.members);
}

}  // namespace railyard::tcp
