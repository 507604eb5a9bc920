#include <algorithm>
#include <map>
#include <thread>

#include <rapidcheck.h>

#include "lcore/eal.hpp"
#include "lcore/idler.hpp"
#include "lcore/lcore.hpp"
#include "lcore/load.hpp"
#include "lcore/poll_loop.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

struct Alarm {
  void ring() const { log->push_back(when); }

  std::vector<int>* log = nullptr;
  int when = 0;
  Timer timer = Timer::calling<&Alarm::ring>(this);
};

TEST(Timers, FireInOrderHoweverTheyWereMovedAndStopped) {
  EXPECT_TRUE(rc::check([](const std::vector<std::pair<std::uint8_t, std::int8_t>>& steps) {
    Timers timers(0);
    std::vector<int> fired;
    std::map<int, Alarm> alarms;
    for (const auto& [id, when] : steps) {
      Alarm& alarm = alarms[id % 32];
      alarm.log = &fired;
      alarm.when = when;  // NOLINT(bugprone-signed-char-misuse): it is a number
      timers.start(alarm.timer, Deadline(Duration(when)));
      if (when % 4 == 0) {
        alarms.erase(id % 32);
      }
    }
    std::vector<int> due;
    for (const auto& [id, alarm] : alarms) {
      due.insert(due.end(), alarm.when <= 50 ? 1 : 0, alarm.when);
    }
    std::ranges::sort(due);
    timers.fire(Deadline(Duration(50)));
    RC_ASSERT(fired == due);
  }));
}

TEST(Idler, SpinsThenYieldsThenSleepsUnlessToldToSpin) {
  const Deadline start(1h);
  Idler adaptive(IdlePolicy::adaptive);
  EXPECT_EQ(adaptive.next(true, start), IdleStep::spin);
  EXPECT_EQ(adaptive.next(false, start + 199us), IdleStep::spin);
  EXPECT_EQ(adaptive.next(false, start + 999us), IdleStep::yield);
  EXPECT_EQ(adaptive.next(false, start + 1ms), IdleStep::sleep);
  EXPECT_EQ(adaptive.next(true, start + 51ms), IdleStep::spin);
  adaptive.set_shares_cpu(true);
  EXPECT_EQ(adaptive.next(false, start + 51ms), IdleStep::yield);
  EXPECT_EQ(Idler(IdlePolicy::spin).next(false, start), IdleStep::spin);
}

TEST(Idler, RidesOutAPauseInSteadyTrafficButNotATrickle) {
  Deadline now(1h);
  Idler idler(IdlePolicy::adaptive);
  // Gives how long the worker stays awake in the gap after one call.
  const auto call = [&](Duration gap) {
    idler.next(true, now);
    Duration awake = 100us;
    while (awake < gap && idler.next(false, now + awake) != IdleStep::sleep) {
      awake += 100us;
    }
    now += gap;
    return awake;
  };
  for (int count = 0; count < 200; ++count) {
    ASSERT_EQ(call(900us), 900us);
  }
  EXPECT_EQ(call(40ms), 40ms);
  call(40ms);
  for (int count = 0; count < 10; ++count) {
    EXPECT_EQ(call(40ms), 1ms);
  }
}

TEST(Load, HasATotalAShareOfFiveSecondsAndTheLongestPollOfAMinute) {
  const Deadline start(1h);
  Load load;
  const auto at = [&](Duration time) {
    const Load::Reading reading = load.read(start + time);
    return std::tuple(reading.busy, reading.busy_percent, reading.longest_poll);
  };
  EXPECT_EQ(at(0s), std::tuple(0s, 0U, 0s));
  load.add_poll(start, start + 700ms);
  for (Duration time = 1s; time < 10s; time += 500ms) {
    load.add_poll(start + time, start + time + 100ms);
  }
  EXPECT_EQ(at(10s), std::tuple(2500ms, 20U, 700ms));
  EXPECT_EQ(at(14s), std::tuple(2500ms, 4U, 700ms));
  EXPECT_EQ(at(61s), std::tuple(2500ms, 0U, 100ms));
  EXPECT_EQ(at(70s), std::tuple(2500ms, 0U, 0s));
  // It ends in the place of the first second, and is longer than the span of the share.
  load.add_poll(start + 108s, start + 128s);
  EXPECT_EQ(at(128s), std::tuple(22500ms, 100U, 20s));
}

TEST(Mailbox, KeepsEachSendersOrderPastTheRingsSizeAndWakesTheWorker) {
  must(start_eal());
  const auto loop = must(PollLoop::create(16, 0));
  constexpr unsigned each = 5000;
  std::array<unsigned, 3> next{};
  unsigned in_order = 0;
  unsigned delivered = 0;
  const auto send_all = [&](unsigned sender) {
    for (unsigned number = 0; number < each; ++number) {
      loop->mailbox().post([&, sender, number] {
        ++delivered;
        in_order += next.at(sender)++ == number ? 1U : 0U;
      });
    }
  };
  send_all(0);
  EXPECT_TRUE(loop->mailbox().crowded());
  const std::jthread second(send_all, 1);
  const std::jthread third(send_all, 2);
  const Deadline limit = after(1min);
  while (delivered < 3 * each && Clock::now() < limit) {
    if (loop->poll(loop->read_clock()) == 0 && loop->prepare_wait(limit)) {
      loop->wait();
    }
  }
  EXPECT_LT(Clock::now(), limit) << "a wake-up was lost";
  EXPECT_EQ(in_order, 3 * each);
}

TEST(Lcores, ACpuIsTakenOnlyOnceWhileItsClaimLasts) {
  const auto count = static_cast<unsigned>(CpuSet::of_process().list().size());
  const std::vector<Lcore> all = free_lcores(count + 1);
  EXPECT_FALSE(all.back().claim);
  EXPECT_EQ(all.back().cpus.list().size(), count);
  // Other nodes on this machine may hold some, or let theirs go.
  const Lcore another = std::move(free_lcores(1).front());
  for (const Lcore& lcore : all) {
    EXPECT_FALSE(lcore.claim && another.claim && lcore.cpus.list() == another.cpus.list());
  }
}

}  // namespace
}  // namespace railyard::test
