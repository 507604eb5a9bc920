// For tools/instructions: two nodes on one thread pass 8-byte messages, through functions that
// callgrind is told to count. Arguments: the two nodes' `--net`, and how many times slower the
// workers' clocks run.

#include <dlfcn.h>

#include <array>
#include <cstring>
#include <iostream>
#include <thread>

#include <railyard/railyard.h>
#include <railyard/railyard.hpp>

#include "support/must.hpp"

using namespace railyard;
using test::must;

namespace {

constexpr HandlerId handler = 1;
constexpr int warm_up = 64;
constexpr int singles = 256;
constexpr int bursts = 11;
constexpr std::array<std::byte, 8> payload{};
std::uint64_t slowdown = 1;

Node start(const char* net) {
  Config config;
  for (const auto& [name, value] : {std::pair("net", net),
                                    {"no-auth", "true"},
                                    {"peer-timeout", "10m"},
                                    {"connect-timeout", "5m"}}) {
    must(config.set(name, value));
  }
  return must(Node::start(config));
}

}  // namespace

extern "C" {
/// Replaces DPDK's. Under callgrind, messages are milliseconds apart, so each would start and fire
/// timers of its own. A worker that takes its cycle counter for faster sees them as a stream.
[[gnu::visibility("default")]] std::uint64_t rte_get_tsc_hz() {
  return slowdown * reinterpret_cast<std::uint64_t (*)()>(::dlsym(RTLD_NEXT, "rte_get_tsc_hz"))();
}
[[gnu::noinline]] bool counted_send(const Session& session) {
  return session.send(handler, payload).has_value();
}
[[gnu::noinline]] bool counted_c_send(ry_session* session) {
  return ry_send(session, handler, payload.data(), payload.size()) == RY_OK;
}
[[gnu::noinline]] bool counted_burst(const Session& session,
                                     std::span<const OutgoingMessage> burst) {
  return session.send_burst(burst).value_or(0) == burst.size();
}
[[gnu::noinline]] void on_work() { asm volatile(""); }
[[gnu::noinline]] void counted_poll(const Worker& worker) {
  if (worker.poll() != 0) {
    on_work();
  }
}
[[gnu::noinline]] void on_arrival(std::size_t& received) { ++received; }
[[gnu::noinline]] void end_of_sample() { asm volatile(""); }
}

int main(int argc, char** argv) try {
  if (argc != 4) {
    throw std::runtime_error("usage: one_message NET NET SLOWDOWN");
  }
  slowdown = std::stoull(argv[3]);
  Node client = start(argv[1]);
  Node server = start(argv[2]);
  const Worker sender = must(client.attach(Pinning::leave));
  const Worker receiver = must(server.attach(Pinning::leave));
  std::size_t received = 0;
  std::size_t sent = 0;
  receiver.on_message(handler, [&received](const Message&) { on_arrival(received); });
  const Session session = must(sender.connect(server.address()));
  const Deadline deadline = after(std::chrono::minutes(5));
  // Polls until all has arrived and been acknowledged.
  const auto settle = [&] {
    bool flushed = false;
    must(session.flush(
        {.on_done = [&flushed](const Status& status) { flushed = status.has_value(); }}));
    while (!flushed || received != sent) {
      if (sender.poll() + receiver.poll() == 0) {
        std::this_thread::yield();
      }
      if (Clock::now() > deadline) {
        throw std::runtime_error("the messages did not arrive");
      }
    }
  };
  for (int round = 0; round < warm_up; ++round) {
    sent += session.send(handler, payload).has_value() ? 1U : 0U;
  }
  settle();
  // The messages follow each other with no flush, so the samples include whatever is done only now
  // and then: signalled sends, acknowledgements and credits.
  for (int round = 0; round < singles; ++round) {
    sent += counted_send(session) ? 1U : 0U;
    end_of_sample();
    while (received != sent && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      for (const Worker* const worker : {&receiver, &sender}) {
        counted_poll(*worker);
        end_of_sample();
      }
    }
  }
  settle();
  // The two APIs are compared on one session, whose C handle is the same word as its C++ handle.
  ry_session* c_session = nullptr;
  std::memcpy(static_cast<void*>(&c_session), static_cast<const void*>(&session), sizeof session);
  for (int round = 0; round < singles; ++round) {
    sent += counted_c_send(c_session) ? 1U : 0U;
    end_of_sample();
    while (received != sent && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      receiver.poll();
      sender.poll();
    }
  }
  settle();
  const std::vector<OutgoingMessage> burst(32, {handler, payload});
  for (int round = 0; round < bursts; ++round) {
    sent += counted_burst(session, burst) ? burst.size() : 0U;
    end_of_sample();
    settle();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
