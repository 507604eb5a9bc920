#pragma once

#include <stdexcept>
#include <utility>

#include <railyard/result.hpp>

namespace railyard::test {

/// The value; an error ends the test.
template <class T>
T must(Result<T> result) {
  if (!result) {
    throw std::runtime_error(result.error().message());
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

}  // namespace railyard::test
