#include <railyard/coroutine.hpp>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

static_assert(detail::may_dangle<const Session&> && detail::may_dangle<std::string&&> &&
              detail::may_dangle<Message>);
static_assert(!detail::may_dangle<Session> && !detail::may_dangle<const Region*>);

Future<Payload> ask_twice(Session session, HandlerId handler) {
  const Payload first = (co_await async_call(session, handler, as_bytes("again"))).value();
  co_return co_await async_call(session, handler, first.bytes());
}

Future<int> count_answers(Session session, int calls) {
  int answers = 0;
  for (int call = 0; call < calls; ++call) {
    Future<Payload> one = ask_twice(session, echo);
    Future<Payload> other = ask_twice(session, echo);
    answers += (co_await other).value().text() == "again" ? 1 : 0;
    answers += (co_await one).value().text() == "again" ? 1 : 0;
  }
  co_return answers;
}

Future<void> move_pages(Worker worker, Session session, Range there, Range back) {
  (co_await async_put(session, there, no_deadline, Notification{inbox, {}})).value();
  (co_await async_sleep(worker, after(1ms))).value();
  (co_await async_get(session, back)).value();
  co_return co_await async_flush(session);
}

Future<std::uint64_t> add_and_revoke(Session session, Worker owner, const Lease* lease) {
  const Key key = lease->key();
  (co_await async_atomic(session, {AtomicOp::add, &key, 0, 5})).value();
  const std::uint64_t old = (co_await async_atomic(session, {AtomicOp::add, &key, 0, 1})).value();
  Future<void> revoked =
      async<void>([&](Completion on_done) { return lease->revoke(owner, std::move(on_done)); });
  (co_await revoked).value();
  co_return old;
}

Future<void> throw_later(Session session) {
  std::ignore = co_await async_flush(session);
  throw std::logic_error("thrown");
}

/// Another library's kind of task, whose owner may destroy it while it waits.
struct OwnedTask {
  struct promise_type {  // NOLINT(readability-identifier-naming)
    OwnedTask get_return_object() {
      return {std::coroutine_handle<promise_type>::from_promise(*this)};
    }
    static std::suspend_never initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void return_void() {}
    static void unhandled_exception() { std::terminate(); }
  };
  std::coroutine_handle<> frame;
};

// NOLINTNEXTLINE(readability-static-accessed-through-instance): the compiler calls the promise
OwnedTask await_call(Future<Payload>* call, bool* resumed) {
  std::ignore = co_await *call;
  *resumed = true;
}

class Coroutines : public Pair {
 protected:
  template <class T>
  Result<T> result_of(Future<T> future) {
    until([&] { return future.ready(); });
    return future.take();
  }
};

TEST_P(Coroutines, AwaitOperationsAndEachOther) {
  start_and_connect();
  EXPECT_EQ(must(result_of(count_answers(session, 3))), 6);
  Data ours = pattern(2 * kib, 1);
  const Region local = must(client->node.register_memory(ours));
  const Region remote = must(server->node.allocate(kib));
  const Key key = remote.key();
  must(result_of(
      move_pages(client->worker, session, {&local, 0, &key, 0, kib}, {&local, kib, &key, 0, kib})));
  EXPECT_TRUE(same(Bytes(ours).last(kib), pattern(kib, 1)));
  EXPECT_EQ(server->received.size(), 1);
}

TEST_P(Coroutines, AwaitTaggedMessagesAtomicsAndRevocations) {
  start_and_connect();
  const Data payload = pattern(100 * kib, 1);
  Data buffer(payload.size());
  Future<void> sent = async_send_tagged(session, {1, payload, 2});
  const Envelope envelope = must(result_of(async_receive(server->worker, {1}, buffer)));
  EXPECT_EQ(std::tuple(envelope.session, envelope.data), std::tuple(server->latest, 2U));
  EXPECT_TRUE(same(buffer, payload));
  EXPECT_THAT(result_of(std::move(sent)), Succeeds());
  EXPECT_THAT(result_of(async_receive(server->worker, {1}, buffer, Clock::now())),
              FailsWith(Errc::timed_out));

  const Region region = must(server->node.allocate(kib));
  const PageList pages = must(PageList::create(std::array{PageRun{&region, 0, kib}}));
  const Lease lease = must(pages.lease(std::array<PageIndex, 1>{0}, Rights::read_write));
  EXPECT_EQ(must(result_of(add_and_revoke(session, server->worker, &lease))), 5);
  EXPECT_THAT(result_of(add_and_revoke(session, server->worker, &lease)), FailsWith(Errc::bad_key));
}

TEST_P(Coroutines, GetErrorsRefusalsAndExceptions) {
  start_and_connect();
  EXPECT_THAT(result_of(ask_twice(session, 99)), FailsWith(Errc::unknown_handler));
  EXPECT_THAT(ask_twice({}, echo).take(), FailsWith(Errc::invalid_argument));
  EXPECT_THROW(std::ignore = result_of(throw_later(session)), std::logic_error);
  EXPECT_THAT(async<void>([](Promise<void> /*dropped*/) { return Status(); }).take(),
              FailsWith(Errc::cancelled));
}

TEST_P(Coroutines, MayLoseTheirArgumentsTheirFutureOrTheirFrame) {
  start_and_connect();
  Data message = pattern(mib, 1);
  std::ignore = async_send(session, inbox, message);
  Future<Payload> call = async_call(session, echo, message);
  std::ranges::fill(message, std::byte{});
  bool resumed = false;
  await_call(&call, &resumed).frame.destroy();
  EXPECT_THAT(call.take(), FailsWith(Errc::try_again));
  EXPECT_TRUE(same(must(result_of(std::move(call))).bytes(), pattern(mib, 1)));
  EXPECT_FALSE(resumed);
  ASSERT_EQ(server->received.size(), 1);
  EXPECT_TRUE(same(server->received.front(), pattern(mib, 1)));
}

TEST_P(Coroutines, RaceWithALaunchedWorker) {
  start_and_connect();
  for (End* const end : {&*client, &*server}) {
    must(end->worker.detach());
    must(end->node.launch({}, Pinning::leave));
  }
  for (int round = 0; round < 100; ++round) {
    Future<int> answers = count_answers(session, 2);
    poll_until({}, [&] { return answers.ready(); });
    ASSERT_EQ(must(answers.take()), 4);
  }
}

INSTANTIATE_TEST_SUITE_P(On, Coroutines, testing::ValuesIn(one_of_each_driver()), name_of);

}  // namespace
}  // namespace railyard::test
