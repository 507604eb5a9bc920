// Tagged messages and posted receives.

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <future>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

/// A receive's buffer, and how the receive ended.
struct Received : Ending {
  [[nodiscard]] Bytes payload() const {
    return Bytes(buffer).first(std::min(buffer.size(), envelope.size));
  }
  ReceiveHandler handler() {
    return [this](const Status& result, const Envelope& described) {
      callback()(result);
      envelope = described;
    };
  }

  Data buffer;
  Envelope envelope;
  ReceiveId id{};
};

class Tags : public Pair {
 protected:
  Received& post(const TagFilter& filter, std::size_t size, Deadline deadline = no_deadline) {
    Received& one = receives.emplace_back();
    one.buffer.resize(size);
    one.id = must(server->worker.receive(filter, one.buffer, one.handler(), {deadline}));
    EXPECT_FALSE(one.status) << "it ended inside the call";
    return one;
  }
  /// Sends a payload that the test keeps.
  Ending& lend(Tag tag, std::size_t size, Deadline deadline = no_deadline) {
    Ending& ending = sends.emplace_back();
    last_send = must(session.send_tagged({tag, payloads.emplace_back(pattern(size, tag))},
                                         {ending.callback(), deadline}));
    return ending;
  }
  /// Tries until the message is taken, as a sender must that may be pushed back.
  void push(Tag tag, Bytes payload) {
    until([&] {
      const Status sent = session.send_tagged(tag, payload);
      EXPECT_FALSE(sent.failed());
      return !sent.try_again();
    });
  }
  /// Sends until even a round trip makes no room. Each message's data is its number.
  std::size_t flood(Tag tag, Bytes payload) {
    std::size_t count = 0;
    for (std::size_t before = SIZE_MAX; std::exchange(before, count) != count && count < 100'000;) {
      while (session.send_tagged({tag, payload, count})) {
        ++count;
      }
      settle();
    }
    return count;
  }
  void settle() { must(session.flush_and_wait(after(patience))); }
  void TearDown() override {
    Pair::TearDown();
    for (const Received& one : receives) {
      EXPECT_TRUE(one.status) << "a receive outlived its worker";
    }
  }

  std::deque<Received> receives;
  std::deque<Ending> sends;
  std::deque<Data> payloads;
  OperationId last_send{};
};

TEST_P(Tags, OfEverySizeLandWhetherExpectedOrNot) {
  start_and_connect();
  for (const bool expected : {true, false}) {
    for (const std::size_t size :
         {0UL, 1UL, 64UL, 65UL, 8 * kib, 8 * kib + 1, 100 * kib, large()}) {
      const Data payload = pattern(size, size);
      const Tag tag = ~Tag{0} - size;
      Ending ending;
      const auto send = [&] {
        must(session.send_tagged({tag, payload, 7}, {ending.callback()}));
        must(session.send_tagged(tag, payload));
        settle();
      };
      if (!expected) {
        send();
      }
      const Received& borrowed = post({tag}, size + 1);
      const Received& copied = post({.tag = tag, .from = &server->latest}, size);
      if (expected) {
        send();
      }
      for (const Received* const one : {&borrowed, &copied}) {
        ASSERT_THAT(wait(*one), Succeeds()) << size;
        EXPECT_TRUE(same(one->payload(), payload)) << size;
        EXPECT_EQ(one->envelope.tag, tag);
        EXPECT_EQ(one->envelope.data, one == &borrowed ? 7 : 0);
        EXPECT_EQ(one->envelope.session, server->latest);
      }
      EXPECT_THAT(wait(ending), Succeeds());
    }
  }
  EXPECT_EQ(server->counters().receive_budget_bytes, 0);
}

TEST_P(Tags, MatchInOrderAcrossWildcardsAndSizes) {
  start_and_connect();
  const Received& any = post({.mask = 0}, mib);
  const Received& exact = post({0x21}, mib);
  lend(0x21, 300 * kib);
  lend(0x11, 200 * kib);
  lend(0x21, 3);
  lend(0x12, 4);
  lend(0x31, 5);
  settle();
  const Received& masked = post({0x10, 0xf0}, mib);
  const Received& by_low_bits = post({0x01, 0x0f}, mib);
  const Received& last = post({.mask = 0, .from = &server->latest}, mib);
  std::vector<std::size_t> sizes;
  for (const Received* const one : {&any, &exact, &masked, &by_low_bits, &last}) {
    must(wait(*one));
    sizes.push_back(one->envelope.size);
  }
  EXPECT_THAT(sizes, testing::ElementsAre(300 * kib, 3, 200 * kib, 5, 4));
}

