#include "base/log.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <array>
#include <cstdio>
#include <future>

#include "base/fd.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

/// More than the log and a pipe can hold together.
constexpr std::size_t flood_size = 5000;

void flood() {
  for (std::size_t number = 0; number < flood_size; ++number) {
    log(LogLevel::error, "line {} {:1000}", number, "");
  }
}

/// Follows the lines of a flood, each of which must come in its turn or be counted as dropped.
struct Audit {
  void take(std::string_view line) {
    line.remove_prefix(line.starts_with("railyard: ") ? line.rfind(": ") + 2 : 0);
    if (line.starts_with("line ")) {
      EXPECT_EQ(std::stoul(std::string(line.substr(5))), written + dropped);
      ++written;
    } else {
      EXPECT_THAT(std::string(line), testing::HasSubstr("log lines were dropped"));
      dropped += std::stoul(std::string(line));
    }
  }
  [[nodiscard]] bool complete() const { return written + dropped == flood_size; }

  std::size_t written = 0;
  std::size_t dropped = 0;
};

TEST(Log, AStalledSinkHoldsUpNobodyAndIsToldWhatItMissed) {
  std::promise<void> released;
  std::promise<void> complete;
  Audit audit;
  set_log_sink([&, release = released.get_future()](LogLevel, std::string_view line) {
    release.wait();
    audit.take(line);
    if (audit.complete()) {
      complete.set_value();
    }
  });
  flood();
  released.set_value();
  complete.get_future().wait();
  set_log_sink({});
  EXPECT_GT(audit.written, 0);
  EXPECT_GT(audit.dropped, 0);
}

TEST(Log, AFullPipeHoldsUpNobodyAndIsToldWhatItMissed) {
  for (const int flags : {0, O_NONBLOCK}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(::pipe(ends.data()), 0);
    const Fd writing(ends[1]);
    FILE* const reading = ::fdopen(ends[0], "r");
    ::fcntl(writing.get(), F_SETFL, flags);
    const Fd original(::dup(STDERR_FILENO));
    ::dup2(writing.get(), STDERR_FILENO);
    flood();
    Audit audit;
    for (std::array<char, 2000> line{}; !audit.complete();) {
      audit.take(std::fgets(line.data(), line.size(), reading));
    }
    ::dup2(original.get(), STDERR_FILENO);
    (void)std::fclose(reading);
    EXPECT_GT(audit.dropped, 0);
  }
}

TEST(Log, AForkedChildDoesNotWaitForItsParentsSink) {
  std::promise<void> entered;
  std::promise<void> released;
  set_log_sink([&, release = released.get_future()](LogLevel, std::string_view) {
    entered.set_value();
    release.wait();
  });
  log_line(LogLevel::error, "held");
  entered.get_future().wait();
  const pid_t child = ::fork();
  if (child == 0) {
    set_log_sink({});
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  released.set_value();
  set_log_sink({});
  EXPECT_EQ(status, 0);
}

TEST(Log, TheLastLineIsWrittenBeforeTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto log_and_exit = [] {
    log_line(LogLevel::error, "last words");
    std::exit(0);
  };
  EXPECT_EXIT(log_and_exit(), testing::ExitedWithCode(0), "railyard: error: last words");
}

}  // namespace
}  // namespace railyard::test
