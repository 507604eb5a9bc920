// What prepared lists, leases and atomics cost, between two nodes of one process.
//
//   leases SETTING...

#include <algorithm>
#include <numeric>
#include <random>

#include <fmt/core.h>

#include <railyard/railyard.hpp>

#include "bench/timing.hpp"

namespace railyard::bench {
namespace {

constexpr std::size_t layers = 40;
constexpr std::size_t blocks = 1000;  // in each layer, of which a request has half
constexpr std::size_t page_size = 4 * kib;
constexpr std::size_t pages = layers * blocks / 2;
constexpr HandlerId echo = 1;

/// A cache of ordinary memory, and one request's pages in it.
struct Cache {
  Cache(Node& node, unsigned seed) : memory(layers * blocks * page_size, std::byte{1}) {
    std::vector<PageIndex> drawn(blocks);
    std::iota(drawn.begin(), drawn.end(), 0);
    std::shuffle(drawn.begin(), drawn.end(), std::mt19937(seed));
    std::array<PageRun, layers> runs;
    for (std::size_t layer = 0; layer < layers; ++layer) {
      regions[layer] = must(node.register_memory(
          std::span(memory).subspan(layer * blocks * page_size, blocks * page_size)));
      runs[layer] = {&regions[layer], 0, page_size, blocks};
      for (const PageIndex block : std::span(drawn).first(blocks / 2)) {
        request.push_back(static_cast<PageIndex>(layer * blocks + block));
      }
    }
    list = must(PageList::create(runs));
  }

  [[nodiscard]] RemotePageList by_region_keys() const {
    std::array<Key, layers> keys;
    std::array<RemotePageRun, layers> runs;
    for (std::size_t layer = 0; layer < layers; ++layer) {
      keys[layer] = regions[layer].key();
      runs[layer] = {&keys[layer], 0, page_size, blocks};
    }
    return must(RemotePageList::create(runs));
  }

  std::vector<std::byte> memory;
  std::array<Region, layers> regions;
  PageList list;
  std::vector<PageIndex> request;
};

/// Collects times under names, and prints their medians.
class Times {
 public:
  template <class Step>
  void take(std::string_view name, const Step& step) {
    const Deadline start = Clock::now();
    step();
    const Duration time = Clock::now() - start;
    const auto row = std::ranges::find(rows_, name, &Row::name);
    (row != rows_.end() ? *row : rows_.emplace_back(name)).times.push_back(time);
  }
  void print() {
    for (Row& row : rows_) {
      std::ranges::sort(row.times);
      fmt::print("{:30}{:12.2f} us\n", row.name, in_seconds(row.times[row.times.size() / 2]) * 1e6);
    }
  }

 private:
  struct Row {
    std::string_view name;
    std::vector<Duration> times{};
  };

  std::vector<Row> rows_;
};

void run(const Config& config) {
  Node server = must(Node::start(config));
  Node client = must(Node::start(config));
  must(server.launch([](const Worker& worker) {
    pin_to(1);
    worker.on_call(echo, [](const Message& request, Responder responder) {
      must(responder.reply(request.payload()));
    });
  }));
  const Worker worker = must(client.attach(Pinning::leave));
  pin_to(0);
  const Session session = must(worker.connect(server.address()));
  const Cache ours(client, 1);
  const Cache theirs(server, 2);
  const RemotePageList whole = theirs.by_region_keys();
  const PagePairs plain{&ours.list, ours.request, &whole, theirs.request};
  std::vector<PageIndex> in_order(pages);
  std::iota(in_order.begin(), in_order.end(), 0);

  Times times;
  for (int round = 0; round < 15; ++round) {
    // The precondition keeps the first slice out of the call.
    times.take("submit 20,000 pages",
               [&] { must(session.put(plain, {.precondition = [] { return Status(); }})); });
    must(session.flush_and_wait());
    times.take("put by the regions' keys", [&] { must(session.put_and_wait(plain)); });
    times.take("get by the regions' keys", [&] { must(session.get_and_wait(plain)); });
    Lease lease;
    times.take("lease them",
               [&] { lease = must(theirs.list.lease(theirs.request, Rights::read_write)); });
    const Key key = lease.key();
    const RemotePageList lent =
        must(RemotePageList::create(std::array{RemotePageRun{&key, 0, page_size, pages}}));
    const PagePairs leased{&ours.list, ours.request, &lent, in_order};
    times.take("put by the lease", [&] { must(session.put_and_wait(leased)); });
    times.take("get by the lease", [&] { must(session.get_and_wait(leased)); });
    times.take("revoke it", [&] { must(lease.revoke_and_wait()); });
  }
  const Key key = theirs.regions.front().key();
  for (int round = 0; round < 20000; ++round) {
    times.take("call_and_wait, 8 bytes",
               [&] { must(session.call_and_wait(echo, key.encoded().first(8))); });
    times.take("atomic_and_wait",
               [&] { must(session.atomic_and_wait({AtomicOp::add, &key, 0, 1})); });
  }
  times.print();
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) {
  try {
    railyard::bench::run(railyard::test::must(railyard::Config::from_arguments(argc, argv)));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "leases: %s\n", error.what());
    return 1;
  }
}