TEST_P(Tags, AShortBufferGetsTheStartAndTheWholeSize) {
  start_and_connect();
  for (const auto& [size, room] : {std::pair(100UL, 99UL), {mib, 50 * kib}, {mib, 0}}) {
    const Received& one = post({1}, room);
    const Ending& sent = lend(1, size);
    EXPECT_THAT(wait(one), FailsWith(Errc::truncated, std::to_string(size)));
    EXPECT_EQ(one.envelope.size, size);
    EXPECT_TRUE(same(one.buffer, Bytes(payloads.back()).first(room)));
    EXPECT_THAT(wait(sent), Succeeds());
  }
}

TEST_P(Tags, OffersEarnTheCreditsWithWhichTheirSizeGoesWhole) {
  APPLIES_IF(GetParam().driver == "shm" || GetParam().driver == "tcp");  // Their frames are long.
  start_and_connect();
  for (int round = 0; round < 4; ++round) {
    post({1}, 48 * kib);
    ASSERT_THAT(wait(lend(1, 48 * kib)), Succeeds());
  }
  EXPECT_THAT(wait(lend(1, 48 * kib)), Succeeds());  // An offer would wait for a receive.
}

TEST_P(Tags, OnlyACopyIsLimitedInSize) {
  APPLIES_IF(GetParam().driver != "ib" && GetParam().driver != "efa");  // A NIC would pin it all.
  start_and_connect();
  constexpr std::size_t size = 4096 * mib + 8;  // Its low half would pass for a short message's.
  const auto unmap = [](void* memory) { ::munmap(memory, size); };
  const std::unique_ptr<void, decltype(unmap)> memory(::mmap(
      nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ASSERT_NE(memory.get(), MAP_FAILED);
  const MutableBytes payload(static_cast<std::byte*>(memory.get()), size);
  const Data start = pattern(100, 1);
  std::ranges::copy(start, payload.begin());
  EXPECT_THAT(session.send_tagged(1, payload), FailsWith(Errc::too_large));
  const Received& one = post({1}, start.size());
  EXPECT_THAT(session.send_tagged_and_wait({1, payload}, after(patience)), Succeeds());
  EXPECT_THAT(wait(one), FailsWith(Errc::truncated));
  EXPECT_EQ(one.envelope.size, size);
  EXPECT_TRUE(same(one.buffer, start));
}

TEST_P(Tags, AProbeLeavesTheMessageAndAClaimTakesIt) {
  start_and_connect();
  const Worker& worker = server->worker;
  EXPECT_THAT(worker.probe_and_wait({.mask = 0}, Deadline{}), FailsWith(Errc::timed_out));
  for (const std::size_t size : {10UL, 200 * kib}) {
    lend(5, size);
    const Ending& dropped = lend(5, size + 1);
    lend(5, size + 2);
    EXPECT_EQ(must(worker.probe_and_wait({.mask = 0}, after(patience))).size, size);
    ClaimedMessage claimed = must(worker.claim_and_wait({5}, Deadline{}));
    EXPECT_EQ(must(worker.claim_and_wait({5}, after(patience))).envelope().size, size + 1);
    EXPECT_THAT(wait(dropped), Succeeds());

    Data buffer(size + 2);
    EXPECT_EQ(must(worker.receive_and_wait({5}, buffer, after(patience))).size, size + 2);
    buffer.resize(claimed.envelope().size);
    must(claimed.receive_and_wait(buffer, after(patience)));
    EXPECT_TRUE(same(buffer, pattern(size, 5)));
    EXPECT_THAT(claimed.receive_and_wait(buffer), FailsWith(Errc::invalid_argument, "already"));
  }
  EXPECT_EQ(server->counters().receive_budget_bytes, 0);
}

TEST_P(Tags, AReceiveThatIsCancelledOrLateUsesUpNoMessage) {
  start_and_connect();
  const Received& cancelled = post({1}, 8);
  const Received& late = post({1}, 8, after(1ms));
  const Received& kept = post({1}, 8);
  server->worker.cancel(cancelled.id);
  EXPECT_THAT(wait(cancelled), FailsWith(Errc::cancelled));
  EXPECT_THAT(wait(late), FailsWith(Errc::timed_out));
  EXPECT_FALSE(late.envelope.session);
  const Received& next = post({1}, 8);
  server->worker.cancel(cancelled.id);
  server->worker.cancel(late.id);
  lend(1, 7);
  lend(1, 8);
  EXPECT_THAT(wait(next), Succeeds());
  EXPECT_EQ(kept.envelope.size, 7);
}

TEST_P(Tags, CancellingComesTooLateOnceAMessageHasMatched) {
  start_and_connect();
  lend(1, mib);
  settle();
  const Received& one = post({1}, mib);
  server->worker.cancel(one.id);
  EXPECT_THAT(wait(one), Succeeds());
}

TEST_P(Tags, ASendThatIsGivenUpIsWithdrawn) {
  start_and_connect();
  const Ending& first = lend(1, mib);
  settle();
  session.cancel(last_send);
  EXPECT_THAT(wait(first), FailsWith(Errc::cancelled));
  lend(1, 5);
  settle();
  const Received& one = post({1}, mib);
  must(wait(one));
  EXPECT_EQ(one.envelope.size, 5);

  // This one is matched before the receiver hears of that.
  const Ending& second = lend(2, mib);
  settle();
  const Received& other = post({2}, mib);
  session.cancel(last_send);
  alone_until([&] { return second.status.has_value(); });
  payloads.back() = pattern(mib, 9);
  EXPECT_THAT(wait(other), FailsWith(Errc::cancelled, "sender"));
  EXPECT_TRUE(same(other.buffer, Data(mib)));
}

TEST_P(Tags, ASynchronousSendEndsOnlyWhenItIsReceived) {
  start_and_connect();
  for (const std::string_view text : {"", "short"}) {
    Ending ending;
    must(session.send_tagged({1, as_bytes(text), 0, true}, {ending.callback()}));
    settle();
    EXPECT_FALSE(ending.status);
    const Received& one = post({1}, 8);
    EXPECT_THAT(wait(ending), Succeeds());
    must(wait(one));
    EXPECT_EQ(as_text(one.payload()), text);
  }
}

TEST_P(Tags, AFloodIsPushedBackAndStopsNothingThatIsExpected) {
  start_and_connect(
      {{"receive-budget", "1M"}, {"send-budget", "1M"}, {"credits", "32"}, {"queue-depth", "32"}});
  const Region theirs = must(server->node.allocate(kib));
  const Region ours = must(client->node.allocate(kib));
  const Key key = theirs.key();
  for (const std::size_t size : {kib, 300 * kib}) {
    const Data payload = pattern(size, 1);
    const std::size_t count = flood(1, payload);
    ASSERT_LT(count, 2000);
    EXPECT_LE(server->counters().receive_budget_bytes, mib);
    EXPECT_LE(client->counters().send_budget_bytes, mib);

    must(session.send(inbox, pattern(2 * mib, 2)));
    must(session.call_and_wait(echo, {}, after(patience)));
    must(session.put_and_wait({&ours, 0, &key, 0, kib}, after(patience)));

    // The receive may come before the send or after it, and a probe will do too.
    const Received& early = post({2}, size);
    push(2, payload);
    EXPECT_THAT(wait(early), Succeeds());
    ASSERT_EQ(flood(1, payload), 0);
    ASSERT_TRUE(session.send_tagged(3, payload).try_again());
    settle();
    client->events.clear();
    Received& probe = receives.emplace_back();
    must(server->worker.probe({3}, probe.handler()));
    until([&] { return client->saw(SessionEvent::writable); });
    push(3, payload);
    EXPECT_THAT(wait(probe), Succeeds());
    // The probe has left that message waiting, where it must hold no other up.
    EXPECT_THAT(session.send(inbox, pattern(2 * mib, 3)), Succeeds());
    EXPECT_THAT(wait(post({3}, size)), Succeeds());

    for (std::size_t index = 0; index < count; ++index) {
      const Received& one = post({1}, size);
      must(wait(one));
      ASSERT_EQ(one.envelope.data, index);
      ASSERT_TRUE(same(one.buffer, payload));
    }
    settle();
    EXPECT_EQ(server->counters().receive_budget_bytes, 0);
    // The pause is over, so a short message no longer waits for its receive.
    EXPECT_THAT(wait(lend(4, 8)), Succeeds());
    must(wait(post({4}, 8)));
  }
}

TEST_P(Tags, AnExpectedTagGetsThroughAmongMoreRefusedOnesThanAreRemembered) {
  start_and_connect({{"queue-depth", "4"}});
  const Data payload = pattern(100 * kib, 1);
  flood(0, payload);
  constexpr Tag expected = 200;
  bool taken = false;
  const auto try_all = [&] {
    for (Tag tag = 1; tag <= expected && !taken; ++tag) {
      taken = session.send_tagged(tag, payload).has_value();
    }
  };
  client->worker.on_session([&](const Session&, SessionEvent) { try_all(); });
  try_all();
  settle();
  ASSERT_FALSE(taken);
  EXPECT_THAT(wait(post({expected}, payload.size())), Succeeds());
}

TEST_P(Tags, AnExpectedCopyWaitsQuietlyForTheOneBeforeIt) {
  start_and_connect({{"send-budget", "1M"}});
  const Data payload = pattern(2 * mib, 1);
  // The probe lets this copy exceed the budget, and leaves it waiting.
  must(server->worker.probe({1}, receives.emplace_back().handler()));
  push(1, payload);
  const Received& second = post({2}, payload.size());
  unsigned tries = 0;
  const auto try_second = [&] {
    ++tries;
    std::ignore = session.send_tagged(2, payload);
  };
  client->worker.on_session([&](const Session&, SessionEvent) { try_second(); });
  try_second();
  for (unsigned round_trip = 0; round_trip < 20; ++round_trip) {
    settle();
  }
  EXPECT_LE(tries, 3);
  EXPECT_FALSE(second.status);
  EXPECT_THAT(wait(post({1}, payload.size())), Succeeds());
  EXPECT_THAT(wait(second), Succeeds());
  client->worker.on_session({});
}

TEST_P(Tags, ManyArePostedAndAsManyUnexpected) {
  start_and_connect();
  const Tag count = GetParam().driver == "shm" ? 100'000 : 2000;
  std::size_t matched = 0;
  const auto expect = [&](Tag tag) {
    must(server->worker.receive({tag}, {},
                                [&matched, tag](const Status& status, const Envelope& got) {
                                  matched += status && got.tag == tag ? 1U : 0U;
                                }));
  };
  for (Tag tag = 0; tag < count; ++tag) {
    expect(tag);
    push(count + tag, {});
  }
  settle();
  for (Tag tag = count; tag-- != 0;) {
    push(tag, {});
    expect(count + tag);
  }
  until([&] { return matched == 2 * count; });
}

TEST_P(Tags, ASessionsEndFailsOnlyWhatIsDirectedAtIt) {
  start_and_connect();
  const Session first = server->latest;
  const Received& directed = post({.tag = 1, .from = &first}, 8);
  const Received& wildcard = post({1}, 8);
  lend(2, 8);
  const Ending& offered = lend(3, mib);
  settle();
  session.close(Deadline{});
  until([&] { return server->saw(SessionEvent::down); });
  ASSERT_TRUE(directed.status) << "it must end before the event";
  EXPECT_THAT(*directed.status, FailsWith(Errc::closed));
  EXPECT_THAT(wait(offered), FailsWith(Errc::closed));

  // What had arrived whole can still be received.
  const Received& left = post({.mask = 0, .from = &first}, 8);
  EXPECT_THAT(wait(left), Succeeds());
  EXPECT_EQ(left.envelope.session, first);
  EXPECT_THAT(wait(post({.mask = 0, .from = &first}, 8)), FailsWith(Errc::closed));

  connect();
  lend(1, 8);
  EXPECT_THAT(wait(wildcard), Succeeds());
  EXPECT_EQ(wildcard.envelope.session, server->latest);
}

TEST_P(Tags, AShutdownEndsReceivesAndOutlivesNoClaim) {
  start_and_connect();
  const Received& one = post({1}, 8);
  lend(2, 8);
  lend(3, 8);
  ClaimedMessage claimed = must(server->worker.claim_and_wait({2}, after(patience)));
  std::ignore = server->node.shutdown(Clock::now());
  ASSERT_TRUE(one.status);
  EXPECT_THAT(*one.status, FailsWith(Errc::shut_down));
  EXPECT_THAT(server->worker.receive_and_wait({3}, {}), FailsWith(Errc::shut_down));
  EXPECT_THAT(claimed.receive_and_wait({}), FailsWith(Errc::shut_down));
}

TEST_P(Tags, AShutdownEndsReceivesInTheOrderOfPosting) {
  start_and_connect();
  // These leave their places to later receives, in another order.
  for (const Received* const one : {&post({1}, 0), &post({1}, 0), &post({1}, 0)}) {
    server->worker.cancel(one->id);
    EXPECT_THAT(wait(*one), FailsWith(Errc::cancelled));
  }
  std::vector<Tag> ended;
  for (const Tag tag : {1U, 2U, 3U, 4U}) {
    must(server->worker.receive(
        {tag}, {}, [&ended, tag](const Status&, const Envelope&) { ended.push_back(tag); }));
  }
  std::ignore = server->node.shutdown(Clock::now());
  EXPECT_THAT(ended, testing::ElementsAre(1, 2, 3, 4));
}

TEST_P(Tags, AReceiveCanNameASourceBeforeItConnects) {
  start();
  server->worker.on_accept([](const Session& accepted, Bytes greeting) {
    return accepted.set_source(static_cast<std::uint32_t>(greeting.size()));
  });
  const Received& from_two = post({.mask = 0, .source = 2}, 8);
  const Received& from_one = post({.mask = 0, .source = 1}, 8);
  const Received& never = post({.mask = 0, .source = 1}, 8);
  connect({.greeting = as_bytes("1")});
  lend(7, 8);
  must(wait(from_one));
  EXPECT_EQ(from_one.envelope.source, 1U);
  EXPECT_THAT(server->latest.set_source(2), FailsWith(Errc::invalid_argument));
  session.close();
  EXPECT_THAT(wait(never), FailsWith(Errc::closed));
  EXPECT_FALSE(from_two.status);
}

TEST_P(Tags, AWorkerCanSendToItself) {
  APPLIES_IF(GetParam().driver == "shm");
  start();
  session = must(server->worker.connect(server->node.address()));
  for (const std::size_t size : {8UL, mib}) {
    lend(1, size);
    const Received& one = post({1}, size);
    must(wait(one));
    EXPECT_TRUE(same(one.buffer, payloads.back()));
  }
}

TEST_P(Tags, OtherThreadsSendAndReceive) {
  start_and_connect();
  const auto payload_of = [](Tag tag) { return pattern(tag % 2 == 0 ? 8 : 100 * kib, tag); };
  constexpr Tag count = 20;
  auto sender = std::async(std::launch::async, [&] {
    for (Tag tag = 0; tag < count; ++tag) {
      must(session.send_tagged_and_wait({tag, payload_of(tag)}, after(patience)));
    }
  });
  auto receiver = std::async(std::launch::async, [&] {
    for (Tag tag = 0; tag < count; ++tag) {
      Data buffer(payload_of(tag).size());
      const TagFilter filter{.mask = 0, .from = &server->latest};
      must(tag % 4 < 2 ? server->worker.receive_and_wait(filter, buffer, after(patience))
                       : must(server->worker.claim_and_wait(filter)).receive_and_wait(buffer));
      EXPECT_TRUE(same(buffer, payload_of(tag)));
    }
  });
  until([&] {
    return sender.wait_for(0s) == std::future_status::ready &&
           receiver.wait_for(0s) == std::future_status::ready;
  });
  sender.get();
  receiver.get();
}

TEST_P(Tags, ABlockingCallThatGivesUpHasItsBufferBack) {
  start_and_connect();
  Data buffer(8);
  const auto gave_up = std::async(std::launch::async, [&] {
                         return server->worker.receive_and_wait({1}, buffer, after(1ms));
                       }).get();
  EXPECT_THAT(gave_up, FailsWith(Errc::timed_out, "not being polled"));
  lend(1, 8);
  EXPECT_THAT(wait(post({1}, 8)), Succeeds());
  EXPECT_TRUE(same(buffer, Data(8)));

  // The client's worker is polled only until the offer has left, if it does so in time.
  Data payload = pattern(mib, 1);
  auto sender = std::async(
      std::launch::async, [&] { return session.send_tagged_and_wait({2, payload}, after(200ms)); });
  Received& probe = receives.emplace_back();
  must(server->worker.probe({2}, probe.handler()));
  until([&] { return probe.status || sender.wait_for(0s) == std::future_status::ready; });
  EXPECT_THAT(sender.get(), FailsWith(Errc::timed_out));
  std::ranges::fill(payload, std::byte{1});
  const Received& one = post({2}, mib, after(200ms));
  poll_until({&*server}, [&] { return one.status.has_value(); });
  EXPECT_FALSE(*one.status);
  EXPECT_TRUE(same(one.buffer, Data(mib)));
}

TEST_P(Tags, WrongCallsAreRefused) {
  start_and_connect();
  const auto ignore = [](const Status&, const Envelope&) {};
  const Session none;
  EXPECT_THAT(server->worker.receive({}, {}, {}), FailsWith(Errc::invalid_argument, "handler"));
  for (const TagFilter& filter :
       {TagFilter{.from = &none}, {.from = &session}, {.from = &server->latest, .source = 1}}) {
    EXPECT_THAT(server->worker.receive(filter, {}, ignore),
                FailsWith(Errc::invalid_argument, "a session of this worker"));
  }
  EXPECT_THAT(none.send_tagged(1, {}), FailsWith(Errc::invalid_argument));
  EXPECT_THAT(ClaimedMessage().receive({}, ignore), FailsWith(Errc::invalid_argument));
}

INSTANTIATE_TEST_SUITE_P(On, Tags, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
