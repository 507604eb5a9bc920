#pragma once

#include <atomic>
#include <memory>
#include <string>

#include <rte_ethdev.h>

#include "eth_pmd/control_thread.hpp"
#include "eth_pmd/packet.hpp"

namespace railyard::eth {

inline constexpr unsigned burst_size = 32;
/// The capacity of each ring between threads.
inline constexpr unsigned ring_size = 1024;

/// A DPDK port that has been started. Like EAL it then runs until the process ends, because some
/// drivers cannot start twice, or until its device fails. One rail at a time has it.
class Ethdev : Immovable {
 public:
  struct Release {
    void operator()(Ethdev* ethdev) const;
  };
  using Lease = std::unique_ptr<Ethdev, Release>;

  /// An empty name stands for the only port, and an `mtu` of 0 for the port's own. For a port
  /// that has failed, it begins a reset, and says "try again" until that has ended.
  static Result<Lease> lease(std::string_view name, std::uint16_t mtu, unsigned workers);

  struct Link {
    bool operator==(const Link&) const = default;

    bool up = false;
    unsigned lanes = 1;  ///< how many it takes to fill it
  };
  [[nodiscard]] Link link() const;
  /// Whether the device has asked for a reset, or has been removed.
  [[nodiscard]] bool has_failed() const { return needs_reset_ || removed_; }

  std::string name;
  std::uint16_t id = 0;
  std::uint16_t queues = 0;  ///< pairs of a receive and a transmit queue
  std::uint16_t mtu = 0;     ///< of the rail's packets; the port's own may be larger
  rte_ether_addr mac{};
  bool offloads_checksums = false;
  rte_mempool* pool = nullptr;

 private:
  static int on_event(std::uint16_t port, rte_eth_event_type event, void* self, void* detail);

  Status make_ready(std::uint16_t wanted_mtu, unsigned workers);
  // These run on the control thread.
  Status restart(std::uint16_t wanted_mtu, unsigned workers);
  Status probe_again();
  Status start(std::uint16_t wanted_mtu, unsigned workers);
  Status set_up_queues(unsigned port_mtu, unsigned workers);
  Status raise_mtu(const rte_eth_dev_info& info);
  Status create_pool(unsigned descriptors, unsigned port_mtu, unsigned workers);
  [[nodiscard]] Error refused(std::string_view step, int status) const;

  std::string devargs_;   ///< with which EAL probed the device
  unsigned members_ = 0;  ///< if it is a bond
  bool caps_flows_ = false;
  /// The MTU that the device has when nobody sets one, unless it is shared with the kernel.
  std::uint16_t initial_mtu_ = 0;
  bool started_ = false;
  bool closed_ = false;  ///< its id may be another port's now
  std::atomic<bool> needs_reset_ = false;
  std::atomic<bool> removed_ = false;
  std::atomic<bool> leased_ = false;
  ControlThread control_;
  std::future<Status> restart_;
};

}  // namespace railyard::eth
