// Success is reported only for what happened, and a shutdown finishes what it has accepted.

#include <future>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

constexpr HandlerId missing = 7;
constexpr HandlerId throwing = 8;
constexpr HandlerId deferring = 9;

class Unhandled : public Pair {
 protected:
  void SetUp() override {
    start_and_connect();
    set_log_sink([](LogLevel, std::string_view) {});
    server->worker.on_message(throwing, [](const Message&) { throw std::runtime_error("oops"); });
  }
  void TearDown() override {
    set_log_sink({});
    Pair::TearDown();
  }
};

TEST_P(Unhandled, AMessageOfAnySizeEndsWithTheReason) {
  for (const std::size_t size : {std::size_t{0}, 20 * kib, mib + 100}) {
    const Data payload(size);
    EXPECT_THAT(session.send_and_wait(missing, payload),
                FailsWith(Errc::unknown_handler,
                          "no handler 7; set it there with on_message (not delivered)"));
    const Status threw = session.send_and_wait(throwing, payload);
    ASSERT_THAT(threw, FailsWith(Errc::handler_threw, "handler 8"));
    EXPECT_EQ(threw.error().outcome(), Outcome::delivered);
    EXPECT_THAT(session.flush_and_wait(), Succeeds()) << "their own endings have said it";
  }
}

TEST_P(Unhandled, OnlyThoseFailAmongManyThatShareFrames) {
  std::vector<Ending> endings(900);
  const auto handler_of = [](std::size_t index) {
    return std::array{inbox, missing, inbox, inbox, throwing}.at(index % 5);
  };
  for (std::size_t index = 0; index < endings.size(); ++index) {
    must(session.send(handler_of(index), {}, {endings[index].callback()}));
  }
  must(session.flush_and_wait(after(patience)));
  for (std::size_t index = 0; index < endings.size(); ++index) {
    ASSERT_EQ(endings[index].status.value().has_value(), handler_of(index) == inbox) << index;
  }
}

TEST_P(Unhandled, TheNextFlushReportsOneThatHasNoEndingOnce) {
  must(session.send(missing, {}));
  EXPECT_THAT(session.send_and_wait(inbox, {}), Succeeds());
  EXPECT_THAT(session.flush_and_wait(), FailsWith(Errc::unknown_handler, "earlier message"));
  EXPECT_THAT(session.flush_and_wait(), Succeeds());

  must(session.send(throwing, Data(mib + 100)));
  session.cancel(must(session.flush({[](const Status&) {}})));
  EXPECT_THAT(session.flush_and_wait(), FailsWith(Errc::handler_threw));
  EXPECT_THAT(session.flush_and_wait(), Succeeds());
}

TEST_P(Unhandled, SoDoNotificationsAndTransfers) {
  const Region local = must(client->node.allocate(8));
  const Region remote = must(server->node.allocate(8));
  const Key key = must(remote.issue_key(0, 8, Rights::read_write));
  const Range range{&local, 0, &key, 0, 8};
  Ending put;
  must(session.put(range, {put.callback(), no_deadline, Notification{missing, {}}}));
  EXPECT_THAT(wait(put), FailsWith(Errc::unknown_handler, "the bytes have moved"));
  EXPECT_EQ(put.outcome(), Outcome::unknown);
  must(session.get(range, {.notify = Notification{throwing, {}}}));
  EXPECT_THAT(session.flush_and_wait(), FailsWith(Errc::handler_threw));

  must(remote.revoke_and_wait(key));
  Ending earlier;
  must(session.flush({earlier.callback()}));
  must(session.put(range));
  EXPECT_THAT(session.flush_and_wait(), FailsWith(Errc::bad_key, "earlier operation"));
  EXPECT_THAT(wait(earlier), Succeeds());
  session.cancel(must(session.put(range)));
  EXPECT_THAT(session.flush_and_wait(), Succeeds());
}

