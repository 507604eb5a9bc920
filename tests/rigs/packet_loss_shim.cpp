// Preloaded into a DPDK program, this makes each port drop PACKET_LOSS percent of what it receives.
// It is for ports whose packets never pass through the kernel.

#include <dlfcn.h>

#include <cstdlib>
#include <random>
#include <span>

#include <rte_ethdev.h>

namespace {

unsigned loss_percent() {
  const char* const text = std::getenv("PACKET_LOSS");
  return text == nullptr ? 0 : static_cast<unsigned>(std::strtoul(text, nullptr, 10));
}

std::uint16_t drop_some(std::uint16_t /*port*/, std::uint16_t /*queue*/, rte_mbuf** packets,
                        std::uint16_t count, std::uint16_t /*room*/, void* /*argument*/) {
  static const unsigned percent = loss_percent();
  thread_local std::minstd_rand random(std::random_device{}());
  std::uint16_t kept = 0;
  for (rte_mbuf* const packet : std::span(packets, count)) {
    if (random() % 100 < percent) {
      rte_pktmbuf_free(packet);
    } else {
      packets[kept++] = packet;
    }
  }
  return kept;
}

}  // namespace

extern "C" int rte_eth_dev_start(std::uint16_t port_id) {
  rte_eth_dev_info info{};
  if (const int status = rte_eth_dev_info_get(port_id, &info); status != 0) {
    return status;
  }
  for (std::uint16_t queue = 0; loss_percent() != 0 && queue < info.nb_rx_queues; ++queue) {
    if (rte_eth_add_rx_callback(port_id, queue, drop_some, nullptr) == nullptr) {
      std::abort();
    }
  }
  return reinterpret_cast<decltype(&rte_eth_dev_start)>(::dlsym(RTLD_NEXT, "rte_eth_dev_start"))(
      port_id);
}
