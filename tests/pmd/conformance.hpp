#pragma once

// The suite that every driver must pass. A driver's test program links `conformance_dep` and has:
//
//   INSTANTIATE_TEST_SUITE_P(Tcp, Conformance, testing::Values(Driver{
//       tcp::open_rails, "tcp(lo)", "tcp(lo)", {.tails = true, .lossless = true, .wakes = true}}));

#include <ostream>

#include "pmd/rig.hpp"
#include "support/expect.hpp"

namespace railyard::test {

inline void PrintTo(const Driver& driver, std::ostream* out) {  // NOLINT(*-identifier-naming)
  *out << driver.connector_net << " to " << driver.acceptor_net;
}

class Conformance : public testing::TestWithParam<Driver> {
 protected:
  Rig rig{GetParam()};
  const Features features = GetParam().features;
};

}  // namespace railyard::test
