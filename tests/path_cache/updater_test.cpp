// What a port asks the SA, and when. The test plays the SA and the clock.

#include "path_cache/updater.hpp"

#include <fmt/core.h>

#include "path_cache/sa_bytes.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using path_cache::Updater;
using testing::ElementsAre;
using testing::IsEmpty;
using State = PathCacheReport::State;

constexpr std::uint16_t manager_lid = 900;

class SaUpdater : public testing::Test {
 protected:
  /// The next request, in words; empty if there is none.
  std::string next() {
    const auto request = updater.poll(now);
    if (!request) {
      return "";
    }
    if (get_big(request->mad, 16, 2) == 1) {
      pings.push_back(request->mad);
      return "";
    }
    asked = request->mad;
    timeout = request->timeout;
    const std::uint64_t attribute = get_big(asked, 16, 2);
    if (attribute != 0x35) {
      return attribute == 3 ? fmt::format("trap {}", get_big(asked, sa_data + 26, 2)) : "check";
    }
    const bool single = (get_big(asked, 48, 8) & 4U) != 0;
    return single ? fmt::format("host {}", get_big(asked, sa_data + 20, 4) / 2) : "table";
  }

  /// Moves the clock on to the next request.
  std::string await() {
    for (const Deadline limit = now + 2h; now < limit; now += 100ms) {
      if (std::string request = next(); !request.empty()) {
        return request;
      }
    }
    return "";
  }

  Buffer true_answer() {
    const std::uint64_t attribute = get_big(asked, 16, 2);
    if (attribute == 3) {
      Buffer mad = answer_to(asked, 200, refuses_subscriptions ? 0x0700 : 0);
      mad[sa_data + 23] = asked[sa_data + 23];
      remembers_subscriptions = !refuses_subscriptions;
      return mad;
    }
    if (attribute == 0xf3) {
      Buffer mad = answer_to(asked, remembers_subscriptions ? 128 : 0, check_status);
      put_big(mad, 44, 2, 8);
      for (std::size_t row = 0; sa_data + 64 * row < mad.size(); ++row) {
        put_big(mad, sa_data + 64 * row + 46, 6, 0x0101ffff0040 + row);
      }
      return mad;
    }
    std::vector<PathRecord> paths = subnet;
    if (const auto only = load<Gid>(&asked[sa_data + 8]); only != Gid{}) {
      std::erase_if(paths, [&](const PathRecord& path) { return path.dgid != only; });
    }
    return table_answer(asked, paths);
  }

  void deliver(const Buffer& mad) { updater.on_mad(mad, manager_lid, now); }

  /// Answers all requests for this long, and lists them.
  std::vector<std::string> serve(Duration time = {}) {
    std::vector<std::string> requests;
    for (const Deadline end = now + time; requests.size() < 1000;) {
      if (std::string request = next(); !request.empty()) {
        requests.push_back(std::move(request));
        deliver(true_answer());
      } else if (now < end) {
        now += 100ms;
      } else {
        break;
      }
    }
    return requests;
  }

  void subscribe_and_fill() {
    updater.on_reports_claimed();
    EXPECT_THAT(serve(), ElementsAre("trap 64", "trap 65", "table"));
  }

  void trap(unsigned number, unsigned host) { deliver(report_of(number, host_gid(host))); }

  [[nodiscard]] std::vector<PathRecord> cached() const {
    const auto table = updater.contents().table;
    std::vector<PathRecord> paths;
    if (table) {
      paths.assign(table->records().begin(), table->records().end());
    }
    sort_stably(paths, &PathRecord::dgid);
    return paths;
  }

  std::vector<Buffer> pings;
  path_cache::CacheSettings settings{
      .paths_per_dest = 127, .refresh = 15min, .renewal = 1min, .retry_min = 4s, .retry_max = 256s};
  path_cache::PortInfo port{
      .device = "mlx5_0", .gid = host_gid(0), .active = true, .lid = 1, .manager_lid = manager_lid};
  Updater updater{settings, port, 1};
  Deadline now = Deadline(1h);
  Buffer asked;
  Duration timeout{};

  std::vector<PathRecord> subnet = paths_to_hosts(0, 8);
  bool refuses_subscriptions = false;
  bool remembers_subscriptions = false;
  unsigned check_status = 0;
};

