// The measurements of tools/path-bench that are made inside a process. Each prints JSON.
//
//   path_bench fill GID      fills the cache of that port, and ends
//   path_bench lookups GID   also looks up random destinations
//   path_bench scale         fills caches from generated answers

#include <malloc.h>

#include <random>

#include <fmt/core.h>

#include "base/access.hpp"
#include "config/settings.hpp"
#include "path_cache/cache.hpp"
#include "path_cache/sa_bytes.hpp"
#include "path_cache/updater.hpp"

namespace railyard::test {
namespace {

constexpr int rounds = 21;
constexpr std::size_t lookups_per_round = 100'000;

double nanoseconds_since(Deadline start) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

std::size_t heap_in_use() {
  const struct mallinfo2 heap = ::mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

double time_lookups(const PathCache& cache, const Gid& source, std::span<const PathRecord> paths) {
  std::mt19937 random;
  std::vector<Gid> destinations(lookups_per_round);
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    std::ranges::generate(destinations, [&] { return paths[random() % paths.size()].dgid; });
    const Deadline start = Clock::now();
    for (const Gid& destination : destinations) {
      std::ignore = cache.find(source, destination, 0xffff).value();
    }
    times.push_back(nanoseconds_since(start) / lookups_per_round);
  }
  return median(times);
}

void measure_port(const path_cache::CacheSettings& settings, const Gid& source, bool with_lookups) {
  const auto loop = EventLoop::create().value();
  const std::size_t heap_before = heap_in_use();
  path_cache::Cache cache(*loop, settings);
  const auto paths = Access::share<PathCache>(cache.directory());
  while (paths.find(source, source).try_again()) {
    loop->run_once(std::chrono::seconds(1));
  }
  std::ignore = paths.find(source, source).value();
  if (!with_lookups) {
    return;
  }
  const std::size_t bytes = heap_in_use() - heap_before;
  const std::vector<PathRecord> records = cache.control({}).value().ports.at(0).paths;
  const double least_used = time_lookups(paths, source, records);
  std::ignore = cache.control({.lookup = PathLookup::random, .with_records = false}).value();
  const double random = time_lookups(paths, source, records);
  // Any query that the lookups had caused would be sent now.
  for (const Deadline end = after(std::chrono::milliseconds(200)); Clock::now() < end;) {
    loop->run_once(std::chrono::milliseconds(50));
  }
  fmt::print(R"({{"paths": {}, "bytes": {}, "lookups": {}, "least_used_ns": {}, "random_ns": {}}})"
             "\n",
             records.size(), bytes, 2 * rounds * lookups_per_round, least_used, random);
}

/// From the SA's answer in memory to a table that can be read.
void measure_table(const path_cache::CacheSettings& settings, unsigned destinations,
                   unsigned each) {
  const std::vector<PathRecord> paths = paths_to_hosts(0, destinations, each);
  std::vector<double> times;
  std::size_t bytes = 0;
  for (int round = 0; round < rounds; ++round) {
    path_cache::Updater updater(settings, {.gid = host_gid(0), .active = true}, 0);
    const Buffer answer = table_answer(updater.poll({}).value().mad, paths);
    const std::size_t heap_before = heap_in_use();
    const Deadline start = Clock::now();
    updater.on_mad(answer, 0, {});
    times.push_back(nanoseconds_since(start));
    bytes = heap_in_use() - heap_before;
    if (!updater.contents().table || updater.contents().table->records().size() != paths.size()) {
      throw std::runtime_error("the table is incomplete");
    }
  }
  fmt::print(R"({{"destinations": {}, "paths": {}, "ns": {}, "bytes": {}}})"
             "\n",
             destinations, paths.size(), median(times), bytes);
}

int run_bench(std::span<const char* const> words) {
  const path_cache::CacheSettings settings = apply_settings({}).value().paths;
  const std::string_view mode = words.empty() ? "" : words[0];
  if (words.size() == 2 && (mode == "fill" || mode == "lookups")) {
    measure_port(settings, Gid::parse(words[1]).value(), mode == "lookups");
    return 0;
  }
  if (words.size() != 1 || mode != "scale") {
    fmt::print(stderr, "usage: path_bench fill GID | lookups GID | scale\n");
    return 2;
  }
  // Or only the large tables would pay for fresh pages in each round.
  ::mallopt(M_MMAP_THRESHOLD, 4096);
  for (const unsigned each : {1U, 4U}) {
    for (const unsigned destinations : {3000U, 6000U, 12'000U, 24'000U, 48'000U}) {
      measure_table(settings, destinations, each);
    }
  }
  return 0;
}

}  // namespace
}  // namespace railyard::test

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a failure ends it
  return railyard::test::run_bench({argv + 1, argv + argc});
}
