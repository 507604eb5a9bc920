#include <poll.h>

#include <set>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;
using enum SessionEvent;

class Sessions : public Pair {
 protected:
  Status failure_of(const Session& doomed) {
    until([&] { return !doomed.status(); });
    return doomed.status();
  }
  void until_lanes_closed() {
    until([&] { return client->counters().lanes + server->counters().lanes == 0; });
  }
};

TEST_P(Sessions, TheAcceptHandlerSeesTheGreetingAndMayReject) {
  start();
  server->worker.on_accept([](const Session& newcomer, Bytes greeting) -> Status {
    if (as_text(greeting) != "friend") {
      return Error(Errc::access_denied, "strangers stay out");
    }
    newcomer.set_user_data(std::make_shared<int>(42));
    return newcomer.send(inbox, as_bytes("come in"));
  });
  const Session stranger = must(client->worker.connect(server->node.address()));
  const Status sent = stranger.send_and_wait(inbox, {});
  EXPECT_THAT(sent, FailsWith(Errc::rejected, "strangers stay out (not delivered)"));

  connect({.greeting = as_bytes("friend")});
  EXPECT_THAT(server->events, ElementsAre(up));
  EXPECT_THAT(client->events, ElementsAre(down, up));
  EXPECT_EQ(*static_cast<int*>(server->latest.user_data()), 42);
  until([&] { return !client->received.empty(); });
  EXPECT_EQ(client->received.size(), 1);
  EXPECT_TRUE(server->received.empty());
}

TEST_P(Sessions, ClosingDeliversWhatWasAcceptedAndThenStaysDown) {
  start_and_connect();
  const auto data = std::make_shared<int>();
  server->latest.set_user_data(data);
  std::size_t received_when_down = 0;
  server->worker.on_session(
      [&](const Session&, SessionEvent) { received_when_down = server->received.size(); });
  for (int count = 0; count < 200; ++count) {
    must(session.send(inbox, pattern(count == 100 ? mib : 100, 1)));
  }
  session.close();
  EXPECT_THAT(session.send(inbox, {}), FailsWith(Errc::closed, "not delivered"));
  until([&] { return received_when_down != 0 && client->saw(down); });
  EXPECT_EQ(received_when_down, 200);
  EXPECT_THAT(server->latest.status(), FailsWith(Errc::closed, "closed the session"));
  EXPECT_THAT(server->latest.send(inbox, {}), FailsWith(Errc::closed));
  EXPECT_EQ(data.use_count(), 1);
}

TEST_P(Sessions, ACloseDoesNotWaitForThePeerPastItsDeadline) {
  start_and_connect();
  Ending call;
  must(session.call(echo, {}, call.reply_handler()));
  session.close(after(10ms));
  alone_until([&] { return client->saw(down); });
  EXPECT_THAT(*call.status, FailsWith(Errc::closed, "outcome unknown"));
}

TEST_P(Sessions, TheConnectorsLastHandleClosesIt) {
  start_and_connect();
  must(session.send(inbox, as_bytes("goodbye")));
  client->latest = {};
  session = {};
  until([&] { return server->saw(down); });
  EXPECT_EQ(server->received.size(), 1);
}

TEST_P(Sessions, AnIdleOneIsClosedAndReopenedUnseenFromEitherSide) {
  start_and_connect({{"idle-timeout", "20ms"}});
  Data memory = pattern(100 * kib, 1);
  const Region remote = must(server->node.register_memory(memory));
  const Region local = must(client->node.allocate(memory.size()));
  const Key key = remote.key();
  for (std::size_t round = 1; round <= 3; ++round) {
    until_lanes_closed();
    must(session.get_and_wait({&local, 0, &key, 0, memory.size()}, after(patience)));
    until_lanes_closed();
    must(server->latest.send_and_wait(inbox, {}, after(patience)));
    until_lanes_closed();
    must(session.send(inbox, {}));
    must(server->latest.send(inbox, {}));
    until([&] { return server->received.size() == round && client->received.size() == 2 * round; });
  }
  EXPECT_TRUE(same(local.bytes(), memory));
  EXPECT_THAT(client->events, ElementsAre(up));
  EXPECT_THAT(server->events, ElementsAre(up));

  until_lanes_closed();
  session.close();
  EXPECT_THAT(failure_of(server->latest), FailsWith(Errc::closed));
}

TEST_P(Sessions, TrafficThatCrossesAnIdleCloseIsNotLost) {
  start_and_connect({{"idle-timeout", "2ms"}});
  const std::size_t count = on_rdma() ? 20 : 200;
  for (std::size_t number = 0; number < count; ++number) {
    must((number % 3 == 0 ? session : server->latest).send(inbox, pattern(8, number)));
    // Gaps on both sides of the timeout, so that sends meet every step of the handshake.
    const Deadline next = after(number % 40 * 200us);
    until([&] { return Clock::now() > next; });
  }
  until([&] { return client->received.size() + server->received.size() == count; });
  EXPECT_THAT(client->events, ElementsAre(up));
  EXPECT_THAT(server->events, ElementsAre(up));
}

TEST_P(Sessions, AWorkerThatIsNotPolledIsNotDead) {
  start({{"peer-timeout", "1s"}, {"keepalive", "20ms"}});
  connect();
  Ending call;
  must(session.call(echo, {}, call.reply_handler()));
  const Deadline well_past = after(1500ms);
  while (Clock::now() < well_past) {
    client->worker.poll_or_sleep(well_past);
  }
  EXPECT_THAT(wait(call), Succeeds());
}

