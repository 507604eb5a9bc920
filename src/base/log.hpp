#pragma once

#include <string_view>
#include <utility>

#include <fmt/core.h>

#include <railyard/log.hpp>

namespace railyard {

bool log_enabled(LogLevel level);
/// Queues the line, so that a stalled log holds up nobody. Control characters are escaped, since
/// lines quote peers.
void log_line(LogLevel level, std::string_view line);
/// Waits up to a second for the queued lines. A thread that serves peers must not call it.
void flush_log();

/// Logging takes a lock and formats, so it is not for the fast path.
template <class... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (log_enabled(level)) {
    log_line(level, fmt::format(format, std::forward<Args>(args)...));
  }
}

}  // namespace railyard
