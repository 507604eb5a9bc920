#include "eth_pmd/ethdev.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include <rte_ethdev.h>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "lcore/eal.hpp"
#include "rings/numa_memory.hpp"

namespace railyard::eth {
namespace {

constexpr std::uint16_t wanted_descriptors = 1024;
constexpr unsigned cache_size = 256;
constexpr std::uint64_t transmit_checksums =
    RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM;
constexpr std::uint64_t receive_checksums =
    RTE_ETH_RX_OFFLOAD_IPV4_CKSUM | RTE_ETH_RX_OFFLOAD_UDP_CKSUM;

/// Lists the ports that no other port, such as a bond, has taken.
std::map<std::string, std::uint16_t> probed_ports() {
  std::map<std::string, std::uint16_t> ports;
  for (unsigned next = 0; next < RTE_MAX_ETHPORTS; ++next) {
    const auto id = static_cast<std::uint16_t>(next);
    std::array<char, RTE_ETH_NAME_MAX_LEN> name{};
    if (rte_eth_find_next_owned_by(id, RTE_ETH_DEV_NO_OWNER) == id &&
        rte_eth_dev_get_name_by_port(id, name.data()) == 0) {
      ports.emplace(name.data(), id);
    }
  }
  return ports;
}

Result<std::pair<std::string, std::uint16_t>> find_port(std::string_view wanted) {
  const auto ports = probed_ports();
  std::vector<std::string> names;
  for (const auto& [name, id] : ports) {
    // EAL takes a PCI address in any case, and without its domain.
    if (wanted.empty() ? ports.size() == 1
                       : name == wanted || name == lower_case(wanted) ||
                             name == "0000:" + lower_case(wanted)) {
      return std::pair(name, id);
    }
    names.push_back(name);
  }
  if (wanted.empty() && !ports.empty()) {
    return fail(Errc::no_device, "EAL has several ports; name one of {}", join(names));
  }
  const std::string complaints = eal_complaints();
  return fail(
      Errc::no_device,
      "EAL has no port{}{}; it has probed {}{}. Give it one with -a PCI or --vdev before '--'",
      wanted.empty() ? "" : " ", wanted.empty() ? "" : quote(wanted),
      names.empty() ? "none" : join(names),
      complaints.empty() ? "" : fmt::format(" (and reported: {})", complaints));
}

/// Several queues are of use only if the NIC spreads packets over them by their UDP ports.
std::uint16_t queues_for(const rte_eth_dev_info& info, unsigned workers) {
  const std::uint16_t most = std::min(info.max_rx_queues, info.max_tx_queues);
  // All of af_packet's sockets get a share of the packets, whether they are read or not.
  if (std::string_view(info.driver_name) == "net_af_packet") {
    return most;
  }
  const bool spreads = (info.flow_type_rss_offloads & RTE_ETH_RSS_NONFRAG_IPV4_UDP) != 0;
  return spreads ? static_cast<std::uint16_t>(std::min<unsigned>(workers, most)) : 1;
}

}  // namespace

Result<Ethdev::Lease> Ethdev::lease(std::string_view name, std::uint16_t mtu, unsigned workers) {
  static std::mutex mutex;
  static std::map<std::string, Ethdev>& all = *new std::map<std::string, Ethdev>;  // outlives nodes
  const std::lock_guard lock(mutex);
  const auto found = find_port(name);
  if (!found) {
    return found.error();
  }
  Ethdev& ethdev = all[found->first];
  if (ethdev.leased_.exchange(true)) {
    return fail(Errc::in_use, "the port {} is a rail already; use another, or remove that rail",
                found->first);
  }
  Lease lease(&ethdev);
  if (!ethdev.started_) {
    std::tie(ethdev.name, ethdev.id) = *found;
    if (const Status started = ethdev.start(mtu, workers); !started) {
      return started.error();
    }
  } else if (mtu != 0 && mtu != ethdev.mtu) {
    return fail(Errc::bad_config, "the port {} runs with an MTU of {}; restart to change that",
                ethdev.name, ethdev.mtu);
  }
  rte_eth_stats_reset(ethdev.id);
  return lease;
}

Error Ethdev::refused(std::string_view step, int status) const {
  if (status == -EBUSY) {
    return fail(Errc::in_use, "the application has started the port {}; leave it to Railyard",
                name);
  }
  return fail(
      Errc::system,
      "cannot {} the port {}: {}; see the driver's warnings above, or its guide at dpdk.org", step,
      name, status < -1 ? errno_text(-status) : "its driver refused");
}

Status Ethdev::start(std::uint16_t wanted_mtu, unsigned workers) {
  rte_eth_dev_info info{};
  if (const int status = rte_eth_dev_info_get(id, &info)) {
    return refused("query", status);
  }
  rte_eth_dev_get_mtu(id, &mtu);
  mtu = wanted_mtu != 0 ? wanted_mtu : std::clamp<std::uint16_t>(mtu, min_mtu, max_mtu);
  const auto largest = std::min<std::uint32_t>(
      info.max_mtu, info.max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN);
  if (mtu > largest) {
    return fail(Errc::bad_config, "the port {} cannot have an MTU of {}; set mtu to {} or less",
                name, mtu, largest);
  }
  queues = queues_for(info, workers);
  offloads_checksums = (info.tx_offload_capa & transmit_checksums) == transmit_checksums;

  rte_eth_conf conf{};
  conf.rxmode.mtu = mtu;
  conf.rxmode.offloads = info.rx_offload_capa & receive_checksums;
  conf.txmode.offloads = offloads_checksums ? transmit_checksums : 0;
  if (queues > 1 && (info.flow_type_rss_offloads & RTE_ETH_RSS_NONFRAG_IPV4_UDP) != 0) {
    conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_NONFRAG_IPV4_UDP;
  }
  if (const int status = rte_eth_dev_configure(id, queues, queues, &conf)) {
    return refused("configure", status);
  }
  std::uint16_t receiving = wanted_descriptors;
  std::uint16_t sending = wanted_descriptors;
  rte_eth_dev_adjust_nb_rx_tx_desc(id, &receiving, &sending);
  if (const Status created = create_pool(receiving + sending, workers); !created) {
    return created;
  }
  const auto socket = static_cast<unsigned>(rte_eth_dev_socket_id(id));
  for (std::uint16_t queue = 0; queue < queues; ++queue) {
    int status = rte_eth_rx_queue_setup(id, queue, receiving, socket, nullptr, pool);
    status = status != 0 ? status : rte_eth_tx_queue_setup(id, queue, sending, socket, nullptr);
    if (status != 0) {
      return refused("set up the queues of", status);
    }
  }
  if (const int status = rte_eth_dev_start(id)) {
    return std::string_view(info.driver_name) == "net_memif"
               ? fail(
                     Errc::unreachable,
                     "cannot start the port {}; start the process with role=server first, and give "
                     "both the same socket",
                     name)
               : refused("start", status);
  }
  rte_eth_macaddr_get(id, &mac);
  started_ = true;
  return {};
}

/// The pool has an mbuf for every place where a packet can wait, so no worker can starve another.
Status Ethdev::create_pool(unsigned descriptors, unsigned workers) {
  const auto room = static_cast<std::uint16_t>(
      RTE_PKTMBUF_HEADROOM +
      round_up(mtu + std::size_t{RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN}, 2 * kib));
  // A start that failed may have left a pool, at which the driver may still point.
  if (pool != nullptr && rte_pktmbuf_data_room_size(pool) >= room) {
    return {};
  }
  const unsigned count =
      queues * (descriptors + ring_size) + (workers + 1) * (ring_size + 2 * cache_size);
  const std::string pool_name = fmt::format("railyard-eth{}-{}", id, room);
  for (const int node : {rte_eth_dev_socket_id(id), SOCKET_ID_ANY}) {
    pool = rte_pktmbuf_pool_create(pool_name.c_str(), count, cache_size, 0, room, node);
    if (pool != nullptr) {
      return {};
    }
  }
  return out_of_eal_memory(std::size_t{count} * room, "the packets of " + name);
}

bool Ethdev::has_link() const {
  rte_eth_link link{};
  const int status = rte_eth_link_get_nowait(id, &link);
  return status == -ENOTSUP || (status == 0 && link.link_status == RTE_ETH_LINK_UP);
}

}  // namespace railyard::eth
