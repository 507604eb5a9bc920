// What the ways to drive a worker cost. Both nodes are in this process.
//
// usage: workers [NET]

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include <railyard/coroutine.hpp>
#include <railyard/railyard.hpp>

#include "bench/timing.hpp"

namespace railyard::bench {
namespace {

using namespace std::chrono_literals;

constexpr HandlerId echo = 1;
constexpr auto time_for_a_rate = 200ms;

Node start(const char* net, const char* setting = "idle", const std::string& value = "adaptive") {
  Config config;
  must(config.set("key", "a key for the benchmark alone"));
  must(config.set("net", net));
  must(config.set(setting, value));
  Node node = must(Node::start(config));
  node.worker(0).on_call(echo, [](const Message& request, Responder responder) {
    must(responder.reply(request.payload()));
  });
  return node;
}

double cpu_seconds(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

/// The share of a core that a server's worker takes, and the median round trip.
void trickle(const char* net, const char* idle, Duration gap, Duration time) {
  Node server = start(net, "idle", idle);
  Node client = start(net, "idle", "spin");
  clockid_t clock{};
  must(server.launch([&](const Worker&) { ::pthread_getcpuclockid(::pthread_self(), &clock); }));
  const Session session = must(must(client.attach(Pinning::leave)).connect(server.address()));
  must(session.flush_and_wait());
  std::vector<Duration> trips;
  const double before = cpu_seconds(clock);
  const Deadline began = Clock::now();
  for (Deadline next = began; Clock::now() < began + time; next += gap) {
    std::this_thread::sleep_until(next);
    const Deadline sent = Clock::now();
    must(session.call_and_wait(echo, as_bytes("8 bytes.")));
    trips.push_back(Clock::now() - sent);
  }
  const double seconds = in_seconds(Clock::now() - began);
  const double share = (cpu_seconds(clock) - before) / seconds;
  std::ranges::sort(trips);
  std::printf("%s, %.0f calls/s: %.1f%% of a core, round trip %.1f us\n", idle,
              static_cast<double>(trips.size()) / seconds, 100 * share,
              1e6 * in_seconds(trips[trips.size() / 2]));
}

Future<Payload> await_call(const Session* session) {
  co_return co_await async_call(*session, echo, as_bytes("8 bytes."));
}

/// One thread polls both ends, so these are costs in CPU time.
void styles(const char* net) {
  Node server = start(net);
  Node client = start(net);
  const Worker theirs = must(server.attach(Pinning::leave));
  const Worker ours = must(client.attach(Pinning::leave));
  const Session session = must(ours.connect(server.address()));
  must(session.flush_and_wait());
  const auto report = [](const char* what, const auto& step) {
    std::printf("%s: %.0f ns\n", what, 1e9 / rate_of(time_for_a_rate, 100, step));
  };
  const auto poll_until = [&](const auto& done) {
    while (!done()) {
      theirs.poll();
      ours.poll();
    }
  };
  report("call with a callback", [&] {
    bool done = false;
    must(session.call(echo, as_bytes("8 bytes."), [&](const Result<Message>&) { done = true; }));
    poll_until([&] { return done; });
  });
  const CompletionQueue queue = must(CompletionQueue::create());
  CompletionQueue::Entry entry;
  report("call through a queue", [&] {
    must(session.call(echo, as_bytes("8 bytes."), must(queue.reserve(0))));
    poll_until([&] { return queue.take({&entry, 1}) == 1; });
  });
  report("call in a coroutine", [&] {
    const Future<Payload> reply = await_call(&session);
    poll_until([&] { return reply.ready(); });
  });
  report("empty poll, attached", [&] { ours.poll(); });
  must(ours.detach());
  report("empty poll, detached", [&] { ours.poll(); });
  report("attach and detach", [&] {
    must(ours.attach());
    must(ours.detach());
  });
}

/// How long after a peer has started a session that waits for it is up.
void late_peer(const char* net) {
  const std::string address = start(net).address();
  Node client = start(net);
  must(client.launch());
  Duration longest{};
  for (int round = 0; round < 8; ++round) {
    const Session session = must(client.worker(0).connect(address, {.retry_until = after(5s)}));
    std::this_thread::sleep_for(300ms + round * 13ms);
    Node server = start(net, "listen", address);
    must(server.launch());
    const Deadline started = Clock::now();
    must(session.flush_and_wait());
    longest = std::max(longest, Clock::now() - started);
  }
  std::printf("up after a late peer, the longest of 8: %.0f ms\n", 1e3 * in_seconds(longest));
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard::bench;
  using namespace std::chrono_literals;
  const char* const net = argc > 1 ? argv[1] : "shm";
  trickle(net, "adaptive", 40ms, 2s);
  for (const char* const idle : {"spin", "adaptive"}) {
    trickle(net, idle, 500us, 300ms);
    trickle(net, idle, 0us, 300ms);
  }
  styles(net);
  late_peer(net);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "workers: %s\n", error.what());
  return 1;
}