TEST_F(SaUpdater, OneTableFillsIt) {
  EXPECT_EQ(updater.contents().state, State::filling);
  EXPECT_THAT(serve(10min), ElementsAre("table"));
  EXPECT_EQ(cached(), subnet);
  EXPECT_EQ(updater.contents().state, State::ready);
}

TEST_F(SaUpdater, KeepsNoMoreThanTheLimitWhateverTheSaSends) {
  settings.paths_per_dest = 3;
  serve();
  EXPECT_EQ(get_big(asked, sa_data + 49, 1), 0x83);
  EXPECT_EQ(cached(), paths_to_hosts(0, 8, 3));
}

TEST_F(SaUpdater, ARefreshReplacesWhatItReturnsAndDropsTheRest) {
  serve();
  subnet = paths_to_hosts(4, 12, 2);
  updater.refresh(now);
  EXPECT_THAT(serve(), ElementsAre("table"));
  EXPECT_EQ(cached(), subnet);
}

TEST_F(SaUpdater, AFailedRefreshKeepsTheOldTableAndWaits) {
  serve();
  updater.refresh(now);
  ASSERT_EQ(next(), "table");
  Buffer cut = table_answer(asked, paths_to_hosts(20, 30));
  cut.resize(256);
  deliver(cut);
  EXPECT_EQ(cached(), subnet);
  EXPECT_EQ(updater.contents().state, State::stale);
  EXPECT_THAT(updater.contents().problem, testing::HasSubstr("cut short"));
  EXPECT_THAT(serve(3900ms), IsEmpty());
  EXPECT_THAT(serve(100ms), ElementsAre("table"));
  EXPECT_EQ(updater.contents().state, State::ready);
}

TEST_F(SaUpdater, TheWaitDoublesFrom4To256Seconds) {
  ASSERT_EQ(next(), "table");
  EXPECT_EQ(timeout, 4s);
  for (const Duration most : {8s, 16s, 32s, 64s, 128s, 256s, 256s, 256s}) {
    const Deadline due = now + timeout;
    if (most == 32s) {
      updater.on_undelivered(Bytes(asked).first(24), now);  // which must not shorten the wait
    }
    ASSERT_EQ(await(), "table");
    EXPECT_TRUE(now >= due && now < due + 100ms);
    EXPECT_TRUE(timeout >= most / 2 && timeout <= most);
    EXPECT_EQ(updater.contents().state, State::failed);
  }
  EXPECT_THAT(updater.contents().problem, testing::HasSubstr("LID 900 does not answer mlx5_0:1"));
  deliver(true_answer());
  updater.refresh(now);
  ASSERT_EQ(next(), "table");
  EXPECT_EQ(timeout, 4s);
}

TEST_F(SaUpdater, LookupsDoNotWaitForATableThatAnIdleManagerDrops) {
  ASSERT_EQ(next(), "table");
  EXPECT_THAT(serve(100ms), IsEmpty());
  ASSERT_EQ(pings.size(), 1);
  deliver(answer_to(pings[0], 200, 0));
  EXPECT_EQ(updater.contents().state, State::filling);
  EXPECT_THAT(serve(100ms), IsEmpty());
  EXPECT_EQ(updater.contents().state, State::failed);
  EXPECT_THAT(updater.contents().problem, testing::HasSubstr("sa_enhanced_trust_model"));
  deliver(true_answer());  // It was only slow.
  EXPECT_EQ(updater.contents().state, State::ready);
}

TEST_F(SaUpdater, AManagerThatHasJustStartedIsNotSaidToDropTables) {
  ASSERT_EQ(next(), "table");
  ASSERT_EQ(await(), "table");
  for (const char* const problem : {"does not answer", "sa_enhanced_trust_model"}) {
    EXPECT_THAT(serve(100ms), IsEmpty());
    deliver(answer_to(pings.back(), 200, 0));
    ASSERT_EQ(await(), "table");
    EXPECT_THAT(updater.contents().problem, testing::HasSubstr(problem));
  }
}

TEST_F(SaUpdater, LookupsWaitForATableWhileTheManagerIsBusy) {
  ASSERT_EQ(next(), "table");
  EXPECT_THAT(serve(1100ms), IsEmpty());
  ASSERT_EQ(pings.size(), 1);
  deliver(answer_to(pings[0], 200, 0));
  EXPECT_THAT(serve(900ms), IsEmpty());
  EXPECT_EQ(updater.contents().state, State::filling);
}