/// The server has accepted one call when it begins to shut down, on another thread.
class Draining : public Pair {
 protected:
  void SetUp() override {
    start_and_connect();
    server->worker.on_call(deferring, [this](const Message&, Responder responder) {
      accepted = std::move(responder);
    });
    must(session.call(deferring, {}, call.reply_handler()));
    until([&] { return static_cast<bool>(accepted); });
  }
  void begin_shutdown(Deadline deadline) {
    stopping =
        std::async(std::launch::async, [=, this] { return server->node.shutdown(deadline); });
    Result<Payload> late;
    until([&] { return !(late = session.call_and_wait(echo, {}, after(patience))); });
    ASSERT_THAT(late, FailsWith(Errc::closed, "shutting down"));
    EXPECT_EQ(late.error().outcome(), Outcome::not_delivered);
  }
  Status end_shutdown() {
    until([&] { return stopping.wait_for(0s) == std::future_status::ready; });
    return stopping.get();
  }

  Ending call;
  Responder accepted;
  std::future<Status> stopping;
};

TEST_P(Draining, NewCallsAreRefusedWhileAnAcceptedOneCallsOnward) {
  const Session onward = must(server->worker.connect(client->node.address()));
  must(onward.flush_and_wait(after(patience)));
  begin_shutdown(after(patience));
  // The peer is told in a frame of its own, which may follow the first refusal.
  until([&] { return session.call(echo, {}, [](const auto&) {}).failed(); });
  EXPECT_THAT(session.call(echo, {}, [](const auto&) {}), FailsWith(Errc::closed, "shutting down"));

  const Session fresh = must(server->worker.connect(client->node.address()));
  for (const Session& each : {onward, fresh, server->latest}) {
    EXPECT_THAT(each.call_and_wait(echo, {}, after(patience)), Succeeds());
  }
  EXPECT_THAT(session.send_and_wait(inbox, {}), Succeeds());
  must(accepted.reply());
  EXPECT_THAT(wait(call), Succeeds());
  EXPECT_THAT(end_shutdown(), Succeeds());
}

TEST_P(Draining, ACallerThatLeavesIsNoTimeout) {
  begin_shutdown(after(patience));
  session.close(Clock::now());
  EXPECT_THAT(end_shutdown(), Succeeds());
}

TEST_P(Draining, ACallThatIsNeverAnsweredIsOne) {
  EXPECT_THAT(server->node.shutdown(after(20ms)), FailsWith(Errc::timed_out, "had not ended"));
  EXPECT_THAT(wait(call), FailsWith(Errc::closed, "outcome unknown"));
}

TEST_P(Draining, EveryMessageIsPassedOnOrKnownNotToHaveBeenHandled) {
  must(accepted.reply());
  std::size_t handled = 0;
  server->worker.on_message(inbox, [&](const Message& message) {
    ++handled;
    EXPECT_THAT(message.session().send(inbox, {}), Succeeds());
  });
  std::size_t sent = 0;
  std::size_t ended = 0;
  std::size_t succeeded = 0;
  // On two lanes, or one that reorders or loses frames, the goodbye may overtake a refusal.
  const bool in_order =
      GetParam().name == "tcp" || GetParam().driver == "shm" || GetParam().driver == "ib";
  const auto count = [&](const Status& status) {
    ++ended;
    succeeded += status ? 1U : 0U;
    const Outcome outcome = status ? Outcome::none : status.error().outcome();
    EXPECT_TRUE(status || outcome == Outcome::not_delivered ||
                (outcome == Outcome::unknown && !in_order));
  };
  until([&] {
    sent += sent < ended + 4 && session.send(inbox, {}, {count}) ? 1U : 0U;
    if (succeeded >= 20 && !stopping.valid()) {
      stopping =
          std::async(std::launch::async, [&] { return server->node.shutdown(after(patience)); });
    }
    return !session.status() && ended == sent;
  });
  EXPECT_THAT(end_shutdown(), Succeeds());
  EXPECT_EQ(succeeded, handled);
  EXPECT_EQ(client->received.size(), handled);
}

TEST_P(Draining, AWorkerThatIsNotPolledDoesNotKeepItWaiting) {
  const auto stop = [&] { return server->node.shutdown(Clock::now()); };
  EXPECT_THAT(std::async(std::launch::async, stop).get(),
              FailsWith(Errc::timed_out, "not being polled"));
  EXPECT_FALSE(wait(call));
  // It stops once it is polled again, and only then lets go of its ports.
  until([&] { return server->worker.post([] {}).failed(); });
}

INSTANTIATE_TEST_SUITE_P(On, Unhandled, testing::ValuesIn(all_nets()), name_of);
INSTANTIATE_TEST_SUITE_P(On, Draining, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
