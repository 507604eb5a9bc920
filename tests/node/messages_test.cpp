#include <array>
#include <cstring>
#include <deque>
#include <thread>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;

class Messages : public Pair {
 protected:
  /// Around every boundary between one way of sending and the next.
  static std::vector<std::size_t> sizes() {
    return {0,    1,    7,    8,     9,     33,  255,      257,    8191,
            8192, 8193, 8233, 65536, 65601, mib, mib + 65, large()};
  }

  /// Sends numbered messages until it is told to try again, and says how many.
  static std::uint64_t flood(const Session& from, std::size_t size, std::uint64_t first = 0) {
    for (std::uint64_t count = 0; count < 1'000'000; ++count) {
      const Status sent = from.send(inbox, pattern(size, first + count));
      if (!sent) {
        EXPECT_TRUE(sent.try_again()) << sent.error().message();
        return count;
      }
    }
    ADD_FAILURE() << "nothing pushed back";
    return 0;
  }

  static void expect_numbered(const End& end, std::uint64_t count, std::size_t size) {
    ASSERT_EQ(end.received.size(), count);
    for (std::uint64_t number = 0; number < count; ++number) {
      ASSERT_TRUE(same(end.received[number], pattern(size, number))) << number;
    }
  }
};

TEST_P(Messages, EverySizeArrivesWholeAndInOneOrder) {
  for (const char* const checksums : {"false", "true"}) {
    start({{"checksums", checksums}});
    session = must(client->worker.connect(server->node.address()));
    std::deque<Data> sent;
    // The first round queues behind the connect; by the last the window has grown.
    for (int round = 0; round < (on_rdma() ? 1 : 3); ++round) {
      for (const std::size_t size : sizes()) {
        must(session.send(inbox, sent.emplace_back(pattern(size, sent.size())), {[](auto&) {}}));
        must(session.send(inbox, sent.emplace_back(pattern(8, sent.size()))));
      }
      must(session.flush_and_wait(after(patience)));
    }
    EXPECT_TRUE(std::ranges::equal(server->received, sent, same)) << checksums;
  }
}

TEST_P(Messages, ALargeOneWithNoCompletionIsCopiedDuringTheCall) {
  start_and_connect();
  Data payload = pattern(large(), 1);
  must(session.send(inbox, payload));
  std::ranges::fill(payload, std::byte{});
  until([&] { return !server->received.empty(); });
  EXPECT_TRUE(same(server->received.front(), pattern(large(), 1)));
}

TEST_P(Messages, BurstsGatherListsAndInPlaceShareTheOrder) {
  start_and_connect();
  const Data big = pattern(100 * kib, 1);
  const std::array<OutgoingMessage, 4> burst = {
      {{inbox, as_bytes("a")}, {inbox, {}}, {inbox, big}, {inbox, as_bytes("123456789")}}};
  const std::array parts = {as_bytes("gath"), Bytes(), as_bytes("ered")};
  EXPECT_EQ(must(session.send_burst(burst)), 4);
  must(session.send_gather(inbox, parts));
  must(session.flush_and_wait());
  must(session.send_in_place(inbox, 5, [&](MutableBytes room) {
    must(session.send(inbox, as_bytes("inner")));
    std::memcpy(room.data(), "outer", room.size());
  }));
  must(session.flush_and_wait());
  const std::array expected = {
      as_bytes("a"),        Bytes(),           Bytes(big),       as_bytes("123456789"),
      as_bytes("gathered"), as_bytes("outer"), as_bytes("inner")};
  EXPECT_TRUE(std::ranges::equal(server->received, expected, same));
}

TEST_P(Messages, AFillMayUseAnotherSessionButNotWait) {
  start_and_connect();
  const Session other = must(client->worker.connect(server->node.address()));
  must(other.send_and_wait(inbox, as_bytes("first"), after(patience)));
  must(session.send_in_place(inbox, 5, [&](MutableBytes room) {
    std::memcpy(room.data(), "outer", room.size());
    must(other.send(inbox, as_bytes("inner")));
    EXPECT_THAT(other.flush_and_wait(), FailsWith(Errc::would_deadlock));
  }));
  until([&] { return server->received.size() == 3; });
  std::ranges::sort(server->received);
  const std::array expected = {as_bytes("first"), as_bytes("inner"), as_bytes("outer")};
  EXPECT_TRUE(std::ranges::equal(server->received, expected, same));
}

