#include "rails/selection.hpp"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "rails/health.hpp"
#include "rails/plan.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using enum NetType;

const Position on_node_0{.numa_node = 0, .numa_distances = {10, 21}, .gpu_distances = {3, 0}};
const Position on_node_1{.numa_node = 1, .numa_distances = {21, 10}, .gpu_distances = {0, 3}};
const Position within_range{.numa_node = 1, .numa_distances = {21, 21}};

struct Contest {
  std::string_view reason;  ///< empty for a tie
  PathAttributes winner;
  PathAttributes loser;
  Placement buffers{};
};

// In each row the loser is the better at every later step.
const std::vector<Contest> contests = {
    {"failed", {.priority = 9, .degraded = true}, {.failed = true, .type = shm}},
    {"priority", {.priority = 1, .degraded = true}, {.priority = 2, .type = shm}},
    {"faster driver", {.type = shm, .degraded = true}, {.type = o2ib}},
    {"faster driver", {.type = o2ib, .degraded = true}, {.type = tcp}},
    {"faster driver", {.type = efa, .degraded = true}, {.type = dpdk}},
    {"faster driver", {.type = dpdk, .degraded = true}, {.type = tcp}},
    {"degraded", {.local = on_node_0}, {.degraded = true, .local = on_node_1}, {1, -1, {0}}},
    {"GPU", {.local = on_node_1}, {.local = on_node_0}, {0, -1, {0}}},
    {"the GPU",
     {.local = on_node_1, .peer_gpu_distances = {3}},
     {.local = on_node_0, .peer_gpu_distances = {0}},
     {0, -1, {0, 0}}},
    {"peer's GPU",
     {.local = on_node_1, .peer_gpu_distances = {0}},
     {.local = on_node_0, .peer_gpu_distances = {3}},
     {0, -1, {.peer = 0}}},
    {"GPU", {.local = on_node_0}, {}, {-1, -1, {0}}},
    {"nearer NUMA",
     {.local = on_node_0, .peer_numa_node = 0},
     {.local = on_node_1, .peer_numa_node = 1},
     {0, 1}},
    {"nearer NUMA", {.local = on_node_1}, {.local = on_node_0}, {1}},
    {"peer's rails", {.peer_numa_node = 1}, {.peer_numa_node = 0}, {0, 1}},
    {"", {.local = on_node_0}, {.local = on_node_1}},
    {"", {.local = on_node_0}, {.local = on_node_1}, {7}},
    {"", {.local = on_node_0}, {.local = within_range}, {0}},
    {"", {.local = on_node_0}, {}, {0}},
    {"", {.peer_numa_node = 1}, {}, {0, 1}},
};

TEST(Selection, EachStepOnlyBreaksTheTiesOfThoseBefore) {
  for (const Contest& contest : contests) {
    SCOPED_TRACE(&contest - contests.data());
    const PathCost winner = cost_of(contest.winner, contest.buffers);
    const PathCost loser = cost_of(contest.loser, contest.buffers);
    EXPECT_TRUE(contest.reason.empty() ? winner == loser : winner < loser);
    EXPECT_THAT(why_outranked(loser, winner), testing::HasSubstr(std::string(contest.reason)));
    EXPECT_EQ(why_outranked(loser, winner).empty(), contest.reason.empty());
  }
}

/// Rails of one net, a row for each local one. A digit is the distance; `x` and `y` are 0 and 1 for
/// a pair that has failed. In the answer `L` is a lane, `d` a detour and `.` redundant.
std::string plan_for(std::string_view distances, const std::vector<int>& numa_nodes = {},
                     const std::vector<Gpus>& gpus = {}) {
  std::vector<Candidate> candidates;
  RailPair next;
  for (const char cell : distances) {
    if (cell == ' ') {
      next = {static_cast<std::uint16_t>(next.local + 1), 0};
      continue;
    }
    const bool failed = cell >= 'x';
    Candidate& pair =
        candidates.emplace_back(next, cell - (failed ? 'x' : '0'), PathAttributes{failed});
    if (!numa_nodes.empty()) {
      pair.attributes.local.numa_node = numa_nodes.at(next.local);
      pair.attributes.peer_numa_node = numa_nodes.at(next.remote);
    }
    // Each GPU has two rails.
    pair.attributes.local.gpu_distances = {next.local / 2U, 1 - next.local / 2U};
    pair.attributes.peer_gpu_distances = {next.remote / 2U, 1 - next.remote / 2U};
    ++next.remote;
  }
  const std::vector<Use> uses = plan_lanes(candidates, gpus);
  std::string answer;
  auto use = uses.begin();
  for (const char cell : distances) {
    answer += cell == ' ' ? ' ' : std::string_view("L.d-").at(static_cast<unsigned>(*use++));
  }
  return answer;
}

TEST(Plan, GivesEveryRailItsNearestWorkingPartner) {
  EXPECT_EQ(plan_for("00 00"), "L. .L");
  EXPECT_EQ(plan_for("000 000 000"), "L.. .L. ..L");
  EXPECT_EQ(plan_for("10 01"), "dL Ld");
  EXPECT_EQ(plan_for("000"), "LLL");
  EXPECT_EQ(plan_for("0 0"), "L L");
  EXPECT_EQ(plan_for("01 11"), "L. .L");  // routed
  EXPECT_EQ(plan_for(""), "");
}

