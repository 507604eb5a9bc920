// Preloaded into a DPDK program with one port, this makes the port behave as NIC_MODEL does.
//
//   ena      It takes its MTU only from rte_eth_dev_set_mtu, and reports no speed. A watchdog on
//            DPDK's timers asks for a reset when it hangs, after which it must be set up anew.
//   netvsc   It takes its MTU likewise, but only while it is stopped and has its queues.
//   old-netvsc  It cannot change its MTU, and does not say so when it is configured.
//   mlx5     Configuring it sets the MTU of the kernel's interface. It reports its removal.
//
// memif carries no jumbo frames, so the first three start with an MTU of 1300, and can go to 1500.
// While the folder NIC_FAULTS has a file `hang`, `removed` or `no-link`, the port has that fault. A
// reset deletes the first.

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string_view>

#include <rte_alarm.h>
#include <rte_cycles.h>
#include <rte_dev.h>
#include <rte_ethdev.h>
#include <rte_timer.h>

// NOLINTNEXTLINE(*-macro-usage)
#define REAL(name) reinterpret_cast<decltype(&(name))>(::dlsym(RTLD_NEXT, #name))

namespace {

constexpr std::uint16_t initial_mtu = 1300;
constexpr std::uint64_t microseconds_per_look = 10'000;

struct Device {
  std::uint16_t port = 0;
  std::atomic<std::uint16_t> mtu = initial_mtu;
  std::atomic<bool> passes_packets = false;
  bool has_queues = false;
  bool started = false;
  /// The port underneath cannot start twice, so after a reset its set-up is only acted out.
  bool was_reset = false;
  rte_timer watchdog{};
};
Device device;  // NOLINT(*-non-const-global-variables)

std::string_view variable(const char* name) {
  const char* const text = std::getenv(name);
  return text == nullptr ? "" : text;
}
bool is(std::string_view model) { return variable("NIC_MODEL") == model; }
std::filesystem::path fault(const char* name) {
  return std::filesystem::path(variable("NIC_FAULTS")) / name;
}

/// These two functions are for drivers, and so are in no header that is installed.
void report(rte_eth_event_type event) {
  std::array<char, RTE_ETH_NAME_MAX_LEN> name{};
  rte_eth_dev_get_name_by_port(device.port, name.data());
  void* const ethdev = reinterpret_cast<void* (*)(const char*)>(
      ::dlsym(RTLD_DEFAULT, "rte_eth_dev_allocated"))(name.data());
  reinterpret_cast<int (*)(void*, rte_eth_event_type, void*)>(
      ::dlsym(RTLD_DEFAULT, "rte_eth_dev_callback_process"))(ethdev, event, nullptr);
}

void look_for_faults(void* /*argument*/) {
  if (exists(fault("removed"))) {
    device.passes_packets = false;
    report(RTE_ETH_EVENT_INTR_RMV);
  } else if (exists(fault("hang"))) {
    device.passes_packets = false;
  } else {
    rte_eal_alarm_set(microseconds_per_look, look_for_faults, nullptr);
  }
}

void on_watchdog(rte_timer* /*timer*/, void* /*argument*/) {
  if (!device.passes_packets) {
    report(RTE_ETH_EVENT_INTR_RESET);
  }
}

std::uint16_t filter(std::uint16_t /*port*/, std::uint16_t /*queue*/, rte_mbuf** packets,
                     std::uint16_t count, std::uint16_t /*room*/, void* /*argument*/) {
  static const bool has_own_mtu = !is("mlx5");
  std::uint16_t kept = 0;
  for (rte_mbuf* const packet : std::span(packets, count)) {
    if (device.passes_packets &&
        (!has_own_mtu || packet->data_len <= device.mtu + RTE_ETHER_HDR_LEN)) {
      packets[kept++] = packet;
    } else {
      rte_pktmbuf_free(packet);
    }
  }
  return kept;
}

}  // namespace

