// Launched workers, fed by application threads. These also run under ThreadSanitizer.

#include <atomic>
#include <barrier>
#include <cstring>
#include <thread>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

constexpr unsigned thread_count = 4;

template <class Body>
void on_threads(const Body& body) {
  std::barrier together(thread_count);
  std::vector<std::jthread> threads;
  threads.reserve(thread_count);
  for (unsigned index = 0; index < thread_count; ++index) {
    threads.emplace_back([&, index] {
      together.arrive_and_wait();
      body(index);
    });
  }
}

void serve_echo(const Worker& worker) {
  worker.on_call(echo, [](const Message& request, Responder responder) {
    std::ignore = responder.reply(request.payload());
  });
}

class Threads : public testing::TestWithParam<Nets> {
 protected:
  static Node launch(const std::string& net, Overrides overrides = {},
                     const Function<void(const Worker&)>& setup = serve_echo) {
    overrides["net"] = net;
    Node node = must(Node::start(config_with(overrides)));
    must(node.launch(setup));
    return node;
  }
};

TEST_P(Threads, EachThreadsMessagesKeepTheirOrder) {
  constexpr unsigned each = 3000;
  std::array<unsigned, thread_count> next{};
  std::atomic<unsigned> in_order = 0;
  Node server = launch(GetParam().server, {}, [&](const Worker& worker) {
    worker.on_message(inbox, [&](const Message& message) {
      std::array<unsigned, 2> numbers{};
      std::memcpy(numbers.data(), message.payload().data(), sizeof numbers);
      in_order += next.at(numbers[0])++ == numbers[1] ? 1 : 0;
    });
  });
  Node client = launch(GetParam().client, {{"queue-depth", "64"}});
  const Session session = must(client.worker(0).connect(server.address()));
  on_threads([&](unsigned thread) {
    for (std::array numbers = {thread, 0U}; numbers[1] < each;) {
      const Status sent = session.send(inbox, std::as_bytes(std::span(numbers)));
      ASSERT_FALSE(sent.failed());
      numbers[1] += sent ? 1U : 0U;
      if (!sent) {
        std::this_thread::yield();
      }
    }
  });
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(in_order, thread_count * each);
}

TEST_P(Threads, ManyWorkersAskingAtOnceCauseOnePing) {
  Node server = launch(GetParam().server, {{"workers", "2"}});
  Node client = launch(GetParam().client, {{"workers", std::to_string(thread_count)}});
  on_threads([&](unsigned thread) {
    const Session session = must(client.worker(thread).connect(server.address()));
    for (const std::size_t size : {8UL, 5000UL, 300 * kib}) {
      const Data request = pattern(size, thread);
      EXPECT_TRUE(
          same(must(session.call_and_wait(echo, request, after(patience))).bytes(), request));
    }
  });
  EXPECT_EQ(must(client.status()).discoveries, 1);
}

TEST_P(Threads, SleepingWorkersAreWoken) {
  Node server = launch(GetParam().server);
  Node client = launch(GetParam().client);
  const Session session = must(client.worker(0).connect(server.address()));
  for (int round = 0; round < 3; ++round) {
    poll_until({}, [&] {
      return must(server.status()).workers[0].state == "sleeping" &&
             must(client.status()).workers[0].state == "sleeping";
    });
    EXPECT_THAT(session.call_and_wait(echo, {}, after(patience)), Succeeds());
  }
}

TEST_P(Threads, EveryAcceptedOperationEndsOnceThoughTheNodeShutsDownUnderIt) {
  Node server = launch(GetParam().server);
  Node client = launch(GetParam().client);
  const Session session = must(client.worker(0).connect(server.address()));
  std::atomic<unsigned> accepted = 0;
  std::atomic<unsigned> ended = 0;
  on_threads([&](unsigned thread) {
    if (thread == 0) {
      poll_until({}, [&] { return ended > 500; });
      std::ignore = client.shutdown(Clock::now());
      return;
    }
    for (const Deadline limit = after(patience); Clock::now() < limit; std::this_thread::yield()) {
      const auto id = session.call(echo, as_bytes("x"), [&](const auto&) { ++ended; });
      if (id.failed()) {
        return;
      }
      accepted += id ? 1 : 0;
      session.cancel(thread == 1 ? id.value_or(OperationId::none) : OperationId::none);
    }
  });
  EXPECT_EQ(ended, accepted);
}

TEST_P(Threads, RevocationRacesWithPutsAndAlwaysWins) {
  Node server = launch(GetParam().server);
  Node client = launch(GetParam().client);
  const Session session = must(client.worker(0).connect(server.address()));
  Data source(64 * kib, std::byte{1});
  const Region local = must(client.register_memory(source));
  const Region remote = must(server.allocate(source.size()));
  for (int round = 0; round < 10; ++round) {
    const Key key = must(remote.issue_key(0, source.size(), Rights::write));
    const Range range{&local, 0, &key, 0, source.size()};
    must(session.put_and_wait(range));
    std::jthread putter([&] {
      for (const Deadline limit = after(patience); session.put_and_wait(range, limit);) {
      }
    });
    must(remote.revoke_and_wait(key));
    std::ranges::fill(remote.bytes(), std::byte{});
    putter.join();
    ASSERT_EQ(std::ranges::count(remote.bytes(), std::byte{}), source.size());
  }
}

TEST_P(Threads, AWorkerWhoseThreadHasEndedIsDrainedByShutdown) {
  std::atomic<unsigned> received = 0;
  Node server = launch(GetParam().server, {}, [&](const Worker& worker) {
    worker.on_message(inbox, [&](const Message&) { ++received; });
  });
  Node client = must(Node::start(config_with({{"net", GetParam().client}})));
  std::jthread([&] {
    const Session session = must(must(client.attach()).connect(server.address()));
    must(session.send(inbox, {}));
  }).join();
  EXPECT_THAT(client.shutdown(after(patience)), Succeeds());
  EXPECT_EQ(received, 1);
}

INSTANTIATE_TEST_SUITE_P(On, Threads, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