TEST_F(SaUpdater, ALateAnswerIsNotTakenForTheNextOne) {
  next();
  const Buffer late = true_answer();
  await();
  deliver(late);
  EXPECT_THAT(cached(), IsEmpty());
  EXPECT_TRUE(updater.awaits_answer());
}

TEST_F(SaUpdater, APortThatComesIsAskedForAloneAndOneThatGoesIsNot) {
  subscribe_and_fill();
  subnet = paths_to_hosts(1, 9);
  trap(64, 8);
  trap(65, 0);
  EXPECT_THAT(serve(), ElementsAre("host 8"));
  EXPECT_EQ(cached(), subnet);
}

TEST_F(SaUpdater, OnlyTheManagersReportsCountButAllAreAcknowledged) {
  subscribe_and_fill();
  EXPECT_TRUE(updater.on_mad(report_of(65, host_gid(3)), manager_lid + 1, now));
  serve();
  EXPECT_EQ(cached(), subnet);
}

TEST_F(SaUpdater, OneQueryIsOutstandingAndQueuedOnesMerge) {
  subscribe_and_fill();
  trap(64, 1);
  ASSERT_EQ(next(), "host 1");
  for (const unsigned host : {2U, 3U, 2U, 4U, 3U}) {
    trap(64, host);
    EXPECT_EQ(next(), "");
  }
  trap(65, 4);
  deliver(true_answer());
  EXPECT_THAT(serve(), ElementsAre("host 2", "host 3"));
}

TEST_F(SaUpdater, ARefreshSupersedesTheQueueAndSoDoesALongQueue) {
  subscribe_and_fill();
  trap(64, 1);
  updater.refresh(now);
  updater.refresh(now);
  trap(64, 2);
  EXPECT_THAT(serve(), ElementsAre("table"));
  for (unsigned host = 0; host <= Updater::max_queued; ++host) {
    trap(64, host);
  }
  EXPECT_THAT(serve(), ElementsAre("table"));
}

TEST_F(SaUpdater, ReportsThatOvertakeAnAnswerStillCount) {
  subscribe_and_fill();
  updater.refresh(now);
  next();
  const Buffer outdated = true_answer();
  subnet = paths_to_hosts(1, 9);
  trap(65, 0);
  trap(64, 8);
  deliver(outdated);
  EXPECT_THAT(serve(), ElementsAre("host 8"));
  EXPECT_EQ(cached(), subnet);
}

TEST_F(SaUpdater, ALostQueryForOnePortIsRepeatedAndHoldsNoRemovalUp) {
  subscribe_and_fill();
  trap(64, 8);
  next();
  trap(65, 0);
  serve(100ms);
  EXPECT_EQ(cached(), paths_to_hosts(1, 8));
  EXPECT_EQ(await(), "host 8");
}

TEST_F(SaUpdater, RechecksOnlyWhatItHasAndNeverWithAWholeTable) {
  subnet = paths_to_hosts(0, 400, 1);
  serve();
  const auto table = updater.contents().table;
  updater.recheck(host_gid(999));
  EXPECT_THAT(serve(), IsEmpty());
  for (const PathRecord& path : subnet) {
    updater.recheck(path.dgid);
  }
  EXPECT_EQ(serve().size(), Updater::max_queued);
  EXPECT_EQ(updater.table_queries(), 1);
  EXPECT_EQ(updater.contents().table, table) << "nothing changed, so nothing is copied";
}

TEST_F(SaUpdater, WhereSubscriptionsAreRefusedItRefreshesWithJitter) {
  refuses_subscriptions = true;
  updater.on_reports_claimed();
  EXPECT_THAT(serve(), ElementsAre("trap 64", "table"));
  EXPECT_EQ(updater.contents().state, State::ready);
  std::set<Duration> periods;
  for (Deadline last = now; periods.size() < 8; deliver(true_answer())) {
    if (await() == "table") {
      ASSERT_TRUE(periods.insert(now - std::exchange(last, now)).second);
    }
  }
  EXPECT_GE(*periods.begin(), 15min * 0.75);
  EXPECT_LE(*periods.rbegin(), 15min * 1.25 + 100ms);
  refuses_subscriptions = false;
  EXPECT_THAT(serve(76s), testing::IsSupersetOf({"trap 64", "trap 65", "table"}));
}

TEST_F(SaUpdater, ASubscriptionThatIsIgnoredDoesNotKeepTheTableAway) {
  settings.renewal = 1s;
  updater.on_reports_claimed();
  ASSERT_EQ(next(), "trap 64");
  updater.on_undelivered(asked, now);
  EXPECT_EQ(await(), "table");
}

