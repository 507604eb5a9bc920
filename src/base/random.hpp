#pragma once

#include <sodium/randombytes.h>

#include "base/codec.hpp"

namespace railyard {

/// From the kernel's generator: fit for secrets.
template <Plain T>
T random_value() {
  T value;
  ::randombytes_buf(&value, sizeof value);
  return value;
}

}  // namespace railyard