TEST(Plan, AFailureAddsStandInsAndMovesNothing) {
  EXPECT_EQ(plan_for("x0 00"), "LL LL");
  EXPECT_EQ(plan_for("xx 00"), "LL LL");
  EXPECT_EQ(plan_for("x1 10"), "Ld dL");
  EXPECT_EQ(plan_for("x1 1x"), "LL LL");
}

TEST(Plan, ReachesEachOfThePeersNumaNodesFromEachOfOurs) {
  EXPECT_EQ(plan_for("00 00", {0, 1}), "LL LL");
  EXPECT_EQ(plan_for("00 00", {1, 1}), "L. .L");
  EXPECT_EQ(plan_for("01 10", {0, 1}), "Ld dL");
}

TEST(Plan, UsesAllTheRailsOfTwoNumaNodesBetweenThem) {
  EXPECT_EQ(plan_for("0000 0000 0000 0000", {0, 0, 1, 1}), "L.L. .L.L L.L. .L.L");
  EXPECT_EQ(plan_for("000 000 000", {0, 0, 1}), "L.L .LL LLL");
}

TEST(Plan, JoinsTheRailsOfTheGpusInUseAndThenTheNextNearest) {
  EXPECT_EQ(plan_for("0000 0000 0000 0000", {}, {{0, 0}}), "L... .L.. ..L. ...L");
  EXPECT_EQ(plan_for("0000 0000 0000 0000", {}, {{0, 1}}), "L.L. .L.L ..L. ...L");
  EXPECT_EQ(plan_for("00x0 0000 0000 0000", {}, {{0, 1}}), "L.LL .LLL ..L. ...L");
  EXPECT_EQ(plan_for("00xx 00xx 0000 0000", {}, {{0, 1}}), "L.L. .L.L ..L. ...L");
}

TEST(Plan, TriesADetourBeforeItLeavesRdmaToTcp) {
  const PathAttributes failed{.failed = true, .type = o2ib};
  const std::vector<Candidate> candidates = {{{0, 0}, 0, failed},
                                             {{1, 1}, 0, failed},
                                             {{1, 0}, 1, {.type = o2ib}},
                                             {{2, 2}, 0, {.type = tcp}}};
  EXPECT_THAT(plan_lanes(candidates), testing::Each(Use::lane));
}

/// Every pair of up to 5 rails a side, each at any distance, and some of them failed.
std::vector<Candidate> any_candidates() {
  const auto below = [](int end) {
    return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0, end));
  };
  const int locals = 1 + below(5);
  const int remotes = 1 + below(5);
  std::vector<Candidate> candidates;
  for (int pair = 0; pair < locals * remotes; ++pair) {
    const int local = pair / remotes;
    const int remote = pair % remotes;
    candidates.push_back({{static_cast<std::uint16_t>(local), static_cast<std::uint16_t>(remote)},
                          static_cast<unsigned>(below(3)),
                          {.failed = below(2) == 0,
                           .local = local % 2 == 0 ? on_node_0 : on_node_1,
                           .peer_numa_node = remote % 2}});
  }
  return candidates;
}

RC_GTEST_PROP(Plan, KeepsAWorkingLaneWhileAnyPairWorks, ()) {
  const std::vector<Candidate> candidates = any_candidates();
  const std::vector<Use> uses = plan_lanes(candidates);
  bool any_works = false;
  bool a_lane_works = false;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    const bool works = !candidates[index].attributes.failed;
    any_works = any_works || works;
    a_lane_works = a_lane_works || (works && uses.at(index) == Use::lane);
  }
  RC_ASSERT(a_lane_works == any_works);
}

RC_GTEST_PROP(Plan, NoFailuresTakeALaneOutOfIt, ()) {
  std::vector<Candidate> candidates = any_candidates();
  const std::vector<Use> with_failures = plan_lanes(candidates);
  for (Candidate& pair : candidates) {
    pair.attributes.failed = false;
  }
  const std::vector<Use> without = plan_lanes(candidates);
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    RC_ASSERT(without.at(index) != Use::lane || with_failures.at(index) == Use::lane);
  }
}

TEST(Plan, SharedMemoryNeedsNoStandby) {
  const auto plan = [](const PathAttributes& shared_memory) {
    return plan_lanes(
        std::vector<Candidate>{{{0, 0}, 0, {.type = tcp}}, {{1, 1}, 0, shared_memory}});
  };
  EXPECT_THAT(plan({.type = shm}), testing::ElementsAre(Use::not_needed, Use::lane));
  EXPECT_THAT(plan({.failed = true, .type = shm}), testing::Each(Use::lane));
  EXPECT_THAT(plan({.priority = 1, .type = shm}), testing::Each(Use::lane));
}