extern "C" {

int rte_eth_dev_info_get(std::uint16_t port_id, rte_eth_dev_info* dev_info) {
  const int status = REAL(rte_eth_dev_info_get)(port_id, dev_info);
  if (!is("mlx5")) {
    dev_info->driver_name = is("ena") ? "net_ena" : "net_netvsc";
  }
  return status;
}

int rte_eth_dev_get_mtu(std::uint16_t /*port_id*/, std::uint16_t* mtu) {
  *mtu = is("mlx5") ? RTE_ETHER_MTU : initial_mtu;
  return 0;
}

int rte_eth_dev_set_mtu(std::uint16_t port_id, std::uint16_t mtu) {
  if (is("mlx5")) {
    return REAL(rte_eth_dev_set_mtu)(port_id, mtu);
  }
  if (is("old-netvsc")) {
    return -ENOTSUP;
  }
  if (is("netvsc") && (device.started || !device.has_queues)) {
    return -EBUSY;
  }
  device.mtu = mtu;
  return 0;
}

int rte_eth_dev_configure(std::uint16_t port_id, std::uint16_t nb_rx_queue,
                          std::uint16_t nb_tx_queue, const rte_eth_conf* eth_conf) {
  if (device.was_reset) {
    return 0;
  }
  const int status = REAL(rte_eth_dev_configure)(port_id, nb_rx_queue, nb_tx_queue, eth_conf);
  return status == 0 && is("mlx5")
             ? rte_eth_dev_set_mtu(port_id, static_cast<std::uint16_t>(eth_conf->rxmode.mtu))
             : status;
}

int rte_eth_rx_queue_setup(std::uint16_t port_id, std::uint16_t rx_queue_id,
                           std::uint16_t nb_rx_desc, unsigned socket_id,
                           const rte_eth_rxconf* rx_conf, rte_mempool* mb_pool) {
  if (device.was_reset) {
    return 0;
  }
  const int status =
      REAL(rte_eth_rx_queue_setup)(port_id, rx_queue_id, nb_rx_desc, socket_id, rx_conf, mb_pool);
  return status == 0 && rte_eth_add_rx_callback(port_id, rx_queue_id, filter, nullptr) == nullptr
             ? -ENOMEM
             : status;
}

int rte_eth_tx_queue_setup(std::uint16_t port_id, std::uint16_t tx_queue_id,
                           std::uint16_t nb_tx_desc, unsigned socket_id,
                           const rte_eth_txconf* tx_conf) {
  device.has_queues = true;
  return device.was_reset
             ? 0
             : REAL(rte_eth_tx_queue_setup)(port_id, tx_queue_id, nb_tx_desc, socket_id, tx_conf);
}

int rte_eth_dev_start(std::uint16_t port_id) {
  device.port = port_id;
  device.started = true;
  device.passes_packets = device.has_queues;
  rte_eal_alarm_set(microseconds_per_look, look_for_faults, nullptr);
  if (is("ena")) {
    rte_timer_subsystem_init();
    rte_timer_init(&device.watchdog);
    rte_timer_reset(&device.watchdog, rte_get_timer_hz() / 10, PERIODICAL, rte_lcore_id(),
                    on_watchdog, nullptr);
  }
  return device.was_reset ? 0 : REAL(rte_eth_dev_start)(port_id);
}

int rte_eth_dev_reset(std::uint16_t /*port_id*/) {
  rte_timer_stop_sync(&device.watchdog);
  std::filesystem::remove(fault("hang"));
  device.mtu = initial_mtu;
  device.has_queues = device.started = false;
  device.was_reset = true;
  return 0;
}

int rte_dev_probe(const char* devargs) {
  return exists(fault("removed")) ? -ENODEV : REAL(rte_dev_probe)(devargs);
}

int rte_eth_link_get_nowait(std::uint16_t port_id, rte_eth_link* link) {
  const int status = REAL(rte_eth_link_get_nowait)(port_id, link);
  link->link_speed = is("ena") ? RTE_ETH_SPEED_NUM_NONE : link->link_speed;
  if (exists(fault("no-link"))) {
    link->link_status = RTE_ETH_LINK_DOWN;
  }
  return status;
}

}  // extern "C"
