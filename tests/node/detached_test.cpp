// Workers that pass from thread to thread. These also run under ThreadSanitizer.

#include <poll.h>
#include <sched.h>
#include <sys/wait.h>

#include <atomic>
#include <future>
#include <thread>

#include "base/codec.hpp"
#include "lcore/cpu_set.hpp"
#include "lcore/eal.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

class Detached : public Pair {
 protected:
  static constexpr unsigned pool_size = 4;

  static void in_a_pool(const std::function<void(unsigned)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(pool_size);
    for (unsigned index = 0; index < pool_size; ++index) {
      threads.emplace_back(body, index);
    }
  }
  static auto elsewhere(const auto& body) { return std::async(std::launch::async, body).get(); }
  [[nodiscard]] bool client_is_readable(Duration wait) const {
    pollfd watched{.fd = client->worker.fd(), .events = POLLIN, .revents = 0};
    return ::poll(&watched, 1, static_cast<int>(wait / 1ms)) == 1;
  }
};

TEST_P(Detached, OneThreadAtATimeHasTheWorker) {
  start_and_connect();
  const Worker& worker = client->worker;
  EXPECT_TRUE(worker.attached());
  EXPECT_THAT(worker.attach(), Succeeds());
  EXPECT_THAT(elsewhere([&] { return worker.attach(); }), FailsWith(Errc::try_again));
  EXPECT_THAT(elsewhere([&] { return worker.detach(); }), FailsWith(Errc::invalid_argument));
  Status in_callback;
  must(worker.post([&] { in_callback = worker.detach(); }));
  worker.poll();
  EXPECT_THAT(in_callback, FailsWith(Errc::invalid_argument, "outside callbacks"));

  must(worker.detach());
  EXPECT_FALSE(worker.attached());
  EXPECT_THAT(elsewhere([&] { return worker.attach(); }), Succeeds());  // The thread ends with it.
  EXPECT_EQ(must(client->node.attach(Pinning::leave)).index(), worker.index());
  must(worker.detach());
  must(client->node.launch());
  EXPECT_THAT(worker.attach(), FailsWith(Errc::in_use));
  EXPECT_THAT(session.flush_and_wait(after(patience)), Succeeds());
}

TEST_P(Detached, AThreadKeepsItsOrderWhetherOrNotItHasTheWorker) {
  constexpr std::uint32_t count = 2000;
  start_and_connect({{"backlog", "100000"}, {"queue-depth", "64"}});
  // Neither has a lock, so the race detector checks that each thread sees the last one's writes.
  std::array<std::uint32_t, pool_size> next{};
  std::uint32_t ended = 0;
  std::atomic<bool> done = false;
  server->worker.on_message(0, [&](const Message& message) {
    const auto [thread, number] = load<std::array<std::uint32_t, 2>>(message.payload().data());
    EXPECT_EQ(number, next.at(thread)++);
  });
  must(client->worker.detach());
  must(server->worker.detach());
  in_a_pool([&](unsigned thread) {
    for (std::uint32_t number = 0; number < count; ++number) {
      const bool holds = number % 100 > 90 && client->worker.attach();
      const std::array<std::uint32_t, 2> message = {thread, number};
      must(session.send(0, bytes_of(message)));
      if (holds) {
        must(client->worker.detach());
      }
      if (number % 300 == 0) {
        client->worker.poll();
        server->worker.poll();
      }
    }
    must(session.flush({[&](const Status& status) {
      EXPECT_THAT(status, Succeeds());
      done = ++ended == pool_size;
    }}));
    until([&] { return done.load(); });
  });
  EXPECT_THAT(next, testing::Each(count));
}

TEST_P(Detached, BlockingCallsTakeTurnsAtIt) {
  start_and_connect();
  must(client->worker.detach());
  must(server->worker.detach());
  must(server->node.launch({}, Pinning::leave));
  in_a_pool([&](unsigned thread) {
    for (unsigned call = 0; call < 100; ++call) {
      const Data request = pattern(call % 10 == 0 ? 40 * kib : 8, thread * 100 + call);
      const Deadline deadline = call % 2 == 0 ? no_deadline : after(patience);
      EXPECT_TRUE(same(must(session.call_and_wait(echo, request, deadline)).bytes(), request));
    }
  });
}

TEST_P(Detached, ABlockingCallTakesOverWhenItIsDetached) {
  start_and_connect();
  auto flushed = std::async(std::launch::async, [&] { return session.flush_and_wait(); });
  EXPECT_EQ(flushed.wait_for(20ms), std::future_status::timeout);
  must(client->worker.detach());
  poll_until({&*server}, [&] { return flushed.wait_for(0s) == std::future_status::ready; });
  EXPECT_THAT(flushed.get(), Succeeds());
}

