#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "eth_pmd/packet.hpp"

namespace railyard::eth {

inline constexpr unsigned burst_size = 32;
/// The capacity of each ring between threads.
inline constexpr unsigned ring_size = 1024;

/// A DPDK port that has been started. Like EAL it then runs until the process ends, because some
/// drivers cannot start twice. One rail at a time has it.
class Ethdev : Immovable {
 public:
  struct Release {
    void operator()(Ethdev* ethdev) const { ethdev->leased_ = false; }
  };
  using Lease = std::unique_ptr<Ethdev, Release>;

  /// An empty name stands for the only port, and an `mtu` of 0 for the port's own.
  static Result<Lease> lease(std::string_view name, std::uint16_t mtu, unsigned workers);

  [[nodiscard]] bool has_link() const;

  std::string name;
  std::uint16_t id = 0;
  std::uint16_t queues = 0;  ///< pairs of a receive and a transmit queue
  std::uint16_t mtu = 0;
  rte_ether_addr mac{};
  bool offloads_checksums = false;
  rte_mempool* pool = nullptr;

 private:
  Status start(std::uint16_t wanted_mtu, unsigned workers);
  Status create_pool(unsigned descriptors, unsigned workers);
  [[nodiscard]] Error refused(std::string_view step, int status) const;

  bool started_ = false;
  std::atomic<bool> leased_ = false;
};

}  // namespace railyard::eth
