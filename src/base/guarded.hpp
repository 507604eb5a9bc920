#pragma once

namespace railyard {

/// Logs the exception that is being handled.
void log_exception() noexcept;

/// Runs an application's callback. False if it threw, which is logged and goes no further.
template <class Callback>
bool run_guarded(const Callback& callback) noexcept {
  try {
    callback();
    return true;
  } catch (...) {
    log_exception();
    return false;
  }
}

}  // namespace railyard
