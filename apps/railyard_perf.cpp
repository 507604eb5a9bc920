// railyard-perf: measures latency, message rate and bandwidth between nodes.

#include <algorithm>
#include <array>
#include <cctype>

#include <railyard/railyard.hpp>

#include "base/nid.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "common/command_line.hpp"
#include "perf/hosts.hpp"
#include "perf/job.hpp"
#include "perf/own_peer.hpp"
#include "perf/pattern.hpp"
#include "perf/series.hpp"

namespace railyard::perf {
namespace {

using apps::Arguments;
using apps::parse_choice;

/// In the order of `Test`.
constexpr auto default_sizes = std::to_array<std::string_view>({"8", "8", "1M", "4K"});

/// In the order of `MemoryKind`.
constexpr auto memory_names = std::to_array<std::string_view>({"heap", "lib", "cuda:N"});

Result<Location> parse_memory(std::string_view text) {
  if (constexpr std::string_view cuda = "cuda:"; text.starts_with(cuda)) {
    const auto gpu = parse_number(text.substr(cuda.size()), 0, UINT16_MAX);
    if (!gpu) {
      return gpu.error();
    }
    return Location{MemoryKind::cuda, static_cast<std::uint32_t>(*gpu)};
  }
  const auto kind = parse_choice<MemoryKind>(text, memory_names);
  return kind ? Result<Location>(Location{*kind}) : kind.error();
}

Limit read_limit(Arguments& arguments) {
  if (arguments.has("--iters")) {
    if (arguments.has("--seconds")) {
      arguments.refuse("--seconds and --iters exclude each other; give one");
    }
    return {.messages = arguments.number("--iters", 1, Limit().messages / 2)};
  }
  const std::string& text = arguments.text("--seconds");
  const bool bare = !text.empty() && std::isdigit(static_cast<unsigned char>(text.back())) != 0;
  const Duration time = arguments.take("--seconds", parse_duration(bare ? text + "s" : text));
  if (time == Duration::zero()) {
    arguments.refuse("--seconds must be more than 0");
  }
  return {.time = time};
}

/// One for each size.
std::vector<Request> read_requests(Arguments& arguments) {
  const auto count = [&](std::string_view name, std::uint32_t most) {
    return static_cast<std::uint32_t>(arguments.number(name, 1, most));
  };
  const auto test = arguments.take("TEST", parse_choice<Test>(arguments.text("TEST"), test_names));
  arguments.only_with("--pages", test == Test::pages, "the test pages");
  Plan plan{.test = test,
            .op = arguments.take("--op", parse_choice<Op>(arguments.text("--op"), op_names)),
            .verify = arguments.has("--verify"),
            .bidirectional = arguments.has("--bidirectional"),
            .pages = test == Test::pages ? count("--pages", max_pages) : 1,
            .depth = count("--depth", max_depth),
            .burst = count("--burst", max_burst)};
  const std::string_view peer_memory = arguments.has("--peer-mem") ? "--peer-mem" : "--mem";
  Request request{
      .peer = arguments.text("PEER"),
      .peer_worker = arguments.peer_worker(),
      .plan = plan,
      .limit = read_limit(arguments),
      .memory = arguments.take("--mem", parse_memory(arguments.text("--mem"))),
      .peer_memory = arguments.take(peer_memory, parse_memory(arguments.text(peer_memory)))};

  std::vector<Request> requests;
  const std::string_view sizes = arguments.has("--size")
                                     ? arguments.text("--size")
                                     : default_sizes.at(static_cast<std::size_t>(test));
  for (const std::string_view size : split(sizes, ',')) {
    plan.size = arguments.take("--size", parse_size(size));
    if (const Status checked = plan.check(); checked) {
      request.plan = plan.fitted();
      requests.push_back(request);
    } else {
      arguments.refuse(std::string(checked.error().detail()));
    }
  }
  return requests;
}

std::vector<RailPair> read_pairs(Arguments& arguments) {
  std::vector<RailPair> pairs;
  if (!arguments.has("--pairs")) {
    return pairs;
  }
  for (const std::string_view pair : split(arguments.text("--pairs"), ',')) {
    const auto ends = split(pair, '=');
    if (ends.size() != 2) {
      arguments.refuse(
          fmt::format("--pairs: {} is no pair; write LOCAL_NID=PEER_NID", quote(pair)));
      break;
    }
    const auto nid = [&](std::string_view text) {
      return arguments.take("--pairs", Nid::parse(text)).to_string();
    };
    pairs.push_back({nid(ends.front()), nid(ends.back())});
  }
  return pairs;
}

Thresholds read_thresholds(Arguments& arguments) {
  Thresholds thresholds;
  if (arguments.has("--min-bandwidth")) {
    std::string_view rate = arguments.text("--min-bandwidth");
    rate.remove_suffix(rate.ends_with("/s") ? 2 : 0);
    thresholds.min_bandwidth = arguments.take("--min-bandwidth", parse_size(rate));
  }
  if (arguments.has("--max-p99")) {
    thresholds.max_p99 = arguments.take("--max-p99", parse_duration(arguments.text("--max-p99")));
  }
  arguments.only_with("--max-p99", arguments.text("TEST") == "lat", "the test lat");
  return thresholds;
}

/// Messages that queue for credits leave packed together, which would flatter a test of one message
/// per call. With almost no queue, the sender waits instead.
Config config_for(const std::vector<Request>& requests, Config config) {
  const bool singly = std::ranges::all_of(requests, [](const Request& request) {
    return request.plan.plain_sends() && request.plan.burst == 1;
  });
  if (singly && !config.is_set("queue-depth")) {
    std::ignore = config.set("queue-depth", "4");
  }
  return config;
}

Status run_pattern(Arguments& arguments, const std::vector<Request>& requests,
                   const Report& report) {
  const auto pattern = arguments.take(
      "--pattern", parse_choice<Pattern>(arguments.text("--pattern"), pattern_names));
  for (const char* const name : {"PEER", "--bidirectional", "--each-rail"}) {
    if (arguments.has(name)) {
      arguments.refuse(fmt::format("{} and --pattern exclude each other; give one", name));
    }
  }
  if (arguments.has("--hosts") == arguments.has("--rendezvous")) {
    arguments.refuse("--pattern needs either --hosts, or a launcher and --rendezvous");
  }
  const Duration wait =
      arguments.take("--join-timeout", parse_duration(arguments.text("--join-timeout")));
  if (!arguments.status()) {
    return arguments.status();
  }
  const auto run_tests = [&](const Worker& worker, std::span<const std::string> hosts) {
    return measure_pattern(worker, pattern, hosts, requests, report);
  };
  if (arguments.has("--hosts")) {
    const auto hosts = read_hosts(arguments.text("--hosts"));
    auto node = hosts ? Node::start(arguments.config()) : hosts.error();
    const auto worker = node ? node->attach() : node.error();
    return worker ? run_tests(*worker, *hosts) : worker.error();
  }
  const auto place = Endpoint::parse(arguments.text("--rendezvous"), default_rendezvous_port);
  if (!place || place->port == 0) {
    return fail(Errc::bad_config, "--rendezvous: {}",
                place ? "the ranks cannot guess a port; give one" : place.error().detail());
  }
  const auto job = Job::from_environment(*place, wait);
  return job ? run_job(*job, config_for(requests, arguments.config()), run_tests) : job.error();
}

Status run_pair(Arguments& arguments, std::vector<Request> requests,
                const std::vector<RailPair>& named_pairs, const Report& report) {
  OwnPeer own_peer;
  const bool alone = !arguments.has("PEER");
  const auto peer = alone ? own_peer.start(arguments.config()) : arguments.text("PEER");
  if (!peer) {
    return peer.error();
  }
  auto node = Node::start(config_for(requests, arguments.config()));
  if (!node) {
    return node.error();
  }
  for (Request& request : requests) {
    request.peer = *peer;
    if (alone && !request.peer_worker) {
      // If EAL arguments choose lcores, both processes have the same, and this one uses the first.
      request.peer_worker = node->worker_count() - 1;
    }
  }
  const bool every_pair = arguments.has("--each-rail") && !arguments.has("--pairs");
  const auto pairs = every_pair ? find_pairs(*node, *peer) : named_pairs;
  return pairs ? measure_series(*node, requests, *pairs, report) : pairs.error();
}

Status run(Arguments& arguments) {
  const std::vector<Request> requests = read_requests(arguments);
  const Report report(read_thresholds(arguments), arguments.has("--json"));
  const std::vector<RailPair> pairs = read_pairs(arguments);
  const bool many = arguments.has("--pattern");
  arguments.only_with("--pairs", arguments.has("--each-rail"), "--each-rail");
  arguments.only_with("--hosts", many, "--pattern");
  arguments.only_with("--rendezvous", many, "--pattern");
  arguments.only_with("--join-timeout", arguments.has("--rendezvous"), "--rendezvous");
  if (!arguments.status()) {
    return arguments.status();
  }
  return many ? run_pattern(arguments, requests, report)
              : run_pair(arguments, requests, pairs, report);
}

}  // namespace
}  // namespace railyard::perf

