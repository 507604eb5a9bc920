#pragma once

// What tests/rigs/on-ethernet gives a test.

#include <string>
#include <vector>

#include "lcore/cpu_set.hpp"
#include "lcore/eal.hpp"
#include "support/variable.hpp"

namespace railyard::test {

/// Starts EAL with both ports. Off the rig, and after the first time, it does nothing.
inline Status probe_rigs_ports() {
  if (variable("ETHERNET_RIG").empty()) {
    return {};
  }
  return start_eal(std::vector<std::string>{
      "--no-huge", "--no-pci", "--no-shconf", "-m", "1024", "--no-telemetry", "--lcores",
      "0@(" + CpuSet::of_process().to_string() + ")", "--vdev",
      variable("RAILYARD_TEST_SERVER_VDEV"), "--vdev", variable("RAILYARD_TEST_CLIENT_VDEV")});
}

}  // namespace railyard::test