TEST_P(Messages, ACompletionWaitsForThePeersWorker) {
  start_and_connect();
  Ending first;
  Ending later;
  must(session.send(inbox, as_bytes("x"), {first.callback()}));
  must(session.send(inbox, as_bytes("y"), {later.callback(), after(20ms)}));
  alone_until([&] { return later.status.has_value(); });
  EXPECT_FALSE(first.status.has_value());
  EXPECT_THAT(*later.status, FailsWith(Errc::timed_out, "outcome unknown"));
  EXPECT_THAT(wait(first), Succeeds());
  EXPECT_FALSE(server->received.empty());
}

TEST_P(Messages, OneThatNeverLeftIsNotDelivered) {
  start();
  session = must(client->worker.connect(server->node.address()));
  Ending expired;
  Ending cancelled;
  must(session.send(inbox, as_bytes("late"), {expired.callback(), after(1ms)}));
  session.cancel(must(session.send(inbox, as_bytes("unwanted"), {cancelled.callback()})));
  EXPECT_FALSE(cancelled.status.has_value()) << "a callback ran inside a call";
  must(session.send(inbox, as_bytes("kept")));
  alone_until([&] { return expired.status && cancelled.status; });
  EXPECT_THAT(*expired.status, FailsWith(Errc::timed_out, "not delivered"));
  EXPECT_THAT(*cancelled.status, FailsWith(Errc::cancelled, "not delivered"));
  must(session.flush_and_wait());
  ASSERT_EQ(server->received.size(), 1);
  EXPECT_EQ(as_text(server->received[0]), "kept");
}

TEST_P(Messages, ABufferHandedBackIsNeverDelivered) {
  start_and_connect();
  // Cancelled before the receiver has looked, and then after it has begun.
  for (const int polls : {0, 1, 2}) {
    server->received.clear();
    Data payload = pattern(large(), 1);
    Ending ending;
    const OperationId id = must(session.send(inbox, payload, {ending.callback()}));
    must(session.send(inbox, as_bytes("next")));
    for (int poll = 0; poll < polls; ++poll) {
      server->worker.poll();
      client->worker.poll();
    }
    session.cancel(id);
    alone_until([&] { return ending.status.has_value(); });
    ASSERT_THAT(*ending.status, FailsWith(Errc::cancelled));
    std::ranges::fill(payload, std::byte{0xee});
    must(session.flush_and_wait(after(patience)));
    EXPECT_EQ(as_text(server->received.back()), "next");
    EXPECT_TRUE(server->received.size() == 1 || same(server->received[0], pattern(large(), 1)));
  }
}

TEST_P(Messages, AReceiverThatStopsPollingPushesBackAndLosesNothing) {
  start_and_connect({{"queue-depth", "64"}});
  const std::uint64_t taken = flood(session, 1000);
  Ending refused;
  Options options{refused.callback()};
  EXPECT_TRUE(session.send(inbox, as_bytes("x"), std::move(options)).try_again());
  // NOLINTNEXTLINE(bugprone-use-after-move): that nothing was moved is the point.
  EXPECT_TRUE(options.on_done) << "try again consumed the callback";
  EXPECT_FALSE(client->saw(SessionEvent::writable));
  until([&] { return client->saw(SessionEvent::writable); });
  must(session.flush_and_wait());
  expect_numbered(*server, taken, 1000);
}

TEST_P(Messages, StuckPeersDoNotHoldUpAnother) {
  APPLIES_IF(has_room_for_a_third());
  start_and_connect({{"max-operations", "256"}, {"send-budget", "1M"}});
  std::vector<Session> stuck;
  for (int count = 0; count < 6; ++count) {
    stuck.push_back(must(client->worker.connect(server->node.address())));
    must(stuck.back().flush_and_wait());
  }
  for (const Session& each : stuck) {
    flood(each, 100 * kib);
    flood(each, 8);
  }
  End other(Overrides{{"net", GetParam().server}});
  const Session healthy = must(client->worker.connect(other.node.address()));
  must(healthy.send(inbox, pattern(200 * kib, 0)));
  poll_until({&*client, &other}, [&] { return !other.received.empty(); });
  expect_numbered(other, 1, 200 * kib);
}

