#include "eth_pmd/ethdev.hpp"

#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <map>
#include <mutex>

#include <rte_dev.h>
#include <rte_devargs.h>

#include "base/errors.hpp"
#include "base/fd.hpp"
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
constexpr std::array failure_events = {RTE_ETH_EVENT_INTR_RESET, RTE_ETH_EVENT_INTR_RMV,
                                       RTE_ETH_EVENT_RECOVERY_FAILED};

// One flow is about all that a worker can feed, except on AWS, which caps a flow. ena reports no
// speed, so that of a mid-sized instance is assumed.
constexpr unsigned flow_gbits = 100;
constexpr unsigned capped_flow_gbits = 5;
constexpr unsigned assumed_ena_gbits = 25;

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

Result<std::pair<std::string, std::uint16_t>> find_port(
    std::string_view wanted, const std::map<std::string, Ethdev>& known) {
  auto ports = probed_ports();
  for (const auto& [name, ethdev] : known) {
    ports.emplace(name, RTE_MAX_ETHPORTS);  // Its device may have been removed.
  }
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

/// The MTU of the kernel's interface, if the port shares one. Some releases of mlx5 report 1500
/// instead, and configuring the port would apply that to the interface.
std::optional<std::uint16_t> kernels_mtu(const rte_eth_dev_info& info) {
  ifreq request{};
  const Fd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (::if_indextoname(info.if_index, request.ifr_name) == nullptr ||
      ::ioctl(socket.get(), SIOCGIFMTU, &request) != 0) {
    return std::nullopt;
  }
  return static_cast<std::uint16_t>(std::min<int>(request.ifr_mtu, UINT16_MAX));
}

/// Without huge pages, EAL ignores the NUMA node that a pool is asked for on.
void move_near_port(rte_mempool& pool, std::uint16_t port) {
  int node = rte_eal_has_hugepages() != 0 ? SOCKET_ID_ANY : rte_eth_dev_socket_id(port);
  rte_mempool_mem_iter(
      &pool,
      [](rte_mempool* /*pool*/, void* wanted, rte_mempool_memhdr* chunk, unsigned /*index*/) {
        prefer_numa_node({static_cast<std::byte*>(chunk->addr), chunk->len},
                         *static_cast<int*>(wanted));
      },
      &node);
}

std::string devargs_of(const rte_device& device) {
  const rte_devargs* const given = rte_dev_devargs(&device);
  const bool has_options = given != nullptr && given->args != nullptr && *given->args != 0;
  return has_options ? fmt::format("{},{}", rte_dev_name(&device), given->args)
                     : rte_dev_name(&device);
}

unsigned members_in(std::string_view devargs) {
  return static_cast<unsigned>(
      std::ranges::count_if(split(devargs, ','), [](std::string_view option) {
        return option.starts_with("member=") || option.starts_with("slave=");
      }));
}

}  // namespace

void Ethdev::Release::operator()(Ethdev* ethdev) const {
  ethdev->control_.run_timers(false);
  ethdev->leased_ = false;
}

Result<Ethdev::Lease> Ethdev::lease(std::string_view name, std::uint16_t mtu, unsigned workers) {
  static std::mutex mutex;
  static std::map<std::string, Ethdev>& all = *new std::map<std::string, Ethdev>;  // outlives nodes
  const std::lock_guard lock(mutex);
  const auto found = find_port(name, all);
  if (!found) {
    return found.error();
  }
  Ethdev& ethdev = all[found->first];
  if (ethdev.leased_.exchange(true)) {
    return fail(Errc::in_use, "the port {} is a rail already; use another, or remove that rail",
                found->first);
  }
  Lease lease(&ethdev);
  if (ethdev.name.empty()) {
    std::tie(ethdev.name, ethdev.id) = *found;
  }
  if (const Status ready = ethdev.make_ready(mtu, workers); !ready) {
    return ready.error();
  }
  if (mtu != 0 && mtu != ethdev.mtu) {
    return fail(Errc::bad_config, "the port {} runs with an MTU of {}; restart to change that",
                ethdev.name, ethdev.mtu);
  }
  rte_eth_stats_reset(ethdev.id);
  ethdev.control_.run_timers(true);
  return lease;
}

Status Ethdev::make_ready(std::uint16_t wanted_mtu, unsigned workers) {
  if (!restart_.valid() && has_failed()) {
    restart_ = control_.run([=, this] { return restart(wanted_mtu, workers); });
  }
  if (restart_.valid()) {
    return restart_.wait_for(Duration{}) == std::future_status::ready
               ? restart_.get()
               : fail(Errc::try_again, "the port {} is being reset; try again soon", name);
  }
  return started_ ? Status() : control_.run([=, this] { return start(wanted_mtu, workers); }).get();
}

/// Drivers call this on any thread, and forbid a reset from inside it.
int Ethdev::on_event(std::uint16_t /*port*/, rte_eth_event_type event, void* self,
                     void* /*detail*/) {
  auto& ethdev = *static_cast<Ethdev*>(self);
  (event == RTE_ETH_EVENT_INTR_RESET ? ethdev.needs_reset_ : ethdev.removed_) = true;
  return 0;
}

Status Ethdev::restart(std::uint16_t wanted_mtu, unsigned workers) {
  started_ = needs_reset_ = false;
  // Probing anew also serves a driver that has no reset, or whose reset has failed half way.
  Status status = removed_ || rte_eth_dev_reset(id) != 0 ? probe_again() : Status();
  status = status ? start(wanted_mtu, workers) : status;
  if (!status) {
    needs_reset_ = true;
  }
  return status;
}

