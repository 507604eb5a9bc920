#pragma once

#include <cstdlib>
#include <string>

namespace railyard::test {

/// The value of an environment variable, or nothing if it is not set.
inline std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace railyard::test
