#include "base/log.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "base/guarded.hpp"
#include "base/text.hpp"

namespace railyard {
namespace {

struct Logger {
  std::atomic<LogLevel> level = LogLevel::warning;
  std::mutex mutex;
  LogSink sink;
};

// Never destroyed: EAL's threads may log while the process exits.
Logger& logger() {
  static auto* const instance = new Logger;
  return *instance;
}

}  // namespace

void set_log_sink(LogSink sink) {
  const std::lock_guard lock(logger().mutex);
  logger().sink = std::move(sink);
}

void set_log_level(LogLevel level) { logger().level = level; }

bool log_enabled(LogLevel level) { return level >= logger().level; }

void log_line(LogLevel level, std::string_view line) {
  static constexpr std::array names = {"debug", "info", "warning", "error"};
  static thread_local bool in_sink = false;
  const std::string text = printable(line);
  // A sink that throws, or that makes the library log, loses no line and stops no thread.
  if (!in_sink) {
    const std::lock_guard lock(logger().mutex);
    if (logger().sink) {
      in_sink = true;
      const bool taken = run_guarded([&] { logger().sink(level, text); });
      in_sink = false;
      if (taken) {
        return;
      }
    }
  }
  const std::string full =
      fmt::format("railyard: {}: {}\n", names.at(static_cast<std::size_t>(level)), text);
  (void)std::fputs(full.c_str(), stderr);
}

}  // namespace railyard
