#pragma once

#include <cstdint>
#include <string_view>

#include <railyard/function.hpp>
#include <railyard/types.hpp>

namespace railyard {

enum class LogLevel : std::uint8_t { debug, info, warning, error };

using LogSink = Function<void(LogLevel, std::string_view line)>;

/// Takes the process's Railyard and EAL log lines, one at a time, on a thread of the library's. If
/// it falls 1 MiB behind, lines are dropped and a later one counts them. An empty sink restores the
/// default, which is standard error. A line goes there too if the sink throws, or itself causes the
/// line. It must not call `set_log_sink`, nor wait for a node.
///
/// This call, `Node::start`, `~Node` and `exit` wait up to a second for the lines before them.
RAILYARD_API void set_log_sink(LogSink sink);
/// Lines below this level are dropped. The default is `warning`.
RAILYARD_API void set_log_level(LogLevel level);

}  // namespace railyard
