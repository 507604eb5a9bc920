#pragma once

#include <ostream>
#include <stdexcept>
#include <string>
#include <utility>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <railyard/result.hpp>

namespace railyard {

template <class T>
void PrintTo(const Result<T>& result, std::ostream* out) {  // NOLINT(*-identifier-naming)
  if (result) {
    *out << "success";
  } else {
    *out << to_string(result.error().code()) << ": " << result.error().message();
  }
}

namespace test {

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

// NOLINTBEGIN(*-identifier-naming): named like GoogleMock's own
MATCHER(Succeeds, "") { return arg.has_value(); }
MATCHER_P(FailsWith, code, std::string(to_string(code))) {
  return !arg && arg.error().code() == code;
}
MATCHER_P2(FailsWith, code, text, std::string(to_string(code)) + " saying " + text) {
  return !arg && arg.error().code() == code &&
         arg.error().message().find(text) != std::string::npos;
}
// NOLINTEND(*-identifier-naming)

}  // namespace test
}  // namespace railyard
