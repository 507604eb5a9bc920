// The rate of 8-byte sends over shared memory while CUDA's provider is loaded, against the rate
// without it, for a payload in each kind of host memory. It prints a Markdown table.
//
//   LD_LIBRARY_PATH=build-check/tests/rigs/cuda build-check/tests/gpudirect/host_send_bench
//   [ROUNDS]
//
// libcuda cannot be unloaded, but with its provider unregistered a send runs the same instructions
// as in a process that never loaded it. So short runs of the two take turns, and drift affects
// both.

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include <fmt/core.h>

#include <railyard/railyard.hpp>

#include "bench/process_pair.hpp"
#include "bench/timing.hpp"

namespace railyard::bench {
namespace {

constexpr HandlerId handler = 1;
constexpr std::size_t payload_size = 8;
/// A sender that polls too rarely runs out of credits, and its messages queue.
constexpr unsigned sends_per_poll = 32;
constexpr auto run_length = std::chrono::milliseconds(20);

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Bench {
 public:
  explicit Bench(const Config& config)
      : receiver_(must(Node::start(config))), sender_(must(Node::start(config))) {
    pin_to(0);
    must(receiver_.launch([](const Worker& worker) {
      pin_to(1);
      worker.on_message(handler,
                        [](const Message& message) { read_every_line(message.payload()); });
    }));
  }

  Node& sender() { return sender_; }

  /// `promise` is `on_host`, or nothing.
  void report(std::string_view place, unsigned rounds, Bytes payload, auto... promise) {
    std::vector<double> with;
    std::vector<double> without;
    std::vector<double> ratios;
    for (unsigned round = 0; round < rounds; ++round) {
      must(sender_.allocate_on("cuda:0", payload_size));
      with.push_back(rate(payload, promise...));
      must(unregister_device_provider("cuda", {}));
      without.push_back(rate(payload));
      ratios.push_back(with.back() / without.back());
    }
    std::cout << fmt::format("| {} | {:.1f} | {:.1f} | {:.2f} |\n", place, median(without) / 1e6,
                             median(with) / 1e6, median(ratios));
  }

 private:
  double rate(Bytes payload, auto... promise) {
    must(session_.flush_and_wait(after(std::chrono::minutes(1))));
    const auto send_some = [&] {
      for (unsigned count = 0; count < sends_per_poll;) {
        if (const Status sent = session_.send(handler, payload, promise...)) [[likely]] {
          ++count;
        } else {
          must(sent.try_again() ? Status() : sent);
          worker_.poll();
        }
      }
      worker_.poll();
    };
    return sends_per_poll * rate_of(run_length, 16, send_some);
  }

  Node receiver_;
  Node sender_;
  Worker worker_ = must(sender_.attach(Pinning::leave));
  Session session_ = must(worker_.connect(receiver_.address()));
};

void run(unsigned rounds) {
  const std::array<const char*, 8> arguments{
      "host_send_bench", "--no-auth", "--net", "shm", "--idle", "spin", "--listen", "127.0.0.1:0"};
  const std::array<std::byte, payload_size> on_stack{};
  const Bytes on_heap(static_cast<std::byte*>(::sbrk(line_size)), payload_size);
  const MutableBytes registered = map_memory(payload_size, MAP_PRIVATE);
  const Bytes mapped = map_memory(payload_size, MAP_PRIVATE);
  Bench bench(must(Config::from_arguments(static_cast<int>(arguments.size()), arguments.data())));
  const Region region = must(bench.sender().register_memory(registered));

  std::cout << "| Payload | Without CUDA, M/s | With CUDA, M/s | Ratio |\n"
               "| --- | --- | --- | --- |\n";
  bench.report("on the stack", rounds, on_stack);
  bench.report("on the brk heap", rounds, on_heap);
  bench.report("in a region", rounds, registered);
  bench.report("elsewhere, with `on_host`", rounds, mapped, on_host);
  bench.report("elsewhere", rounds, mapped);
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  railyard::bench::run(argc > 1 ? static_cast<unsigned>(std::max(std::stoi(argv[1]), 1)) : 31);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "host_send_bench: " << error.what() << '\n';
  return 1;
}
