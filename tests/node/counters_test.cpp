// Each counter against the value that known traffic must give it.

#include <thread>

#include "monitor/figures.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

using Values = std::map<std::string_view, std::uint64_t>;

// A frame's header and a message's record. A call and a reply also have a number.
constexpr std::size_t around_message = 24;
constexpr std::size_t around_call = 32;

/// Those that have risen, and by how much.
Values risen(const Counters& now, const Counters& before = {}) {
  const Figures earlier = figures_of(NodeStatus::Lane{before, 0, 0, 0, "", "", "", ""});
  Values values;
  std::size_t index = 0;
  for (const Figure& figure : figures_of(NodeStatus::Lane{now, 0, 0, 0, "", "", "", ""})) {
    if (const std::uint64_t rise = figure.value - earlier[index++].value; rise != 0) {
      values[figure.name] = rise;
    }
  }
  return values;
}

template <class Part>
Values sum_of(const std::vector<Part>& parts) {
  Values sum;
  for (const Part& part : parts) {
    for (const auto& [name, value] : risen(part)) {
      sum[name] += value;
    }
  }
  return sum;
}

class Counted : public Pair {
 protected:
  void flush() { must(session.flush_and_wait(after(patience))); }
};

TEST_P(Counted, MessagesCallsAndTheirBytesAreExact) {
  start_and_connect();
  const NodeStatus::Worker sender = client->counters();
  const NodeStatus::Worker receiver = server->counters();
  const Data payload = pattern(40, 0);
  must(session.send(inbox, payload));
  const std::vector<OutgoingMessage> burst(3, {inbox, payload});
  ASSERT_EQ(must(session.send_burst(burst)), 3);
  must(session.call_and_wait(echo, payload));

  const std::size_t out = (around_message + 40) + (16 + 3 * (8 + 40)) + (around_call + 40);
  const std::size_t back = around_call + 40;
  EXPECT_EQ(
      risen(client->counters(), sender),
      (Values{{"tx_bytes", out}, {"rx_bytes", back}, {"tx_messages", 5}, {"rx_messages", 1}}));
  EXPECT_EQ(
      risen(server->counters(), receiver),
      (Values{{"tx_bytes", back}, {"rx_bytes", out}, {"tx_messages", 1}, {"rx_messages", 5}}));
}

TEST_P(Counted, ALargeMessageIsOneMessageAndItsBytesCountOnce) {
  start_and_connect();
  must(session.send(inbox, pattern(4 * mib, 0)));
  flush();
  const NodeStatus::Worker sender = client->counters();
  const NodeStatus::Worker receiver = server->counters();
  EXPECT_EQ(std::pair(sender.tx_messages, receiver.rx_messages), std::pair(1UL, 1UL));
  EXPECT_EQ(sender.tx_bytes, receiver.rx_bytes);
  EXPECT_THAT(sender.tx_bytes,
              testing::AllOf(testing::Gt(4 * mib), testing::Lt(4 * mib + 64 * kib)));
}

TEST_P(Counted, RailsPeersAndWorkersAddUpTheLanesAndKeepThoseThatHaveClosed) {
  start_and_connect();
  const Session first = session;
  must(first.send(inbox, {}));
  connect();
  must(session.call_and_wait(echo, {}));
  must(session.call_and_wait(echo, {}));

  const NodeStatus status = must(client->node.status());
  ASSERT_EQ(status.lanes.size(), 2);
  for (const NodeStatus::Lane& lane : status.lanes) {
    EXPECT_EQ(lane.tx_messages, lane.id);
    EXPECT_EQ(
        std::tuple(lane.peer, lane.worker, lane.local_nid, lane.driver, lane.state),
        std::tuple(status.peers.at(0).id, 0U, status.rails.at(0).nid, GetParam().driver, "up"));
  }
  EXPECT_THAT(must(server->node.status()).lanes,
              testing::Each(testing::Field(&NodeStatus::Lane::state, "up")));
  const Values total = sum_of(status.lanes);
  EXPECT_THAT((std::array{sum_of(status.rails), sum_of(status.peers), sum_of(status.workers)}),
              testing::Each(total));

  first.close();
  session.close();
  session = {};
  until([&] { return must(client->node.status()).lanes.empty(); });
  const NodeStatus later = must(client->node.status());
  EXPECT_THAT((std::array{later.rails.at(0).tx_messages, later.peers.at(0).tx_messages,
                          later.workers.at(0).tx_messages}),
              testing::Each(3));
}