TEST_P(Messages, TwoPeersFloodingEachOtherBothFinish) {
  start_and_connect({{"queue-depth", "32"}, {"credits", "8"}, {"send-budget", "256K"}});
  for (const std::size_t size : {std::size_t{24}, 40 * kib}) {
    client->received.clear();
    server->received.clear();
    const std::uint64_t enough = size < kib ? 2000 : 50;
    std::uint64_t up = 0;
    std::uint64_t down = 0;
    until([&] {
      up += up < enough ? flood(session, size, up) : 0;
      down += down < enough ? flood(server->latest, size, down) : 0;
      return std::min(up, down) >= enough && server->received.size() == up &&
             client->received.size() == down;
    });
    expect_numbered(*server, up, size);
    expect_numbered(*client, down, size);
  }
}

TEST_P(Messages, RetainedPayloadsHoldTheSenderBackUntilAnyThreadReleasesThem) {
  start_and_connect({{"receive-budget", "512K"}});
  std::vector<Payload> kept;
  server->worker.on_message(
      inbox, [&](const Message& message) { kept.push_back(must(message.retain())); });
  const Data payload = pattern(128 * kib, 1);
  for (int count = 0; count < 20; ++count) {
    must(session.send(inbox, payload));
  }
  until([&] { return kept.size() >= 2; });
  EXPECT_THAT(session.flush_and_wait(after(200ms)), FailsWith(Errc::timed_out));
  EXPECT_LT(kept.size(), 20);
  std::size_t released = 0;
  until([&] {
    for (Payload& each : std::exchange(kept, {})) {
      EXPECT_TRUE(same(each.bytes(), payload));
      std::jthread([gone = std::move(each)] {}).join();
      ++released;
    }
    return released == 20;
  });
}

TEST_P(Messages, ThePeersSizeLimitIsAnErrorAndNotALoss) {
  start({}, {{"max-message-size", "64K"}});
  const Data payload(64 * kib + 1);
  session = must(client->worker.connect(server->node.address()));
  EXPECT_THAT(session.send_and_wait(inbox, payload), FailsWith(Errc::too_large, "not delivered"));
  EXPECT_THAT(session.send(inbox, payload), FailsWith(Errc::too_large, "limit of 64 KiB"));
  EXPECT_THAT(session.send_and_wait(inbox, Bytes(payload).first(64 * kib)), Succeeds());

  const Session unwatched = must(client->worker.connect(server->node.address()));
  must(unwatched.send(inbox, payload));
  until([&] { return !unwatched.status(); });
  EXPECT_THAT(unwatched.status(), FailsWith(Errc::too_large));
}

TEST_P(Messages, ThrowingAndMissingHandlersAreCountedAndHarmNothing) {
  start_and_connect();
  set_log_sink([](LogLevel, std::string_view) {});
  server->worker.on_message(7, [](const Message&) { throw std::runtime_error("oops"); });
  must(session.send(7, {}));
  must(session.send(8, {}));
  must(session.send_and_wait(inbox, {}));
  set_log_sink({});
  EXPECT_EQ(server->received.size(), 1);
  EXPECT_EQ(server->counters().callback_exceptions, 1);
  EXPECT_EQ(server->counters().unhandled_messages, 1);
}

class Calls : public Messages {};

TEST_P(Calls, EchoEverySize) {
  start_and_connect();
  for (const std::size_t size : sizes()) {
    const Data request = pattern(size, size);
    EXPECT_TRUE(same(must(session.call_and_wait(echo, request, after(patience))).bytes(), request))
        << size;
  }
}

TEST_P(Calls, DeferredRepliesComeInAnyOrderFromAnyThread) {
  start_and_connect();
  std::vector<Responder> waiting;
  server->worker.on_call(
      5, [&](const Message&, Responder responder) { waiting.push_back(std::move(responder)); });
  std::vector<std::string> order;
  for (const char* const name : {"first", "second"}) {
    must(session.call(5, {}, [&order, name](const Result<Message>& reply) {
      order.push_back(name + std::string(reply.value().text()));
    }));
  }
  until([&] { return waiting.size() == 2; });
  must(waiting[1].reply(as_bytes(" got b")));
  std::jthread([&] { must(waiting[0].reply(as_bytes(" got a"))); }).join();
  EXPECT_THAT(waiting[0].reply(), FailsWith(Errc::invalid_argument, "answered already"));
  until([&] { return order.size() == 2; });
  EXPECT_THAT(order, ElementsAre("second got b", "first got a"));
}