TEST_P(Detached, AWorkerThatWasNeverAttachedCanBePolled) {
  start();
  const Node node = must(Node::start(config_with({{"net", GetParam().client}})));
  const Worker worker = node.worker(0);
  Ending ending;
  const Session its_own = must(worker.connect(server->node.address()));
  must(its_own.call(echo, as_bytes("hello"), ending.reply_handler()));
  poll_until({&*server}, [&] { return worker.poll() == 0 && ending.status; });
  EXPECT_EQ(as_text(ending.reply), "hello");
  EXPECT_FALSE(worker.attached());
}

TEST_P(Detached, ItsDescriptorTellsOfWhatOtherThreadsHaveDone) {
  start();
  const Worker& worker = client->worker;
  must(worker.detach());
  // The slow path may have mail for the worker at any time, but not for ever.
  const auto settle = [&] {
    alone_until([&] { return worker.prepare_wait() && !client_is_readable(0s); });
  };
  settle();
  Ending timer;
  elsewhere([&] {
    must(worker.attach());
    worker.poll();
    must(worker.start_timer(after(10ms), timer.callback()));
    must(worker.detach());
  });
  while (!timer.status) {
    ASSERT_TRUE(client_is_readable(patience));
    while (worker.poll() != 0 || !worker.prepare_wait()) {
    }
  }
  settle();
}

TEST_P(Detached, NobodySleepsThroughACallbackThatAnotherThreadRan) {
  start();
  must(client->worker.detach());
  client->worker.poll();
  elsewhere([&] { return client->worker.poll(); });
  const Deadline deadline = after(patience);
  client->worker.poll_or_sleep(deadline);
  EXPECT_LT(Clock::now(), deadline);
}

TEST_P(Detached, AThreadThatWantsItWakesTheOneThatSleepsWithIt) {
  start();
  must(client->worker.detach());
  std::atomic<bool> had_it = false;
  const std::jthread sleeper([&] {
    while (!had_it) {
      client->worker.poll_or_sleep();
    }
  });
  poll_until({}, [&] { return client->counters().state == "sleeping"; });
  poll_until({}, [&] { return client->worker.attach().has_value(); });
  had_it = true;
}

TEST_P(Detached, ShutdownEndsEveryOperationWhoeverPolls) {
  start_and_connect();
  must(client->worker.detach());
  std::atomic<unsigned> accepted = 0;
  std::atomic<unsigned> ended = 0;
  std::jthread pool([&] {
    in_a_pool([&](unsigned) {
      for (Result<OperationId> sent; !sent.failed(); client->worker.poll()) {
        sent = session.call(echo, {}, [&](const Result<Message>&) { ++ended; });
        accepted += sent ? 1 : 0;
        std::this_thread::yield();
      }
    });
  });
  poll_until({&*server}, [&] { return ended > 100; });
  std::ignore = client->node.shutdown(Clock::now());
  pool.join();
  // A thread that was starved with the worker in its hands has left it to the next poll.
  alone_until(
      [&] { return client->worker.attach().error_or(Errc::in_use).code() == Errc::shut_down; });
  EXPECT_EQ(ended, accepted);
}

TEST_P(Detached, TheThreadThatKeptItThroughAShutdownStopsIt) {
  start();
  Ending timer;
  must(client->worker.start_timer(no_deadline, timer.callback()));
  EXPECT_THAT(elsewhere([&] { return client->node.shutdown(Clock::now()); }),
              FailsWith(Errc::timed_out, "not being polled"));
  must(client->worker.detach());
  EXPECT_THAT(timer.status, testing::Optional(FailsWith(Errc::shut_down)));
}

TEST_P(Detached, AForkedChildCannotTakeIt) {
  start();
  must(client->worker.detach());
  must(client->worker.post([] {}));
  const pid_t child = ::fork();
  if (child == 0) {
    ::_exit(client->worker.poll() == 0 && client->worker.attach().failed() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_NE(client->worker.poll(), 0);
}

TEST(Unpinned, LaunchedWorkersAndTheirCallerKeepEveryCpu) {
  const CpuSet before = CpuSet::of_this_thread();
  Node node = must(Node::start(config_with({{"net", "shm"}, {"workers", "2"}})));
  std::vector<std::vector<unsigned>> allowed;
  must(node.launch([&](const Worker&) { allowed.push_back(CpuSet::of_this_thread().list()); },
                   Pinning::leave));
  EXPECT_THAT(allowed, testing::ElementsAre(library_cpus().list(), library_cpus().list()));
  EXPECT_EQ(CpuSet::of_this_thread().list(), before.list());
}

INSTANTIATE_TEST_SUITE_P(On, Detached, testing::ValuesIn(one_of_each_driver()), name_of);

}  // namespace
}  // namespace railyard::test