Status Ethdev::probe_again() {
  removed_ = true;
  if (!std::exchange(closed_, true)) {
    rte_eth_dev_info info{};
    std::ignore = rte_eth_dev_info_get(id, &info);
    for (const rte_eth_event_type event : failure_events) {
      rte_eth_dev_callback_unregister(id, event, on_event, this);
    }
    std::ignore = rte_eth_dev_stop(id);
    std::ignore = rte_eth_dev_close(id);
    // Removing the device would close its other ports under their users.
    if (info.device != nullptr && rte_eth_find_next_of(0, info.device) == RTE_MAX_ETHPORTS) {
      rte_dev_remove(info.device);
    }
  }
  rte_dev_probe(devargs_.c_str());
  if (rte_eth_dev_get_port_by_name(name.c_str(), &id) != 0) {
    return fail(Errc::no_device, "the port {} has been removed; see the kernel's log", name);
  }
  removed_ = closed_ = false;
  return {};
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
  if (devargs_.empty()) {
    devargs_ = devargs_of(*info.device);
    members_ = members_in(devargs_);
    caps_flows_ = std::string_view(info.driver_name) == "net_ena";
    rte_eth_dev_get_mtu(id, &initial_mtu_);
  }
  const auto largest = std::min<std::uint32_t>(
      info.max_mtu, info.max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN);
  const auto own_mtu = std::min<std::uint32_t>(kernels_mtu(info).value_or(initial_mtu_), largest);
  mtu = wanted_mtu != 0
            ? wanted_mtu
            : static_cast<std::uint16_t>(std::clamp<std::size_t>(own_mtu, min_mtu, max_mtu));
  if (mtu > largest) {
    return fail(Errc::bad_config, "the port {} cannot have an MTU of {}; set mtu to {} or less",
                name, mtu, largest);
  }
  queues = queues_for(info, workers);
  offloads_checksums = (info.tx_offload_capa & transmit_checksums) == transmit_checksums;

  rte_eth_conf conf{};
  // The port's MTU is never lowered, since the kernel may use it too.
  conf.rxmode.mtu = std::max<std::uint32_t>(mtu, own_mtu);
  conf.intr_conf.rmv = (*info.dev_flags & RTE_ETH_DEV_INTR_RMV) != 0 ? 1 : 0;
  conf.rxmode.offloads = info.rx_offload_capa & receive_checksums;
  conf.txmode.offloads = offloads_checksums ? transmit_checksums : 0;
  if (queues > 1 && (info.flow_type_rss_offloads & RTE_ETH_RSS_NONFRAG_IPV4_UDP) != 0) {
    conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_NONFRAG_IPV4_UDP;
  }
  if (const int status = rte_eth_dev_configure(id, queues, queues, &conf)) {
    return refused("configure", status);
  }
  if (Status ready = set_up_queues(conf.rxmode.mtu, workers); !ready) {
    return ready;
  }
  if (Status raised = mtu > own_mtu ? raise_mtu(info) : Status(); !raised) {
    return raised;
  }
  for (const rte_eth_event_type event : failure_events) {
    rte_eth_dev_callback_register(id, event, on_event, this);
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

Status Ethdev::set_up_queues(unsigned port_mtu, unsigned workers) {
  std::uint16_t receiving = wanted_descriptors;
  std::uint16_t sending = wanted_descriptors;
  rte_eth_dev_adjust_nb_rx_tx_desc(id, &receiving, &sending);
  if (const Status created = create_pool(receiving + sending, port_mtu, workers); !created) {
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
  return {};
}

/// ena and netvsc ignore the MTU that they are configured with. netvsc takes this call only while
/// it is stopped and has its queues, and not at all before DPDK 23.11.
Status Ethdev::raise_mtu(const rte_eth_dev_info& info) {
  const int status = rte_eth_dev_set_mtu(id, mtu);
  if (status == 0 || (status == -ENOTSUP && std::string_view(info.driver_name) != "net_netvsc")) {
    return {};
  }
  return fail(Errc::bad_config,
              "cannot raise the MTU of the port {} to {}: {}; set mtu to the port's own, or raise "
              "that of its interface with `ip link`",
              name, mtu, errno_text(-status));
}

/// The pool has an mbuf for every place where a packet can wait, so no worker can starve another.
Status Ethdev::create_pool(unsigned descriptors, unsigned port_mtu, unsigned workers) {
  const auto room = static_cast<std::uint16_t>(
      RTE_PKTMBUF_HEADROOM +
      round_up(port_mtu + std::size_t{RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN}, 2 * kib));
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
      move_near_port(*pool, id);
      return {};
    }
  }
  return out_of_eal_memory(std::size_t{count} * room, "the packets of " + name);
}

Ethdev::Link Ethdev::link() const {
  rte_eth_link state{};
  const int status = rte_eth_link_get_nowait(id, &state);
  const unsigned gbits =
      state.link_speed == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : state.link_speed / 1000;
  return {.up = status == -ENOTSUP || (status == 0 && state.link_status == RTE_ETH_LINK_UP),
          .lanes = pmd::lanes_to_fill(caps_flows_ && gbits == 0 ? assumed_ena_gbits : gbits,
                                      caps_flows_ ? capped_flow_gbits : flow_gbits, members_)};
}

}  // namespace railyard::eth
