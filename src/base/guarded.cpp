#include "base/guarded.hpp"

#include <exception>

#include "base/log.hpp"

namespace railyard {

void log_exception() noexcept {
  try {
    throw;
  } catch (const std::exception& exception) {
    log(LogLevel::error, "a callback threw: {}", exception.what());
  } catch (...) {
    log_line(LogLevel::error, "a callback threw something that is not a std::exception");
  }
}

}  // namespace railyard
