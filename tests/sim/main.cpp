// Runs seeds of the simulator. tests/sim/README.md is its manual.

#include <getopt.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/units.hpp"
#include "sim/director.hpp"

namespace railyard::sim {
namespace {

constexpr std::string_view usage = R"(usage: sim --seeds FIRST..LAST | --seed N [OPTION...]
  --trace         print all that happens
  --fingerprints  print a hash of each seed's run
  --coverage      fail if any count in the summary is zero
  --keep-going    do not stop at the first seed that fails
)";

struct Request {
  std::uint64_t first = 1;
  std::uint64_t last = 1;
  bool keeps_going = false;
  bool trace = false;
  bool fingerprints = false;
  bool needs_coverage = false;
};

std::atomic<std::uint64_t> current_seed;  // NOLINT(*-non-const-global-variables)

/// A sanitizer's handler is left in place.
void name_the_seed_of_a_crash() {
  const auto on_crash = [](int number) {
    std::array<char, 64> text{};
    const char* const end =
        fmt::format_to(text.data(), "seed {} FAILED: it crashed\n", current_seed.load());
    std::ignore = ::write(STDOUT_FILENO, text.data(), static_cast<std::size_t>(end - text.data()));
    std::signal(number, SIG_DFL);
    std::raise(number);
  };
  for (const int number : {SIGABRT, SIGSEGV, SIGFPE}) {
    if (struct sigaction old{};
        ::sigaction(number, nullptr, &old) == 0 && old.sa_handler == SIG_DFL) {
      std::signal(number, on_crash);
    }
  }
}

/// False if something was never seen.
bool report(const Coverage& coverage) {
  for (std::size_t index = 0; index < Coverage::names.size(); ++index) {
    fmt::print("{:>20} {:<12}{}", Coverage::names[index], coverage.counts[index],
               index % 3 == 2 ? "\n" : "");
  }
  return std::ranges::count(coverage.counts, 0) == 0;
}

int simulate(const Request& request) {
  Equipment equipment;
  name_the_seed_of_a_crash();
  Coverage coverage;
  unsigned failures = 0;
  std::uint64_t seeds = 0;
  const Deadline start = Clock::now();
  for (; seeds <= request.last - request.first && (failures == 0 || request.keeps_going); ++seeds) {
    const std::uint64_t seed = request.first + seeds;
    current_seed = seed;
    World world(seed, request.trace, coverage);
    Director director(world, equipment);
    const bool clean = director.play();
    if (request.fingerprints) {
      fmt::print("seed {} has fingerprint {:016x}\n", seed, world.fingerprint());
    }
    if (world.broken()) {
      ++failures;
      fmt::print("seed {} FAILED: {}\n", seed, *world.broken());
      std::fflush(stdout);
    }
    if (!clean) {
      std::_Exit(1);  // What has leaked points into this run.
    }
  }
  const std::chrono::duration<double> time = Clock::now() - start;
  const bool covered = report(coverage);
  fmt::print("{} seeds, {} failed, {:.0f} seeds a second\n", seeds, failures,
             static_cast<double>(seeds) / time.count());
  if (request.needs_coverage && !covered) {
    fmt::print("FAILED: a count is zero, so these seeds prove too little\n");
    return 1;
  }
  return failures == 0 ? 0 : 1;
}

std::optional<Request> parse(int count, char** arguments) {
  constexpr auto options = std::to_array<option>({{"seed", required_argument, nullptr, 's'},
                                                  {"seeds", required_argument, nullptr, 's'},
                                                  {"trace", no_argument, nullptr, 't'},
                                                  {"fingerprints", no_argument, nullptr, 'f'},
                                                  {"coverage", no_argument, nullptr, 'c'},
                                                  {"keep-going", no_argument, nullptr, 'k'},
                                                  {}});
  std::map<int, std::string_view> given;
  for (int key = 0; (key = ::getopt_long(count, arguments, "", options.data(), nullptr)) != -1;) {
    given[key] = optarg != nullptr ? optarg : "";
  }
  const std::string_view range = given['s'];
  const std::size_t dots = range.find("..");
  const auto first = parse_number(range.substr(0, dots), 0, INT64_MAX);
  const auto last = dots == std::string_view::npos
                        ? first
                        : parse_number(range.substr(dots + 2), first.value_or(0), INT64_MAX);
  if (!first || !last || given.contains('?') || optind != count) {
    return std::nullopt;
  }
  return Request{*first,
                 *last,
                 given.contains('k'),
                 given.contains('t'),
                 given.contains('f'),
                 given.contains('c')};
}

int run_program(int count, char** arguments) {
  const auto request = parse(count, arguments);
  if (!request) {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  return simulate(*request);
}

}  // namespace
}  // namespace railyard::sim

int main(int count, char** arguments) {
  try {
    return railyard::sim::run_program(count, arguments);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sim: %s\n", error.what());
    return 2;
  }
}