TEST_F(SaUpdater, SubscribingDoesNotResetTheWaitForATable) {
  settings.renewal = 1s;
  refuses_subscriptions = true;
  updater.on_reports_claimed();
  while (updater.table_queries() < 8) {
    if (await() != "table") {
      deliver(true_answer());
    }
  }
  EXPECT_GE(timeout, 128s);
}

TEST_F(SaUpdater, WhileSubscribedItOnlyChecksAndRefreshesRarely) {
  subscribe_and_fill();
  EXPECT_THAT(serve(44min),
              testing::AllOf(testing::Each("check"), testing::SizeIs(testing::Gt(30))));
  EXPECT_THAT(serve(32min), testing::Contains("table").Times(1));
}

TEST_F(SaUpdater, ARestartedManagerIsSubscribedToAgainAndAskedForEverything) {
  subscribe_and_fill();
  remembers_subscriptions = false;
  ASSERT_EQ(await(), "check");
  deliver(true_answer());
  EXPECT_THAT(serve(), ElementsAre("trap 64", "trap 65", "table"));
}

TEST_F(SaUpdater, AManagerThatListsNoSubscriptionsIsJustSubscribedToAgain) {
  subscribe_and_fill();
  check_status = 0x000c;
  ASSERT_EQ(await(), "check");
  deliver(true_answer());
  EXPECT_THAT(serve(), ElementsAre("trap 64", "trap 65"));
}

TEST_F(SaUpdater, EachChangeOfThePortBringsOneRefresh) {
  subscribe_and_fill();
  const auto expect_refresh = [&](bool event, bool keeps_table) {
    updater.on_port(port, event, now);
    updater.on_port(port, event, now);
    EXPECT_EQ(cached().empty(), !keeps_table);
    EXPECT_THAT(serve(4s), ElementsAre("trap 64", "trap 65", "table"));
  };
  updater.on_port(port, false, now);
  EXPECT_THAT(serve(4s), IsEmpty());
  expect_refresh(true, true);
  port.pkeys.push_back(0x8010);
  expect_refresh(false, true);
  port.manager_lid = 5;
  expect_refresh(false, true);
  port.lid = 17;
  expect_refresh(false, false);
}

TEST_F(SaUpdater, ANewManagerEndsTheWaitForTheOldOne) {
  while (timeout < 128s) {
    await();
  }
  port.manager_lid = 5;
  updater.on_port(port, false, now);
  EXPECT_THAT(serve(4s), ElementsAre("table"));
}

TEST_F(SaUpdater, APortThatIsDownHasNoPathsAndAsksNothing) {
  subscribe_and_fill();
  updater.refresh(now);
  next();
  port.active = false;
  updater.on_port(port, true, now);
  deliver(true_answer());
  trap(64, 3);
  EXPECT_THAT(serve(5min), IsEmpty());
  EXPECT_EQ(updater.contents().state, State::down);
  EXPECT_THAT(cached(), IsEmpty());
  port.active = true;
  updater.on_port(port, true, now);
  EXPECT_THAT(serve(4s), ElementsAre("trap 64", "trap 65", "table"));
  EXPECT_EQ(cached(), subnet);
}

TEST_F(SaUpdater, AgreesWithAChangingSubnetWhenAFifthOfEverythingIsLost) {
  std::mt19937 random(5);
  const auto survives = [&] { return random() % 5 != 0; };
  updater.on_reports_claimed();
  for (int round = 0; round < 20; ++round) {
    for (int step = 0; step < 200; ++step, now += 1s) {
      const Buffer answer = !next().empty() && survives() ? true_answer() : Buffer();
      const auto host = static_cast<unsigned>(1 + random() % 20);
      const bool left =
          std::erase_if(subnet, [&](const auto& path) { return path.dgid == host_gid(host); }) != 0;
      if (!left) {
        std::ranges::copy(paths_to_hosts(host, host + 1), std::back_inserter(subnet));
      }
      // Even rounds lose no Report, and so must agree without a refresh.
      if (round % 2 == 0 || survives()) {
        trap(left ? 65 : 64, host);
      }
      if (survives()) {
        deliver(answer);
      }
    }
    serve(round % 2 == 0 ? 6min : 80min);
    sort_stably(subnet, &PathRecord::dgid);
    ASSERT_EQ(cached(), subnet) << round;
  }
}

}  // namespace
}  // namespace railyard::test
