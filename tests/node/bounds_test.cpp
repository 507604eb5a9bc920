// Promise 5: what happens at each cache's, pool's and budget's bound, and far past it.

#include <algorithm>
#include <atomic>
#include <future>
#include <set>
#include <thread>

#include "base/access.hpp"
#include "lcore/cpu_set.hpp"
#include "node/rig.hpp"
#include "rings/pool.hpp"

namespace railyard::test {
namespace {

class Bounds : public Pair {
 protected:
  void retain_all_at_the_server() {
    server->worker.on_message(
        inbox, [this](const Message& message) { kept.push_back(must(message.retain())); });
  }
  std::vector<Session> open_sessions(std::size_t count) {
    std::vector<Session> sessions(count);
    for (Session& one : sessions) {
      one = must(client->worker.connect(server->node.address()));
      must(one.flush_and_wait(after(patience)));
    }
    return sessions;
  }

  std::vector<Payload> kept;
};

TEST_P(Bounds, ATransferMayUseMoreKeysThanALaneRemembers) {
  start_and_connect();
  constexpr std::size_t keys = 4200;
  constexpr std::size_t page = 64;
  const Region mapped = must(server->node.allocate(keys * page));
  Data theirs = pattern(keys * page, 1);
  const Region heap = must(server->node.register_memory(theirs));
  std::ranges::copy(theirs, mapped.bytes().begin());
  const Region local = must(client->node.allocate(2 * keys * page));
  const Key mapped_key = mapped.key();
  std::vector<Key> issued(keys);
  std::vector<Range> ranges;
  for (std::size_t index = 0; index < keys; ++index) {
    issued[index] = must(heap.issue_key(index * page, page, Rights::read));
    // Each new key is first met in a batch that is using the mapping.
    ranges.push_back({&local, index * page, &mapped_key, index * page, page});
    ranges.push_back({&local, (keys + index) * page, &issued[index], 0, page});
  }
  must(session.get_and_wait(ranges, after(patience)));
  EXPECT_TRUE(same(local.bytes().first(keys * page), theirs));
  EXPECT_TRUE(same(local.bytes().last(keys * page), theirs));
}

TEST_P(Bounds, TheReplyToABlockingCallIsTheCallers) {
  start_and_connect({{"receive-budget", "64K"}});
  for (const std::size_t size : {std::size_t{300}, 100 * kib}) {
    const Data request = pattern(size, 1);
    for (std::size_t bytes = 0; bytes < 3 * (size + 32 * kib); bytes += size) {
      kept.push_back(must(session.call_and_wait(echo, request, after(patience))));
    }
    EXPECT_TRUE(same(kept.back().bytes(), request));
  }
  EXPECT_EQ(client->counters().receive_budget_bytes, 0);
}

TEST_P(Bounds, OneSessionCanRetainMostOfTheBudgetAndIsThenSeenToWait) {
  start_and_connect({{"receive-budget", "256K"}, {"log-level", "warning"}});
  std::promise<std::string> warning;
  set_log_sink([&warning, said = std::make_shared<bool>()](LogLevel, std::string_view line) {
    if (line.find("receive-budget") != std::string_view::npos && !std::exchange(*said, true)) {
      warning.set_value(std::string(line));
    }
  });
  retain_all_at_the_server();
  for (int count = 0; count < 1000; ++count) {
    must(session.send(inbox, Data(300)));
  }
  auto line = warning.get_future();
  until([&] { return line.wait_for(0s) == std::future_status::ready; });
  set_log_sink({});
  EXPECT_THAT(line.get(), testing::HasSubstr(server->latest.info().peer));
  EXPECT_GT(kept.size() * 300, 256 * kib * 2 / 3);
  EXPECT_LE(server->counters().receive_budget_bytes, 256 * kib);
  EXPECT_EQ(server->counters().stalled_sessions, 1);
  EXPECT_EQ(server->counters().budget_stalls, 1);

  const Session other = open_sessions(1).front();
  EXPECT_THAT(other.call_and_wait(echo, Data(mib), after(patience)), Succeeds());
  kept.clear();
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(server->counters().stalled_sessions, 0);
}

TEST_P(Bounds, AWorkerHoldsItsReceiveBudgetAndOneMessageAndSessionsTakeTurns) {
  start_and_connect({{"receive-budget", "64K"}});
  const std::vector<Session> sessions = open_sessions(4);
  const Data payload(mib + 100);
  std::vector<Session> order;
  server->worker.on_message(inbox, [&](const Message& message) {
    kept.push_back(must(message.retain()));
    order.push_back(message.session());
  });
  for (const Session& one : sessions) {
    must(one.send(inbox, payload, {[](const Status&) {}}));
    must(one.send(inbox, payload, {[](const Status&) {}}));
  }
  until([&] { return server->counters().stalled_sessions == sessions.size(); });
  while (order.size() < 2 * sessions.size() && !HasFailure()) {
    until([&] { return !kept.empty(); });
    EXPECT_EQ(server->counters().receive_budget_bytes, payload.size());
    kept.clear();
  }
  std::set<const void*> first_round;
  for (const Session& one : std::span(order).first(sessions.size())) {
    first_round.insert(Access::core(one));
  }
  EXPECT_EQ(first_round.size(), sessions.size());
}

TEST_P(Bounds, AWorkerHoldsItsSendBudgetAndOneMessage) {
  start_and_connect({{"send-budget", "64K"}});
  const std::vector<Session> sessions = open_sessions(2);
  const Data payload(mib + 100);
  must(sessions[0].send(inbox, payload));
  EXPECT_TRUE(sessions[1].send(inbox, payload).try_again());
  EXPECT_EQ(client->counters().send_budget_bytes, payload.size());
  until([&] { return client->saw(SessionEvent::writable); });
  EXPECT_THAT(sessions[1].send(inbox, payload), Succeeds());
}

TEST_P(Bounds, CallsThatWereGivenUpTakeNoRoomAndTheCalleeCanTell) {
  start_and_connect();
  std::vector<Responder> waiting;
  server->worker.on_call(
      5, [&](const Message&, Responder responder) { waiting.push_back(std::move(responder)); });
  Ending patient;
  must(session.call(5, {}, patient.reply_handler()));
  // More in all than a callee lets a peer have open.
  constexpr std::size_t each_round = 1000;
  for (std::size_t round = 1; round <= 9; ++round) {
    std::vector<OperationId> calls(each_round);
    std::ranges::generate(calls, [&] { return must(session.call(5, {}, [](const auto&) {})); });
    until([&] { return waiting.size() == 1 + round * each_round; });
    std::ranges::for_each(calls, [&](OperationId call) { session.cancel(call); });
    must(session.call_and_wait(echo, {}, after(patience)));
  }
  EXPECT_FALSE(waiting.front().abandoned());
  EXPECT_TRUE(std::ranges::all_of(std::span(waiting).subspan(1), &Responder::abandoned));

  Ending late;
  must(waiting.back().reply({}, {late.callback()}));
  EXPECT_THAT(wait(late),
              FailsWith(Errc::cancelled, "stopped waiting for the reply (not delivered)"));
  session.close(Clock::now());
  until([&] { return waiting.front().abandoned(); });
  EXPECT_THAT(wait(patient), FailsWith(Errc::closed));
}

INSTANTIATE_TEST_SUITE_P(On, Bounds, testing::ValuesIn(all_nets()), name_of);

TEST(Pools, NoPieceIsLostOrGivenOutTwiceAmongFarMoreThreadsThanCpus) {
  const Node node = must(Node::start(config_with({{"net", "shm"}})));  // for EAL
  constexpr unsigned pieces = 48;
  Pool pool = must(Pool::create(pieces, sizeof(int), 0));
  constexpr int thread_count = 64;
  std::vector<std::jthread> threads;
  threads.reserve(thread_count);
  for (int thread = 0; thread < thread_count; ++thread) {
    threads.emplace_back([&pool, thread] {
      const Caller caller = thread == 0 ? Caller::owner : Caller::other;
      for (int round = 0; round < 20'000; ++round) {
        if (auto* const piece = static_cast<volatile int*>(pool.take(caller))) {
          *piece = thread;
          ASSERT_EQ(*piece, thread);
          pool.give(const_cast<int*>(piece), caller);
        }
      }
    });
  }
  threads.clear();
  std::set<void*> left;
  for (unsigned count = 0; count < pieces; ++count) {
    left.insert(pool.take(Caller::owner));
  }
  EXPECT_EQ(left.size(), pieces);
  EXPECT_FALSE(left.contains(nullptr));
  EXPECT_EQ(pool.take(Caller::owner), nullptr);
}

TEST(Workers, OneThatWasLeftUnpinnedReportsAllTheCpusOfItsThread) {
  const End end(Overrides{{"net", "shm"}});
  EXPECT_EQ(end.counters().cpus, CpuSet::of_this_thread().list());
}

}  // namespace
}  // namespace railyard::test
