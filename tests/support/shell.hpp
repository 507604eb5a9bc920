#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace railyard::test {

inline void shell(std::string_view command) {
  if (std::system(("PATH=$PATH:/usr/sbin:/sbin; " + std::string(command)).c_str()) != 0) {
    throw std::runtime_error("failed: " + std::string(command));
  }
}

}  // namespace railyard::test
