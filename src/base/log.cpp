#include "base/log.hpp"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "base/guarded.hpp"
#include "base/line_queue.hpp"
#include "base/text.hpp"

namespace railyard {
namespace {

void deliver(const LineQueue::Line& line);

void deliver_drop_count(std::size_t count) {
  deliver({fmt::format("{} log lines were dropped, because the log was not read in time", count),
           LogLevel::warning});
}

struct Logger {
  std::atomic<LogLevel> level = LogLevel::warning;
  LineQueue queue{deliver, deliver_drop_count};
  std::mutex sink_mutex;
  LogSink sink;
};

// The logger is never destroyed, since EAL's threads may log while the process exits.
Logger& logger() {
  static Logger* const instance = [] {
    (void)std::atexit(flush_log);
    // A child has no writer, so it must inherit neither the writer's locks nor its lines.
    ::pthread_atfork(nullptr, nullptr, [] {
      std::construct_at(&logger().queue, deliver, deliver_drop_count);
      std::construct_at(&logger().sink_mutex);
    });
    return new Logger;
  }();
  return *instance;
}

thread_local bool in_sink = false;  // NOLINT(*-non-const-global-variables)

bool deliver_to_sink(const LineQueue::Line& line) {
  const std::lock_guard lock(logger().sink_mutex);
  in_sink = true;
  const bool taken = logger().sink && run_guarded([&] { logger().sink(line.level, line.text); });
  in_sink = false;
  return taken;
}

/// A sink that throws, or that makes the library log, loses no line and stops no thread.
void deliver(const LineQueue::Line& line) {
  static constexpr std::array names = {"debug", "info", "warning", "error"};
  if (in_sink || !deliver_to_sink(line)) {
    const char* const name = names.at(static_cast<std::size_t>(line.level));
    write_line(STDERR_FILENO, fmt::format("railyard: {}: {}", name, line.text));
  }
}

}  // namespace

void set_log_sink(LogSink sink) {
  flush_log();
  const std::lock_guard lock(logger().sink_mutex);
  logger().sink = std::move(sink);
}

void set_log_level(LogLevel level) { logger().level = level; }

bool log_enabled(LogLevel level) { return level >= logger().level; }

void log_line(LogLevel level, std::string_view line) {
  if (in_sink) {
    deliver({printable(line), level});
  } else {
    logger().queue.push({printable(line), level});
  }
}

void flush_log() { logger().queue.flush(); }

}  // namespace railyard
