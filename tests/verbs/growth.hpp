#pragma once

// How the pools of a driver over verbs grow, on a modelled device. A driver instantiates `Growth`.

#include "pmd/conformance.hpp"

namespace railyard::test {

class Growth : public testing::TestWithParam<Driver> {
 protected:
  static Driver with_room_to_grow(Driver driver) {
    driver.port = {.numa_node = 0, .receive_credits = 2048, .send_credits = 512};
    return driver;
  }

  Rig rig{with_room_to_grow(GetParam())};
};

}  // namespace railyard::test