int main(int argc, char** argv) {
  using namespace railyard;
  const apps::Command command{
      .name = "",
      .help = "",
      .options =
          {{.names = "TEST", .placeholder = "", .help = "lat, rate, bw or pages", .required = true},
           {"PEER", "", "A railyardd (default: a second process on this host)"},
           {"--op", "OP", "send, call, put or get", "send"},
           {"--size", "LIST", "As in 8,4K,1M (default: 8; for bw 1M; for pages 4K)"},
           {"--seconds", "S", "How long to measure each size; Ctrl-C ends it early", "1"},
           {"--iters", "N", "How many operations to measure, instead"},
           {"--burst", "N", "Messages per call, for sends of up to 8 KiB", "1"},
           {"--depth", "N", "Operations in flight; lowered to hold them within 128 MiB", "32"},
           {"--pages", "N", "Scattered pages of --size in each operation of pages", "64"},
           {"--mem", "KIND", "heap (ordinary), lib (library-allocated) or cuda:N (a GPU's)",
            "heap"},
           {"--peer-mem", "KIND", "The same for the peer (default: as --mem)"},
           apps::peer_worker_option,
           {"--bidirectional", "", "The peer does the same at the same time"},
           {"--verify", "", "Number and fill each payload, and check it at the other end"},
           {"--each-rail", "", "A row for each pair of rails, alone and with no fallback"},
           {"--pairs", "LIST", "For --each-rail: only these, each as LOCAL_NID=PEER_NID"},
           {"--pattern", "NAME", "all-to-all or many-to-one: a row for each pair of hosts"},
           {"--hosts", "FILE", "For --pattern: a railyardd on each line"},
           {"--rendezvous", "ADDR[:PORT]", "For --pattern under mpirun or srun: rank 0's address"},
           {"--join-timeout", "TIME", "How long the ranks wait for each other", "1m"},
           {"--min-bandwidth", "RATE", "Fail if a row moves fewer bytes a second, as in 5G"},
           {"--max-p99", "TIME", "Fail if a row's 99th percentile is longer, as in 20us"},
           apps::json_option},
      .run = perf::run};
  return apps::run_program("railyard-perf",
                           "Measures latency, message rate and bandwidth between nodes.",
                           {&command, 1}, argc, argv);
}