TEST_P(Counted, WhatFindsNoHandlerIsCountedWhereItIsDropped) {
  start_and_connect();
  must(session.send(77, {}));
  must(session.send(78, {}));
  EXPECT_THAT(session.call_and_wait(77, {}), FailsWith(Errc::unknown_handler));
  EXPECT_EQ(must(server->node.status()).lanes.at(0).unhandled_messages, 3);
  EXPECT_EQ(client->counters().unhandled_messages, 0);
}

TEST_P(Counted, APutAndAGetThroughARevokedKeyAreRefusedOnceEach) {
  start_and_connect();
  const Region near = must(client->node.allocate(kib));
  const Region far = must(server->node.allocate(kib));
  const Key key = must(far.issue_key(0, kib, Rights::read_write));
  must(far.revoke_and_wait(key));
  EXPECT_FALSE(session.put_and_wait({&near, 0, &key, 0, kib}));
  EXPECT_FALSE(session.get_and_wait({&near, 0, &key, 0, kib}));
  EXPECT_EQ(server->counters().refused_requests, 2);
  EXPECT_EQ(client->counters().refused_requests, 0);
}

TEST_P(Counted, AWaitForCreditsIsOneStallHoweverLongItLasts) {
  start_and_connect();
  for (int count = 0; count < 100; ++count) {
    must(session.send(inbox, {}));
    client->worker.poll();
  }
  EXPECT_EQ(client->counters().credit_stalls, 1);
  EXPECT_LT(client->counters().tx_messages, 100);
  flush();
  EXPECT_EQ(client->counters().tx_messages, 100);
}

TEST_P(Counted, APeersWordsForAFailureArePlainText) {
  start_and_connect();
  server->worker.on_call(
      5, [](const Message&, Responder responder) { must(responder.fail(1, "naïve\n\x1b[2J")); });
  EXPECT_THAT(session.call_and_wait(5, {}), FailsWith(Errc::application, R"(naïve\x0a\x1b[2J)"));
}

INSTANTIATE_TEST_SUITE_P(On, Counted,
                         testing::Values(Nets{"shm", "shm", "shm", "shm"},
                                         Nets{"tcp", "tcp0(lo)", "tcp0(lo)", "tcp"}),
                         name_of);

using Failover = Counted;

TEST_P(Failover, IsChargedToTheSilentRailAndTheReplayToTheOther) {
  start_and_connect();
  until([&] {
    return std::ranges::count(must(client->node.status()).lanes, "up", &NodeStatus::Lane::state) ==
           2;
  });
  must(client->node.change_rails({.kind = RailChange::Kind::drop, .rails = "tcp0"}));
  client->worker.poll();  // The order comes by mail.
  must(session.send(inbox, {}));
  flush();
  EXPECT_EQ(server->received.size(), 1);
  const auto rails = must(client->node.status()).rails;
  EXPECT_EQ(std::pair(rails.at(0).failovers, rails.at(1).failovers), std::pair(1UL, 0UL));
  EXPECT_EQ(rails[1].replayed_frames, 2) << "the message, and the flush";
  EXPECT_GE(rails[0].fault_drops, 2) << "those, and probes";
  EXPECT_EQ(rails[1].fault_drops, 0);
}

const std::string preferred_and_spare = "tcp0(127.0.0.1),tcp1(127.0.0.2;priority=1)";
INSTANTIATE_TEST_SUITE_P(On, Failover,
                         testing::Values(Nets{"tcp", preferred_and_spare, preferred_and_spare,
                                              "tcp"}),
                         name_of);

TEST(BusyTime, IsThatInsidePollsAndNotTheApplicationsBetweenThem) {
  const End end(Overrides{{"net", "shm"}});
  must(end.worker.post([] { std::this_thread::sleep_for(20ms); }));
  const Deadline start = Clock::now();
  end.worker.poll();
  const Duration inside = Clock::now() - start;
  std::this_thread::sleep_for(50ms);
  end.worker.poll();

  const NodeStatus::Worker worker = end.counters();
  constexpr auto slack = 2ms;  // The worker's clock is set right every millisecond.
  EXPECT_GE(Duration(worker.longest_poll_ns), 20ms - slack);
  EXPECT_LE(Duration(worker.longest_poll_ns), inside + slack);
  EXPECT_GE(worker.busy_ns, worker.longest_poll_ns);
}

}  // namespace
}  // namespace railyard::test