/// The local rails, as digits, of the lanes that a session begins with.
std::string first_of(const std::vector<Candidate>& partners, std::uint32_t turn = 0, int node = 0,
                     unsigned extra = 0) {
  const auto uses = first_lanes(partners, node, turn, extra);
  std::string rails = uses ? "" : "all";
  for (std::size_t index = 0; uses && index < uses->size(); ++index) {
    rails += (*uses)[index] == Use::lane ? std::to_string(partners[index].rails.local) : "";
  }
  return rails;
}

std::vector<Candidate> straight(const std::vector<PathAttributes>& pairs) {
  std::vector<Candidate> partners;
  for (std::uint16_t id = 0; const PathAttributes& pair : pairs) {
    partners.push_back({{id, id}, 0, pair, true});
    ++id;
  }
  return partners;
}

TEST(FirstLanes, SessionsTakeTurnsAtTheRailsNearTheirWorker) {
  const PathAttributes near{.local = on_node_1};
  const PathAttributes far{.local = on_node_0};
  const auto partners = straight({far, far, near, near, near, near});
  EXPECT_EQ(first_of(partners, 0, 1), "23");
  EXPECT_EQ(first_of(partners, 1, 1), "23");
  EXPECT_EQ(first_of(partners, 2, 1), "45");
  EXPECT_EQ(first_of(partners, 2, 0), "01");
  EXPECT_EQ(first_of(partners, 2, 1, 3), "02345");
}

TEST(FirstLanes, NoOneRailOrFabricCanTakeThemAll) {
  const PathAttributes rdma{.type = o2ib};
  EXPECT_EQ(first_of(straight({{}, {}, rdma, rdma, rdma})), "023");
  EXPECT_EQ(first_of(straight({{}, {}, rdma})), "02");
  EXPECT_EQ(first_of({{{0, 0}}, {{0, 1}}, {{1, 0}}, {{2, 2}}}), "02");
  EXPECT_EQ(first_of({{{0, 0}}, {{0, 1}}, {{0, 2}}, {{1, 3}, 0, {.priority = 1}}}), "001");
}

TEST(FirstLanes, WhatIsUnwellIsProbedButNotCountedOn) {
  auto partners = straight({{.failed = true}, {}, {.degraded = true}, {}, {}});
  EXPECT_EQ(first_of(partners), "0123");
  partners[0].tried = partners[2].tried = false;
  EXPECT_EQ(first_of(partners), "13");
  EXPECT_EQ(first_of(straight({{.failed = true}, {}})), "all");
  EXPECT_EQ(first_of(straight({{.failed = true, .type = o2ib}, {}, {}})), "all");
  EXPECT_EQ(first_of({}), "all");
}

struct HealthTest : testing::Test {
  /// Answers every probe until the score is full, and says how long that took.
  Duration recover() {
    const Deadline start = now;
    while (health.score() != Health::full && now < start + 1min) {
      EXPECT_TRUE(health.degraded());
      health.on_answer(now += Health::probe_interval);
    }
    return now - start;
  }

  Health health;
  Deadline now{1h};
};

TEST_F(HealthTest, AFailureLastsUntilAnAnswerAndDegradesUntilTheScoreIsFull) {
  health.on_failure(now);
  EXPECT_EQ(health.score(), 600);
  EXPECT_TRUE(health.failed());
  health.on_answer(now);
  EXPECT_FALSE(health.failed());
  health.on_answer(now);
  EXPECT_EQ(health.score(), 650) << "a second session's answer counts for nothing";
  EXPECT_EQ(recover(), 175ms);
  EXPECT_FALSE(health.degraded());
  health.force(700);
  EXPECT_FALSE(health.degraded()) << "the same score is degraded only on the way up";
}

TEST_F(HealthTest, ALongOutageIsForgivenInHalfASecond) {
  health.on_answer(now);
  for (int probe = 0; probe < 1000; ++probe) {
    health.on_failure(now);
    const Duration wait = health.next_wait(now, 12345U * static_cast<unsigned>(probe));
    EXPECT_LE(wait, probe == 0 ? 20ms : 500ms);
    EXPECT_GE(wait, probe < 6 ? 10ms : 250ms);
    now += wait;
  }
  EXPECT_EQ(health.score(), 0);
  EXPECT_EQ(recover(), 500ms);
}

TEST_F(HealthTest, WhatHasNeverWorkedIsProbedRarely) {
  for (int probe = 0; probe < 300; ++probe) {
    health.on_failure(now);
    now += health.next_wait(now, 0);
  }
  EXPECT_GE(health.next_wait(now, 0), 15s);
}

TEST_F(HealthTest, FlappingKeepsItFailedForLongerEachTime) {
  std::vector<bool> trusted;
  for (int flap = 0; flap < 7; ++flap) {
    health.on_failure(now += 200ms);
    health.on_answer(now += 200ms);
    trusted.push_back(!health.failed());
  }
  EXPECT_THAT(trusted, testing::ElementsAre(true, true, true, false, false, false, false));
  EXPECT_GT(recover(), 8s);
  EXPECT_FALSE(health.failed());
  health.on_failure(now);
  health.on_answer(now);
  EXPECT_FALSE(health.failed()) << "a steady spell wipes the slate";
}

}  // namespace
}  // namespace railyard::test
