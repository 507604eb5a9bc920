#include <poll.h>

#include <atomic>
#include <thread>

#include "base/codec.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

using Entry = CompletionQueue::Entry;

bool is_readable(const CompletionQueue& queue) {
  pollfd watched{.fd = queue.fd(), .events = POLLIN, .revents = 0};
  return ::poll(&watched, 1, 0) == 1;
}

class Queued : public Pair {
 protected:
  /// Waiting polls both ends.
  static Entry next(const CompletionQueue& from) {
    Entry entry;
    must(from.wait(after(patience)));
    EXPECT_EQ(from.take({&entry, 1}), 1);
    return entry;
  }

  const CompletionQueue queue = must(CompletionQueue::create());
};

TEST(CompletionQueue, HasAPlaceForEachEndingUntilItIsTakenOrDropped) {
  EXPECT_THAT(CompletionQueue::create(0), FailsWith(Errc::invalid_argument));
  const CompletionQueue queue = must(CompletionQueue::create(2));
  const Completion first = must(queue.reserve(1));
  Completion dropped = must(queue.reserve(2));
  EXPECT_THAT(queue.reserve(3), FailsWith(Errc::try_again));
  dropped.reset();
  must(queue.reserve(3))(Result<std::uint64_t>(42U));
  first(Error(Errc::cancelled));
  first({});
  EXPECT_THAT(queue.reserve(4), FailsWith(Errc::try_again));

  std::array<Entry, 4> entries;
  ASSERT_EQ(queue.take(entries), 2);
  EXPECT_EQ(entries[0].context, 3);
  EXPECT_EQ(entries[0].kind, Entry::Kind::atomic);
  EXPECT_EQ(entries[0].value, 42);
  EXPECT_EQ(entries[1].context, 1);
  EXPECT_THAT(entries[1].status, FailsWith(Errc::cancelled));
  EXPECT_THAT(queue.reserve(4), Succeeds());
}

TEST(CompletionQueue, IsReadableExactlyWhileItHasEntries) {
  const CompletionQueue queue = must(CompletionQueue::create());
  Entry entry;
  for (int round = 0; round < 2; ++round) {
    must(queue.reserve(0)).fill({});
    must(queue.reserve(0)).fill({});
    for (int left = 2; left > 0; --left) {
      EXPECT_TRUE(is_readable(queue));
      EXPECT_THAT(queue.wait(Clock::now()), Succeeds());
      EXPECT_EQ(queue.take({&entry, 1}), 1);
    }
    EXPECT_FALSE(is_readable(queue));
    EXPECT_THAT(queue.wait(after(1ms)), FailsWith(Errc::timed_out));
  }
}

TEST_P(Queued, EveryKindOfCallbackBecomesAnEntry) {
  start();
  const CompletionQueue theirs = must(CompletionQueue::create());
  server->worker.on_session(theirs.handler(1));
  server->worker.on_message(inbox, theirs.handler(2));
  server->worker.on_call(echo, theirs.handler(3));
  connect();
  const Data request = pattern(100 * kib, 1);
  must(session.send(inbox, as_bytes("hello"), {must(queue.reserve(4))}));
  must(session.call(echo, request, must(queue.reserve(5))));

  const Entry up = next(theirs);
  EXPECT_EQ(std::tuple(up.kind, up.event, up.context),
            std::tuple(Entry::Kind::session, SessionEvent::up, 1U));
  const Entry message = next(theirs);
  EXPECT_EQ(std::tuple(message.kind, message.payload.text(), message.context, message.session),
            std::tuple(Entry::Kind::message, std::string_view("hello"), 2U, up.session));
  Entry call = next(theirs);
  EXPECT_EQ(std::tuple(call.kind, call.context), std::tuple(Entry::Kind::call, 3U));
  EXPECT_TRUE(same(call.payload.bytes(), request));

  const Entry sent = next(queue);
  EXPECT_EQ(std::tuple(sent.kind, sent.context), std::tuple(Entry::Kind::done, 4U));
  EXPECT_THAT(sent.status, Succeeds());
  must(call.responder.reply(as_bytes("answer")));
  const Entry reply = next(queue);
  EXPECT_EQ(std::tuple(reply.kind, reply.payload.text(), reply.context, reply.session),
            std::tuple(Entry::Kind::reply, std::string_view("answer"), 5U, session));
  must(session.call(echo + 1, {}, must(queue.reserve(6))));
  EXPECT_THAT(next(queue).status, FailsWith(Errc::unknown_handler));

  session.close();
  const Entry down = next(theirs);
  EXPECT_EQ(down.event, SessionEvent::down);
  EXPECT_FALSE(down.status);
}

