// The setting `backlog`. The simulator checks its order and its endings under faults.

#include "base/codec.hpp"
#include "node/rig.hpp"
#include "stream/wire.hpp"

namespace railyard::test {
namespace {

class Backlog : public Pair {};

TEST_P(Backlog, TakesItsCountBeyondThePoolAndKeepsTheirOrder) {
  constexpr std::size_t depth = 4;
  constexpr std::size_t backlog = 100;
  start_and_connect({{"queue-depth", "4"}, {"max-operations", "16"}, {"backlog", "100"}});
  std::vector<Ending> endings(depth + backlog);
  for (std::size_t number = 0; number < endings.size(); ++number) {
    must(session.send(inbox, bytes_of(number), {endings[number].callback()}));
  }
  EXPECT_THAT(session.send(inbox, {}), FailsWith(Errc::try_again));
  until([&] { return client->saw(SessionEvent::writable) && endings.back().status; });
  ASSERT_EQ(server->received.size(), endings.size());
  for (std::size_t number = 0; number < endings.size(); ++number) {
    EXPECT_TRUE(same(server->received[number], bytes_of(number)));
    EXPECT_THAT(endings[number].status, testing::Optional(Succeeds()));
  }
}

TEST_P(Backlog, WhatWaitsThereEndsWithoutThePeer) {
  start_and_connect({{"queue-depth", "1"}, {"backlog", "10"}});
  const Region remote = must(server->node.allocate(kib));
  const Key key = remote.key();
  Region local = must(client->node.allocate(kib));
  std::array<Ending, 5> endings;
  must(session.flush({endings[0].callback()}));
  must(session.send(inbox, {}, {endings[1].callback(), after(1ms)}));
  session.cancel(must(session.call(echo, {}, endings[2].reply_handler())));
  must(session.put({&local, 0, &key, 0, kib}, {endings[3].callback()}));
  must(session.send(inbox, {}, {endings[4].callback()}));
  local = {};
  alone_until([&] { return endings[1].status && endings[2].status && endings[3].status; });
  EXPECT_FALSE(endings[4].status);
  session.close(Clock::now());
  alone_until([&] { return endings[4].status.has_value(); });
  std::size_t index = 1;
  for (const Errc code : {Errc::timed_out, Errc::cancelled, Errc::cancelled, Errc::closed}) {
    EXPECT_THAT(*endings.at(index).status, FailsWith(code));
    EXPECT_EQ(endings.at(index++).outcome(), Outcome::not_delivered);
  }
}

TEST_P(Backlog, CopiesPastTheBudgetAndIsSentBeforeTheSessionCloses) {
  start_and_connect({{"queue-depth", "2"}, {"backlog", "10"}, {"send-budget", "64K"}});
  for (std::uint64_t number = 0; number < 8; ++number) {
    must(session.send(inbox, pattern(300 * kib, number)));
  }
  session.close();
  until([&] { return server->saw(SessionEvent::down); });
  ASSERT_EQ(server->received.size(), 8);
  EXPECT_TRUE(same(server->received.back(), pattern(300 * kib, 7)));
}

TEST_P(Backlog, IsWritableAgainThoughAnUnexpectedOfferHoldsTheBudget) {
  start_and_connect({{"queue-depth", "1"}, {"backlog", "1"}, {"send-budget", "64K"}});
  must(session.send_tagged(1, pattern(300 * kib, 1)));
  until([&] { return server->counters().unexpected_messages == 1; });
  std::array<Ending, 2> endings;
  for (Ending& ending : endings) {
    must(session.send(inbox, {}, {ending.callback()}));
  }
  EXPECT_THAT(session.send(inbox, {}), FailsWith(Errc::try_again));
  until([&] { return client->saw(SessionEvent::writable); });
}

TEST_P(Backlog, PeersThatBothHaveOneStillAnswerEachOther) {
  start_and_connect({{"queue-depth", "2"}, {"backlog", "50"}});
  unsigned answered = 0;
  for (int call = 0; call < 50; ++call) {
    for (const Session& side : {session, server->latest}) {
      must(side.call(echo, {}, [&](const Result<Message>& reply) { answered += reply ? 1U : 0U; }));
    }
  }
  until([&] { return answered == 100; });
}

TEST_P(Backlog, HoldsAtomicsPagesAndTaggedMessagesAndShowsThem) {
  start_and_connect({{"queue-depth", "1"}, {"backlog", "4"}});
  const Region theirs = must(server->node.allocate(2 * kib));
  const Key key = theirs.key();
  Data page = pattern(kib, 1);
  const Region ours = must(client->node.register_memory(page));
  std::vector<std::uint64_t> olds;
  const auto keep = [&](const Result<std::uint64_t>& old) { olds.push_back(must(old)); };
  must(session.atomic({AtomicOp::swap, &key, 0, 5}, keep));
  must(session.atomic({AtomicOp::add, &key, 0, 1}, keep));
  {
    const PageList local = must(PageList::create(std::array{PageRun{&ours, 0, kib}}));
    const auto remote = must(RemotePageList::create(std::array{RemotePageRun{&key, kib, kib}}));
    const std::array<PageIndex, 1> index = {0};
    must(session.put({&local, index, &remote, index}));
  }
  must(session.send_tagged(1, {}));
  must(session.atomic({AtomicOp::add, &key, 0, 1}, keep));
  EXPECT_THAT(session.atomic({AtomicOp::add, &key, 0, 1}), FailsWith(Errc::try_again));
  EXPECT_EQ(client->counters().backlog_operations, 4);
  EXPECT_EQ(client->counters().pending_operations, 5);
  must(session.flush_and_wait(after(patience)));
  EXPECT_THAT(olds, testing::ElementsAre(0, 5, 6));
  EXPECT_TRUE(same(theirs.bytes().last(kib), page));
  EXPECT_EQ(server->counters().unexpected_messages, 1);
  EXPECT_EQ(client->counters().backlog_operations, 0);
  EXPECT_EQ(client->counters().pending_operations, 0);
}

TEST_P(Backlog, PeersThatBothHaveTooManyOffersStillAnswerThem) {
  APPLIES_IF(GetParam().driver == "shm");
  constexpr std::size_t count = wire::max_tag_offers + 1;
  start_and_connect({{"backlog", std::to_string(count)}});
  for (std::size_t sent = 0; sent < count; ++sent) {
    must(session.send_tagged({.synchronous = true}));
    must(server->latest.send_tagged({.synchronous = true}));
  }
  until([&] {
    return client->counters().unexpected_messages + server->counters().unexpected_messages ==
           2 * (count - 1);
  });
  std::size_t received = 0;
  const auto note = [&](const Status& status, const Envelope&) { received += status ? 1U : 0U; };
  for (std::size_t posted = 0; posted < count; ++posted) {
    must(client->worker.receive({}, {}, note));
    must(server->worker.receive({}, {}, note));
  }
  until([&] { return received == 2 * count; });
}

INSTANTIATE_TEST_SUITE_P(On, Backlog, testing::ValuesIn(one_of_each_driver()), name_of);

}  // namespace
}  // namespace railyard::test