TEST_P(Sessions, NodesConnectToEachOtherAtOnceAndToThemselves) {
  start();
  const std::array sessions = {must(client->worker.connect(server->node.address())),
                               must(server->worker.connect(client->node.address())),
                               must(client->worker.connect(client->node.address()))};
  for (const Session& each : sessions) {
    EXPECT_EQ(must(each.call_and_wait(echo, as_bytes("hi"), after(patience))).text(), "hi");
  }
  EXPECT_EQ(sessions[2].info().peer_incarnation, client->node.incarnation());
}

TEST_P(Sessions, AnEventLoopOfOnesOwnIsWokenByTrafficAndByTimers) {
  start_and_connect();
  const auto loop_until = [](const Worker& worker, const auto& condition) {
    for (const Deadline limit = after(patience); !condition() && Clock::now() < limit;) {
      pollfd readable{worker.fd(), POLLIN, 0};
      if (worker.poll() == 0 && !condition() && worker.prepare_wait()) {
        ASSERT_EQ(::poll(&readable, 1, 60'000), 1);
      }
    }
    EXPECT_TRUE(condition());
  };
  until([&] { return server->worker.prepare_wait(); });
  must(session.send(inbox, {}));
  pollfd readable{server->worker.fd(), POLLIN, 0};
  ASSERT_EQ(::poll(&readable, 1, 60'000), 1);
  loop_until(server->worker, [&] {
    client->worker.poll();  // to send the message again, if the network has lost it
    return !server->received.empty();
  });

  Ending call;
  must(session.call(echo, {}, call.reply_handler(), {after(30ms)}));
  loop_until(client->worker, [&] { return call.status.has_value(); });
  EXPECT_THAT(*call.status, FailsWith(Errc::timed_out));
}

TEST_P(Sessions, ShutdownDrainsAndHandlesOutliveIt) {
  start_and_connect();
  Payload kept = must(session.call_and_wait(echo, as_bytes("kept")));
  const Region region = must(client->node.allocate(100));
  const Worker worker = client->worker;
  for (int count = 0; count < 100; ++count) {
    must(session.send(inbox, pattern(count == 50 ? mib : 8, 1)));
  }
  EXPECT_THAT(client->node.shutdown(after(patience)), Succeeds());
  EXPECT_EQ(server->received.size(), 100);
  EXPECT_THAT(client->node.status(), FailsWith(Errc::shut_down));
  client.reset();
  poll_until({&*server}, [&] { return server->saw(down); });
  EXPECT_THAT(server->latest.status(), FailsWith(Errc::closed, "has shut down"));

  EXPECT_THAT(session.send(inbox, {}), FailsWith(Errc::shut_down));
  EXPECT_THAT(worker.connect(server->node.address()), FailsWith(Errc::shut_down));
  EXPECT_EQ(worker.poll(), 0);
  EXPECT_EQ(kept.text(), "kept");
  EXPECT_THAT(region.revoke_and_wait(must(region.issue_key(0, 1, Rights::read))), Succeeds());
}

TEST_P(Sessions, ShutdownSaysWhenItCutSomethingShort) {
  start_and_connect();
  Responder never;
  server->worker.on_call(
      5, [&](const Message&, Responder responder) { never = std::move(responder); });
  Ending call;
  must(session.call(5, {}, call.reply_handler()));
  until([&] { return static_cast<bool>(never); });
  EXPECT_THAT(client->node.shutdown(after(10ms)), FailsWith(Errc::timed_out, "had not ended"));
  EXPECT_THAT(*call.status, FailsWith(Errc::shut_down, "outcome unknown"));
}

TEST_P(Sessions, ClientsSpreadOverWorkersOrChooseOne) {
  APPLIES_IF(has_room_for_a_third());
  start();
  Node wide = must(Node::start(config_with({{"workers", "3"}, {"net", GetParam().server}})));
  must(wide.launch([](const Worker& worker) {
    worker.on_call(echo,
                   [index = std::to_string(worker.index())](const Message&, Responder responder) {
                     must(responder.reply(as_bytes(index)));
                   });
  }));
  const auto ask = [&](std::optional<unsigned> worker) {
    const auto reply =
        must(client->worker.connect(wide.address(), {worker})).call_and_wait(echo, {});
    return reply ? std::string(reply->text()) : reply.error().message();
  };
  EXPECT_THAT(std::set({ask({}), ask({}), ask({})}), ElementsAre("0", "1", "2"));
  EXPECT_EQ(ask(2), "2");
  EXPECT_EQ(ask(2), "2");
  EXPECT_THAT(ask(3), testing::HasSubstr("no worker 3; choose one from 0 to 2"));
  EXPECT_EQ(must(client->node.status()).discoveries, 1);
}

TEST_P(Sessions, PastALimitNewcomersAreRefusedAndOthersCarryOn) {
  APPLIES_IF(has_room_for_a_third());
  start({}, {{"max-peers", "1"}, {"max-sessions", "1"}});
  connect();
  EXPECT_THAT(failure_of(must(client->worker.connect(server->node.address()))),
              FailsWith(Errc::peer_limit, "max-sessions"));
  End newcomer(Overrides{{"net", GetParam().client}});
  EXPECT_THAT(newcomer.node.discover(server->node.address()),
              FailsWith(Errc::peer_limit, "max-peers"));
  EXPECT_THAT(session.call_and_wait(echo, {}), Succeeds());
}

INSTANTIATE_TEST_SUITE_P(On, Sessions, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