TEST_P(Calls, FailByName) {
  start_and_connect();
  server->worker.on_call(5, [](const Message&, Responder) {});
  server->worker.on_call(
      6, [](const Message&, Responder responder) { must(responder.fail(404, "no such row")); });
  EXPECT_THAT(session.call_and_wait(4, {}), FailsWith(Errc::unknown_handler, "not delivered"));
  EXPECT_THAT(session.call_and_wait(5, {}), FailsWith(Errc::no_reply));
  const auto failed = session.call_and_wait(6, {});
  ASSERT_THAT(failed, FailsWith(Errc::application, "no such row"));
  EXPECT_EQ(failed.error().application_code(), 404);
  EXPECT_EQ(failed.error().outcome(), Outcome::delivered);
}

TEST_P(Calls, ALateReplyIsDroppedAndGivesItsRoomBack) {
  start_and_connect({{"queue-depth", "2"}});
  std::vector<Responder> waiting;
  server->worker.on_call(
      5, [&](const Message&, Responder responder) { waiting.push_back(std::move(responder)); });
  EXPECT_THAT(session.call_and_wait(5, {}, after(10ms)), FailsWith(Errc::timed_out, "unknown"));
  must(session.call_and_wait(echo, {}, after(patience)));
  EXPECT_THAT(session.call_and_wait(5, {}, after(10ms)), FailsWith(Errc::timed_out, "unknown"));
  until([&] { return waiting.size() == 2; });
  must(waiting[0].reply(as_bytes("too late")));
  EXPECT_EQ(must(session.call_and_wait(echo, as_bytes("mine"), after(patience))).text(), "mine");
}

TEST_P(Calls, AWithdrawnRequestOrReplyStillEndsTheCall) {
  start_and_connect({{"queue-depth", "1"}});
  const Data big = pattern(large(), 1);
  Ending request;
  session.cancel(must(session.call(echo, big, request.reply_handler())));
  alone_until([&] { return request.status.has_value(); });
  EXPECT_THAT(*request.status, FailsWith(Errc::cancelled));

  Ending reply;
  server->worker.on_call(5, [&](const Message&, Responder responder) {
    must(responder.reply(big, {reply.callback(), Clock::now()}));
  });
  EXPECT_THAT(session.call_and_wait(5, {}, after(patience)), FailsWith(Errc::no_reply));
  EXPECT_THAT(wait(reply), FailsWith(Errc::timed_out));
}

TEST_P(Calls, RepliesGetThroughAQueueThatIsFullOfSends) {
  start_and_connect({{"queue-depth", "16"}});
  Responder waiting;
  server->worker.on_call(
      5, [&](const Message&, Responder responder) { waiting = std::move(responder); });
  Ending call;
  std::size_t received_before = 0;
  must(session.call(5, {}, [&](const Result<Message>& reply) {
    received_before = client->received.size();
    call.reply_handler()(reply);
  }));
  until([&] { return static_cast<bool>(waiting); });
  const std::uint64_t taken = flood(server->latest, 8);
  EXPECT_THAT(waiting.reply(as_bytes("through")), Succeeds());
  EXPECT_THAT(wait(call), Succeeds());
  EXPECT_EQ(received_before, taken) << "a reply overtook earlier sends";
}

TEST_P(Calls, AReplyThatIsCancelledFailsItsCall) {
  start_and_connect({{"queue-depth", "16"}});
  Responder waiting;
  server->worker.on_call(
      5, [&](const Message&, Responder responder) { waiting = std::move(responder); });
  Ending call;
  must(session.call(5, {}, call.reply_handler()));
  until([&] { return static_cast<bool>(waiting); });
  flood(server->latest, 8);
  Ending reply;
  server->latest.cancel(must(waiting.reply(as_bytes("withdrawn"), {reply.callback()})));
  EXPECT_THAT(wait(reply), FailsWith(Errc::cancelled));
  EXPECT_THAT(wait(call), FailsWith(Errc::cancelled));
}

TEST_P(Calls, BlockingInsideAHandlerIsAnError) {
  start_and_connect();
  Status inner;
  server->worker.on_message(
      5, [&](const Message& message) { inner = message.session().flush_and_wait(); });
  must(session.send_and_wait(5, {}));
  EXPECT_THAT(inner, FailsWith(Errc::would_deadlock));
}

INSTANTIATE_TEST_SUITE_P(On, Messages, testing::ValuesIn(all_nets()), name_of);
INSTANTIATE_TEST_SUITE_P(On, Calls, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
