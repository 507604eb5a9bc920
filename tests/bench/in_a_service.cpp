// For tools/compare: what an application sees that railyard-perf does not show. It prints JSON.
//
//   in_a_service CASE AMOUNT SETTING...
//
//   rings SECONDS   a thread sends through a launched worker, to that worker
//   bulk BYTES      a ping-pong, alone and while its worker puts to another peer
//   behind BYTES    a put of 4 KiB that follows a long one on the same session

#include <atomic>
#include <iostream>
#include <thread>
#include <vector>

#include <nlohmann/json.hpp>

#include <railyard/railyard.hpp>

#include "base/immovable.hpp"
#include "bench/timing.hpp"
#include "perf/histogram.hpp"

namespace railyard::bench {
namespace {

using Json = nlohmann::json;

constexpr HandlerId handler = 1;
constexpr std::array<std::byte, 8> payload{};
constexpr Duration patience = std::chrono::minutes(1);

/// Repeats `step` until it says true.
template <class Step>
void spin_until(const Step& step) {
  std::optional<Deadline> limit;
  for (std::uint16_t tries = 1; !step(); ++tries) {
    if (tries != 0) {  // the clock would cost more than a step
      continue;
    }
    if (!limit) {
      limit = after(patience);
    } else if (Clock::now() > *limit) {
      throw std::runtime_error("nothing arrives");
    }
  }
}

/// Times `round` for as long as `goes_on`, and at least once.
template <class Round, class Condition>
Json time_rounds(const Round& round, const Condition& goes_on) {
  perf::Histogram times;
  Deadline start = Clock::now();
  do {
    round();
    const Deadline end = Clock::now();
    times.record(static_cast<std::uint64_t>((end - std::exchange(start, end)).count()));
  } while (goes_on(start));
  return {{"p50", times.quantile(0.5)}, {"p99", times.quantile(0.99)}, {"max", times.max()}};
}

auto lasting(Duration time) {
  return [end = after(time)](Deadline now) { return now < end; };
}

Json rings(const Config& config, Duration time) {
  alignas(2 * cache_line) std::atomic<std::uint64_t> arrived = 0;
  Node node = must(Node::start(config));
  pin_to(0);
  must(node.launch([&](const Worker& worker) {
    pin_to(1);
    worker.on_message(handler, [&arrived](const Message&) {
      arrived.store(arrived.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    });
  }));
  const Session session = must(node.worker(0).connect(node.address()));
  must(session.flush_and_wait(after(patience)));

  alignas(2 * cache_line) std::uint64_t sent = 0;
  const auto send = [&] {
    spin_until([&] {
      const Status status = session.send(handler, payload);
      must(status.failed() ? status : Status());
      return status.has_value();
    });
    ++sent;
  };
  const auto round = [&] {
    send();
    spin_until([&] { return arrived.load(std::memory_order_acquire) == sent; });
  };
  time_rounds(round, lasting(time / 10));
  const Json latency = time_rounds(round, lasting(time));
  const double rate = rate_of(time, 1024, send);
  round();
  return {{"latency_ns", latency}, {"messages_per_s", rate}};
}

/// Two peers, polled in turn by one thread, since there may be only two cores.
class Peers : Immovable {
 public:
  explicit Peers(const Config& config)
      : echo(must(Node::start(config))),
        sink(must(Node::start(config))),
        thread_([this](const std::stop_token& stop) { serve(stop); }) {}

  Node echo;
  Node sink;

 private:
  void serve(const std::stop_token& stop) {
    pin_to(1);
    const Worker answering = must(echo.attach(Pinning::leave));
    const Worker receiving = must(sink.attach(Pinning::leave));
    answering.on_message(handler, [](const Message& ping) {
      std::ignore = ping.session().send(handler, ping.payload());
    });
    while (!stop.stop_requested()) {
      answering.poll();
      receiving.poll();
    }
  }

  std::jthread thread_;
};

Json bulk(const Config& config, std::size_t size) {
  bool answered = false;
  std::optional<Status> moved;
  Node node = must(Node::start(config));
  Peers peers(config);
  pin_to(0);
  const Worker worker = must(node.attach(Pinning::leave));
  worker.on_message(handler, [&answered](const Message&) { answered = true; });
  const Session talk = must(worker.connect(peers.echo.address()));
  const Session haul = must(worker.connect(peers.sink.address()));
  const Region source = must(node.allocate(size));
  const Region target = must(peers.sink.allocate(size));
  std::ranges::fill(source.bytes(), std::byte{1});
  const Key key = target.key();
  const Range all{.local = &source, .remote = &key, .size = size};
  must(haul.put_and_wait(all, after(patience)));  // The first touches every page.

  const auto round = [&] {
    must(talk.send(handler, payload));
    spin_until([&] { return worker.poll() != 0 && std::exchange(answered, false); });
  };
  round();
  const Json alone = time_rounds(round, lasting(std::chrono::milliseconds(100)));
  const Deadline start = Clock::now();
  must(haul.put(all, {.on_done = [&moved](const Status& status) { moved = status; },
                      .deadline = after(patience)}));
  const Json beside = time_rounds(round, [&moved](Deadline) { return !moved; });
  must(*moved);
  return {{"alone_ns", alone},
          {"beside_ns", beside},
          {"bytes_per_s", static_cast<double>(size) / in_seconds(Clock::now() - start)}};
}

Json behind(const Config& config, std::size_t size) {
  constexpr std::size_t small = 4 * kib;
  std::vector ours(size, std::byte{1});
  std::vector<std::byte> theirs(size + small);
  std::optional<Status> moved;
  Node node = must(Node::start(config));
  Peers peers(config);
  pin_to(0);
  const Worker worker = must(node.attach(Pinning::leave));
  const Session session = must(worker.connect(peers.sink.address()));
  const Region source = must(node.register_memory(ours));
  const Region target = must(peers.sink.register_memory(theirs));
  const Key key = target.key();
  const Range last{
      .local = &source, .remote = &key, .remote_offset = size, .size = std::min(small, size)};
  must(session.put_and_wait(last, after(patience)));  // The first waits for the session.

  const Deadline start = Clock::now();
  must(session.put({.local = &source, .remote = &key, .size = size},
                   {.on_done = [&moved](const Status& status) { moved = status; },
                    .deadline = after(patience)}));
  must(session.put_and_wait(last, after(patience)));
  const Duration small_time = Clock::now() - start;
  while (!moved) {
    worker.poll();
  }
  must(*moved);
  return {{"small_s", in_seconds(small_time)}, {"large_s", in_seconds(Clock::now() - start)}};
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard;
  const std::string_view name = argc < 3 ? "" : argv[1];
  if (name != "rings" && name != "bulk" && name != "behind") {
    throw std::runtime_error("usage: in_a_service rings|bulk|behind AMOUNT [SETTING...]");
  }
  const Config config = test::must(Config::from_arguments(argc - 2, argv + 2));
  if (name == "rings") {
    std::cout << bench::rings(config, bench::seconds_from(argv[2])) << '\n';
  } else {
    const auto measure = name == "bulk" ? bench::bulk : bench::behind;
    std::cout << measure(config, std::stoul(argv[2])) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
