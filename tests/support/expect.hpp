#pragma once

#include <ostream>
#include <string>
#include <utility>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "support/must.hpp"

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

/// Ends a case that means nothing on this rig, so that `tools/check` does not count it. The
/// condition must come from what the test declares: one that asks the product would hide its
/// faults.
#define APPLIES_IF(condition) \
  if (!(condition)) GTEST_SKIP() << "does not apply without " #condition
