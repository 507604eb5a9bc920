#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <vector>

#include <railyard/log.hpp>

#include "base/immovable.hpp"

namespace railyard {

/// Passes lines to a writer that may block, without holding up those who push them. The writer runs
/// on a thread that exists only while there are lines. Since it may never return, a queue that has
/// been used must never be destroyed.
class LineQueue : Immovable {
 public:
  struct Line {
    std::string text;
    LogLevel level = LogLevel::info;
  };

  /// `report_drops` runs in the place of the lines that found no room.
  LineQueue(void (*write)(const Line&), void (*report_drops)(std::size_t count))
      : write_(write), report_drops_(report_drops) {}

  /// Drops the line if the writer is 1 MiB behind.
  void push(Line line);
  /// Waits until every line is written, or the writer has been behind for a second.
  void flush();

 private:
  void start_writer();
  void run_writer();

  void (*write_)(const Line&);
  void (*report_drops_)(std::size_t);
  std::mutex mutex_;
  std::condition_variable caught_up_;
  std::vector<Line> lines_;
  std::size_t bytes_ = 0;  ///< of `lines_`
  std::size_t dropped_ = 0;
  bool writing_ = false;
  Clock::time_point behind_since_;
};

/// Writes the text and a newline, however long that takes. It avoids stdio, since `exit` would wait
/// for the lock of a stream that is stalled.
void write_line(int descriptor, std::string_view text);

}  // namespace railyard
