#pragma once

#include <rte_ethdev.h>

#include "eth_pmd/rail.hpp"
#include "pmd/conformance.hpp"
#include "support/ethernet.hpp"

namespace railyard::test {

inline Result<std::vector<std::unique_ptr<pmd::Rail>>> open_on_rig(const RailSpec& spec,
                                                                   pmd::RailContext& context) {
  must(probe_rigs_ports());
  // A memif client tries its server just once, and a port stays started.
  [[maybe_unused]] static const bool server_started =
      eth::open_rails(must(parse_net_spec(variable("RAILYARD_TEST_SERVER_NET"))).at(0), context)
          .has_value();
  return eth::open_rails(spec, context);
}

inline Driver eth_driver(bool encrypted = false) {
  const bool loses = variable("PACKET_LOSS") != "0";
  return {.open_rails = open_on_rig,
          .connector_net = variable("RAILYARD_TEST_CLIENT_NET"),
          .acceptor_net = variable("RAILYARD_TEST_SERVER_NET"),
          .slow = loses,
          .loses = loses,
          .encrypted = encrypted};
}

inline std::uint16_t port_of(const Host& host) {
  std::uint16_t id = 0;
  EXPECT_EQ(rte_eth_dev_get_port_by_name(host.rail->device().c_str(), &id), 0);
  return id;
}

}  // namespace railyard::test