TEST_P(Queued, ReceivesAndClaimsBringTheirEnvelope) {
  start_and_connect();
  must(server->latest.set_source(9));
  const Worker& worker = server->worker;
  const auto envelope_of = [](const Entry& entry) {
    return std::tuple(entry.kind, entry.session, entry.source, entry.tag, entry.value, entry.size);
  };
  const Data payload = pattern(100 * kib, 1);
  Data buffer(kib);
  must(worker.receive({.mask = 0}, buffer, must(queue.reserve(0))));
  must(session.send_tagged({5, payload, 6}));
  const Entry cut = next(queue);
  EXPECT_THAT(cut.status, FailsWith(Errc::truncated));
  EXPECT_EQ(envelope_of(cut),
            std::tuple(Entry::Kind::receive, server->latest, 9U, 5U, 6U, payload.size()));

  must(session.send_tagged({7, payload, 8}));
  must(worker.claim({7}, must(queue.reserve(0))));
  Entry claim = next(queue);
  EXPECT_EQ(envelope_of(claim),
            std::tuple(Entry::Kind::claim, server->latest, 9U, 7U, 8U, payload.size()));
  buffer.resize(claim.size);
  must(claim.claimed.receive(buffer, must(queue.reserve(0))));
  EXPECT_THAT(next(queue).status, Succeeds());
  EXPECT_TRUE(same(buffer, payload));

  worker.cancel(must(worker.claim({7}, must(queue.reserve(0)))));
  const Entry cancelled = next(queue);
  EXPECT_EQ(cancelled.kind, Entry::Kind::claim);
  EXPECT_THAT(cancelled.status, FailsWith(Errc::cancelled));

  // A claim that goes with its queue lets go of the sender.
  Ending sent;
  must(session.send_tagged({7, payload}, {sent.callback()}));
  {
    const CompletionQueue brief = must(CompletionQueue::create());
    must(worker.claim({7}, must(brief.reserve(0))));
    must(brief.wait(after(patience)));
  }
  EXPECT_THAT(wait(sent), Succeeds());
}

TEST_P(Queued, AnAtomicAndTheRevocationOfItsLeaseEndThere) {
  start_and_connect();
  const Region region = must(server->node.allocate(kib));
  region.bytes()[8] = std::byte{42};
  const PageList pages = must(PageList::create(std::array{PageRun{&region, 0, 8, 2}}));
  const Lease lease = must(pages.lease(std::array<PageIndex, 1>{1}, Rights::read_write));
  const Key key = lease.key();
  must(session.atomic({AtomicOp::add, &key, 0, 1}, must(queue.reserve(1))));
  const Entry added = next(queue);
  EXPECT_EQ(std::tuple(added.kind, added.value), std::tuple(Entry::Kind::atomic, 42U));
  must(lease.revoke(server->worker, must(queue.reserve(2))));
  const Entry revoked = next(queue);
  EXPECT_EQ(std::tuple(revoked.kind, revoked.context), std::tuple(Entry::Kind::done, 2U));
  must(session.atomic({AtomicOp::add, &key, 0, 1}, must(queue.reserve(3))));
  EXPECT_THAT(next(queue).status, FailsWith(Errc::bad_key));
}

