#pragma once

#include <sodium/randombytes.h>

#include "base/codec.hpp"

namespace railyard {

/// Draws from the kernel's generator, so the value is fit for a secret.
template <Plain T>
T random_value() {
  T value;
  ::randombytes_buf(&value, sizeof value);
  return value;
}

}  // namespace railyard
