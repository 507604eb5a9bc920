#pragma once

#include <exception>

#include "base/log.hpp"

namespace railyard {

/// Runs an application's callback. False if it threw, which is logged and goes no further.
template <class Callback>
bool run_guarded(const Callback& callback) noexcept {
  try {
    callback();
    return true;
  } catch (const std::exception& exception) {
    log_line(LogLevel::error, std::string("a callback threw: ") + exception.what());
  } catch (...) {
    log_line(LogLevel::error, "a callback threw something that is not a std::exception");
  }
  return false;
}

}  // namespace railyard