TEST_P(Queued, MessagesThatNobodyTakesHoldTheirSenderBackAndNoneIsLost) {
  start_and_connect({{"receive-budget", "64K"}, {"queue-depth", "16"}, {"credits", "16"}});
  server->worker.on_message(inbox, queue.handler(0));
  std::uint64_t sent = 0;
  until([&] {
    while (session.send(inbox, bytes_of(sent))) {
      ++sent;
    }
    return server->counters().stalled_sessions == 1;
  });
  EXPECT_LT(sent, 10000);
  for (std::uint64_t number = 0; number < sent; ++number) {
    ASSERT_EQ(load<std::uint64_t>(next(queue).payload.bytes().data()), number);
  }
}

TEST_P(Queued, EventsThatNobodyTakesStopNewSessions) {
  start();
  const CompletionQueue small = must(CompletionQueue::create(1));
  server->worker.on_session(small.handler(0));
  std::vector<Session> sessions;
  const auto connect_another = [&] {
    const Session& added =
        sessions.emplace_back(must(client->worker.connect(server->node.address())));
    return added.flush_and_wait(after(patience));
  };
  must(connect_another());
  must(connect_another());
  EXPECT_THAT(connect_another(), FailsWith(Errc::rejected, "completion queue is full"));
  std::array<Entry, 4> entries;
  EXPECT_EQ(small.take(entries), 2);
  EXPECT_THAT(connect_another(), Succeeds());

  const SessionHandler handler = small.handler(0);
  for (const std::size_t expected : {2UL, 1UL}) {
    handler(sessions.front(), SessionEvent::writable);
    handler(sessions.front(), SessionEvent::writable);
    EXPECT_EQ(small.take(entries), expected);
  }
}

TEST_P(Queued, OneThatIsGoneFailsItsSendersAndDropsEndings) {
  start_and_connect();
  Ending call;
  {
    const CompletionQueue brief = must(CompletionQueue::create());
    server->worker.on_message(inbox, brief.handler(0));
    server->worker.on_call(echo, brief.handler(0));
    must(session.call(echo, {}, call.reply_handler()));
    must(brief.wait(after(patience)));
    must(session.flush({must(brief.reserve(0))}));
  }
  EXPECT_THAT(wait(call), FailsWith(Errc::no_reply));
  EXPECT_THAT(session.send_and_wait(inbox, {}, after(patience)), FailsWith(Errc::handler_threw));
}

TEST_P(Queued, ManyThreadsTakeEachEntryOnce) {
  constexpr std::uint64_t count = 4000;
  start_and_connect({{"backlog", "1000"}, {"queue-depth", "16"}});
  for (End* const end : {&*client, &*server}) {
    must(end->worker.detach());
    must(end->node.launch({}, Pinning::leave));
  }
  const CompletionQueue small = must(CompletionQueue::create(64));
  std::vector<std::atomic<int>> seen(count);
  std::atomic<std::uint64_t> taken = 0;
  const auto take_all = [&] {
    std::array<Entry, 8> entries;
    for (const Deadline limit = after(patience); taken < count && Clock::now() < limit;) {
      std::ignore = small.wait(after(10ms));
      for (const Entry& entry : std::span(entries).first(small.take(entries))) {
        EXPECT_TRUE(same(entry.payload.bytes(), bytes_of(entry.context)));
        ++seen.at(entry.context);
        ++taken;
      }
    }
  };
  {
    const std::array takers = {std::jthread(take_all), std::jthread(take_all)};
    std::uint64_t number = 0;
    poll_until({}, [&] {
      if (auto slot = small.reserve(number)) {
        must(session.call(echo, bytes_of(number), *std::move(slot)));
        ++number;
      }
      return number == count;
    });
  }
  EXPECT_TRUE(std::ranges::all_of(seen, [](const auto& times) { return times == 1; }));
}

INSTANTIATE_TEST_SUITE_P(On, Queued, testing::ValuesIn(one_of_each_driver()), name_of);

}  // namespace
}  // namespace railyard::test
