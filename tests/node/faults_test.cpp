#include <deque>

#include "node/rig.hpp"
#include "node/server_process.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;
using enum SessionEvent;

constexpr HandlerId count_messages = 2;
constexpr HandlerId ask_for_key = 3;

/// `server` is a bystander here, which must be served throughout.
class Faults : public Pair {
 protected:
  void start_all(Overrides client_settings = {}, const std::string& peer_timeout = "5m") {
    if (has_room_for_a_third()) {
      start(client_settings);
      connect();
    } else {
      client_settings["net"] = GetParam().client + ",shm";
      start(client_settings, {{"net", "shm"}});
      session = must(client->worker.connect(server->node.address()));
      until([&] { return client->saw(up); });
    }
    start_process("127.0.0.1:0", peer_timeout);
    local = must(client->node.allocate(mib));
    client->events.clear();
    connect_to_process();
  }
  void start_process(const std::string& address, const std::string& peer_timeout = "5m") {
    process.emplace(std::vector<std::string>{"--net", GetParam().server, "--listen", address,
                                             "--peer-timeout", peer_timeout});
  }
  void connect_to_process() {
    victim = must(client->worker.connect(process->address()));
    key = must(Key::decode(must(victim.call_and_wait(ask_for_key, {}, after(patience))).bytes()));
  }

  /// One of each kind, and more messages than there are credits for.
  void queue_operations() {
    const Notification notify{inbox, {}};
    must(victim.call(count_messages, {}, endings.emplace_back().reply_handler()));
    must(victim.send(inbox, local.bytes(), {endings.emplace_back().callback()}));
    must(victim.put({&local, 0, &key, 0, mib},
                    {endings.emplace_back().callback(), no_deadline, notify}));
    must(victim.get({&local, 0, &key, 0, mib},
                    {endings.emplace_back().callback(), no_deadline, notify}));
    for (int count = 0; count < 50; ++count) {
      must(victim.send(inbox, local.bytes().first(8 * kib), {endings.emplace_back().callback()}));
    }
  }

  void expect_all_failed(const std::string& cause) {
    until([&] { return client->saw(down); });
    for (const Ending& ending : endings) {
      ASSERT_TRUE(ending.status.has_value()) << "an operation outlived its session";
      EXPECT_THAT(*ending.status, FailsWith(Errc::peer_lost, cause));
    }
    EXPECT_EQ(endings.front().outcome(), Outcome::unknown);
    EXPECT_EQ(endings.back().outcome(), Outcome::not_delivered);
    EXPECT_THAT(victim.send(inbox, {}), FailsWith(Errc::peer_lost, "not delivered"));
    EXPECT_THAT(session.call_and_wait(echo, {}), Succeeds());
  }

  std::uint64_t messages_handled() {
    return std::stoul(
        std::string(must(victim.call_and_wait(count_messages, {}, after(patience))).text()));
  }

  std::optional<ServerProcess> process;
  Session victim;
  Region local;
  Key key;
  std::deque<Ending> endings;
};

TEST_P(Faults, AKilledPeerFailsEveryOperationOnce) {
  start_all();
  process->stop();
  queue_operations();
  const std::string address = process->address();
  process.reset();
  expect_all_failed("lost " + address);
}

TEST_P(Faults, AShortStopLosesNothing) {
  start_all();
  process->stop();
  queue_operations();
  EXPECT_THAT(victim.flush_and_wait(after(50ms)), FailsWith(Errc::timed_out));
  EXPECT_THAT(session.call_and_wait(echo, {}), Succeeds());
  process->resume();
  for (const Ending& ending : endings) {
    EXPECT_THAT(wait(ending), Succeeds());
  }
  EXPECT_EQ(messages_handled(), endings.size() - 1);
}

TEST_P(Faults, APeerDeclaredDeadGetsNoReplayWhenItResumes) {
  start_all({{"peer-timeout", on_rdma() ? "5s" : "1s"}});
  process->stop();
  queue_operations();
  expect_all_failed("(peer-timeout)");
  process->resume();

  connect_to_process();
  const auto may_have_arrived = std::ranges::count(endings, Outcome::unknown, &Ending::outcome);
  EXPECT_LE(messages_handled(), may_have_arrived);
  EXPECT_THAT(client->events, ElementsAre(up, down, up));
}

TEST_P(Faults, TimeSpentStoppedCountsAgainstNoOne) {
  start_all({}, "1s");
  process->stop();
  EXPECT_THAT(victim.flush_and_wait(after(2s)), FailsWith(Errc::timed_out));
  process->resume();
  // Long enough for the resumed process to act on its timers.
  const Deadline later = after(500ms);
  while (Clock::now() < later) {
    client->worker.poll_or_sleep(later);
  }
  EXPECT_THAT(victim.flush_and_wait(after(patience)), Succeeds());
}

TEST_P(Faults, ARestartOnTheSamePortIsSeenAndOldKeysAreRefused) {
  start_all();
  process->stop();
  queue_operations();
  const std::string address = process->address();
  process.reset();
  start_process(address);
  expect_all_failed("lost");

  const Key old_key = key;
  connect_to_process();
  EXPECT_THAT(client->events, ElementsAre(up, down, restarted, up));
  EXPECT_EQ(messages_handled(), 0);
  EXPECT_THAT(victim.put_and_wait({&local, 0, &old_key, 0, 8}),
              FailsWith(Errc::stale_key, "earlier run"));
  EXPECT_THAT(victim.put_and_wait({&local, 0, &key, 0, 8}), Succeeds());
}

TEST_P(Faults, ASessionWithNoLaneStillHearsOfItsPeersDeath) {
  start_all({{"idle-timeout", "10ms"}});
  until([&] { return client->counters().lanes == 0; });
  process.reset();
  until([&] { return client->saw(down); });
  EXPECT_THAT(victim.status(), FailsWith(Errc::peer_lost));
}

INSTANTIATE_TEST_SUITE_P(On, Faults, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
