#pragma once

#include <unistd.h>

#include <cstdlib>

#include "base/codec.hpp"

namespace railyard {

/// Draws from the kernel's generator, so the value is fit for a secret.
template <Plain T>
T random_value() {
  static_assert(sizeof(T) <= 256, "getentropy gives no more");
  T value;
  if (::getentropy(&value, sizeof value) != 0) {
    std::abort();  // Only a filter of system calls can cause this, and `Node::start` reports one.
  }
  return value;
}

}  // namespace railyard
