// What `railyard top` makes of two statuses.

#include <regex>

#include <fmt/core.h>

#include "base/text.hpp"
#include "support/expect.hpp"
#include "support/scratch.hpp"
#include "top/line_rate.hpp"
#include "top/view.hpp"

namespace railyard::apps::top {
namespace {

using test::must;
using testing::ContainsRegex;
using testing::HasSubstr;

constexpr std::string_view idle = R"("rails": [], "workers": [], "peers": [])";

Json status_at(unsigned second, std::string_view parts, std::string_view run = "a") {
  return must(Json::parse(fmt::format(
      R"({{"name": "store", "address": "10.0.0.5:7988", "incarnation": "{}", "uptime_ns": {}, {}}})",
      run, second * 1'000'000'000ULL, parts)));
}

/// Every counter is in proportion to `step`.
std::string busy_node(std::uint64_t step) {
  return fmt::format(
      R"("rails": [
        {{"nid": "10.0.0.5@o2ib", "driver": "ib", "device": "mlx5_0:1", "state": "up", "fault": "",
          "health": 1000, "tx_bytes": {0}, "rx_bytes": {1}, "tx_messages": {2}, "failovers": 0}},
        {{"nid": "10.1.0.5@tcp", "driver": "tcp", "device": "eth1", "state": "degraded", "fault": "",
          "health": 250, "tx_bytes": {1}, "fault_drops": {3}, "replayed_frames": {3}, "failovers": 2}}],
      "workers": [{{"index": 0, "state": "polling", "busy_ns": {4}, "longest_poll_ns": 42000,
          "sessions": 3, "tx_bytes": {0}, "credit_stalls": {2}, "failovers": 2}}],
      "peers": [
        {{"id": 1, "address": "10.0.0.6:7988", "name": "quiet", "sessions": 1, "failovers": 0, "paths": []}},
        {{"id": 2, "address": "10.0.0.7:7988", "name": "loud", "sessions": 2, "tx_bytes": {0},
          "failovers": 2, "failed_paths": 1, "paths": [{{"state": "active"}}, {{"state": "failed"}}]}}])",
      step * 12'500'000'000, step * 2'097'152, step * 3000, step * 5, step * 1'500'000'000);
}

class Top : public testing::Test {
 protected:
  Top() {
    write("class/infiniband/mlx5_0/ports/1/rate", "100 Gb/sec (4X EDR)\n");
    write("class/net/eth1/speed", "-1\n");
    view.update(status_at(100, busy_node(1)));
    view.update(status_at(102, busy_node(2)));
  }

  void write(const std::string& name, std::string_view text) const {
    const auto path = std::filesystem::path(sysfs.path()) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  [[nodiscard]] std::string shown(const Style& style = {}) const {
    return join(view.body(style), "\n") + "\n";
  }

  test::Scratch sysfs;
  View view{sysfs.path()};
};

TEST_F(Top, ShowsRatesAndBarsAndTheBusiestPeerFirst) {
  EXPECT_EQ(view.title(), "store at 10.0.0.5:7988, up 0:01:42");
  EXPECT_EQ(shown({.width = 79}), R"(
RAIL           STATE     HEALTH         LOAD                  SENT     RECEIVED
10.0.0.5@o2ib  up        [######] 1000  [###   ]  50%  5.821 GiB/s      1 MiB/s
10.1.0.5@tcp   degraded  [##    ]  250  [#     ]   0%      1 MiB/s        0 B/s

WORKER  BUSY             LONGEST POLL         SENT     RECEIVED   MSG/S  DROP/S
0       [######  ]  75%         42 us  5.821 GiB/s        0 B/s       0       0

PEER           NAME   PATHS                      SENT     RECEIVED   MSG/S
10.0.0.7:7988  loud   1 active, 1 failed  5.821 GiB/s        0 B/s       0
10.0.0.6:7988  quiet  0 active                  0 B/s        0 B/s       0
)");
  EXPECT_THAT(shown(), ContainsRegex(R"(50%  100 Gb/s +5.821 GiB/s +1 MiB/s +1.5k +0 +0 +0 +0)"));
  EXPECT_THAT(shown(), ContainsRegex(R"(peak +1 MiB/s +0 B/s +0 +2.5 +2.5 +0 +2)"));
}

TEST_F(Top, FitsEveryWidth) {
  const std::regex colour("\x1b\\[[0-9]*m");
  for (std::size_t width = 0; width <= 200; ++width) {
    for (const std::string& line : view.body({.width = width, .colour = true, .blocks = true})) {
      const std::string plain = std::regex_replace(line, colour, "");
      const auto begins_character = [](char byte) { return (byte & 0xc0) != 0x80; };
      ASSERT_LE(std::ranges::count_if(plain, begins_character), width) << plain;
    }
  }
}

TEST_F(Top, TroubleHasAColour) {
  EXPECT_THAT(shown({.colour = true}), HasSubstr("\x1b[33mdegraded"));
  EXPECT_THAT(shown({.colour = true}), ContainsRegex("\x1b\\[31m +2.5"));
}

TEST_F(Top, ARailThatWasAddedAgainBeginsFromZero) {
  view.update(status_at(104, busy_node(1)));
  EXPECT_THAT(shown(), ContainsRegex("50%  100 Gb/s +5.821 GiB/s"));
}

TEST_F(Top, AnotherRunHasNoRatesUntilItsSecondStatus) {
  view.update(status_at(200, busy_node(9), "b"));
  EXPECT_FALSE(view.has_rates());
  EXPECT_THAT(shown(), testing::Not(HasSubstr("B/s")));
  view.update(status_at(201, idle, "b"));
  EXPECT_TRUE(view.has_rates());
  EXPECT_THAT(shown(), HasSubstr("no peers"));
}

TEST_F(Top, AnyTextIsEscapedAndCutShort) {
  view.update(status_at(
      104, fmt::format(R"("peers": [{{"name": "\u001b[2J\n\u65e5{}"}}])", std::string(1000, 'x'))));
  EXPECT_THAT(shown(), ContainsRegex(R"(\\x1b\[2J\\x0a\\xe6\\x97\\xa5x{25} )"));
}

TEST_F(Top, LineRatesComeFromTheKernel) {
  write("class/infiniband/efa_0/ports/1/rate", "2.5 Gb/sec (1X SDR)\n");
  write("class/net/eth0/speed", "25000\n");
  const auto gigabits = [this](std::string_view driver, std::string_view device) {
    return line_rate_of(driver, device, sysfs.path()) * 8 / 1e9;
  };
  EXPECT_EQ(gigabits("efa", "efa_0"), 2.5);
  EXPECT_EQ(gigabits("tcp", "eth0"), 25);
  EXPECT_EQ(gigabits("tcp", "eth0:1"), 25);
  EXPECT_EQ(gigabits("tcp", "eth1"), 0);
  EXPECT_EQ(gigabits("ib", "mlx5_0:2"), 0);
  EXPECT_EQ(gigabits("tcp", "../net/eth0"), 0);
}

}  // namespace
}  // namespace railyard::apps::top
