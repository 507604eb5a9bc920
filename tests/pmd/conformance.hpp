#pragma once

// The suite that every driver must pass. A driver's test program links `conformance_dep` and has:
//
//   INSTANTIATE_TEST_SUITE_P(Shm, Conformance,
//                            testing::Values(Driver{shm::open_rails, "shm", "shm"}));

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
};

}  // namespace railyard::test

#define SKIP_UNLESS(capability) \
  if (!(capability)) GTEST_SKIP() << "the driver lacks " #capability
