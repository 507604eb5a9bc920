#include "doctor/trial_node.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

#include <fmt/core.h>

#include <railyard/log.hpp>

#include "base/net_spec.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "doctor/eal_arguments.hpp"
#include "lcore/eal.hpp"
#include "lcore/lcore.hpp"

namespace railyard::doctor {
namespace {

/// What only one node of a host can have, and the file that has been read already.
constexpr auto settings_left_out =
    std::to_array<std::string_view>({"advertise", "config", "metrics", "share-paths"});

/// With free ports, and without what would take a DPDK port from its owner.
std::string trial_net(const std::string& given, std::vector<std::string>& warnings) {
  std::vector<std::string> kept;
  for (RailSpec& spec : parse_net_spec(given).value_or(std::vector<RailSpec>())) {
    if (spec.net.traits().on_eal_port) {
      warnings.push_back(fmt::format(
          "{} was not tried, since a DPDK port serves one process; try it with `railyard-perf "
          "--each-rail`",
          printable(spec.to_string())));
      continue;
    }
    if (const auto port = spec.settings.find("port"); port != spec.settings.end()) {
      port->second = "0";
    }
    kept.push_back(spec.to_string());
  }
  return kept.empty() ? "shm" : join(kept, ",");
}

Result<Config> trial_config(const Config& given, const TrialPlan& plan,
                            std::vector<std::string>& warnings) {
  Config config = given;
  for (const std::string_view name : settings_left_out) {
    config.unset(name);
  }
  std::map<std::string_view, std::string> values;
  values["name"] = fmt::format("doctor-{:08x}", random_value<std::uint32_t>());
  values["listen"] = Endpoint{Endpoint::parse(given.get("listen"), 0).value().host, 0}.to_string();
  values["connect-timeout"] =
      fmt::format("{}us", plan.connect_timeout / std::chrono::microseconds(1));
  if (given.is_set("net")) {
    values["net"] = trial_net(given.get("net"), warnings);
  }
  if (!plan.has_key) {
    config.unset("key-file");
    values["key"] =
        fmt::format("{:016x}{:016x}", random_value<std::uint64_t>(), random_value<std::uint64_t>());
  }
  for (const auto& [name, value] : values) {
    if (const Status set = config.set(name, value); !set) {
      return set.error();
    }
  }
  config.set_eal_arguments(harmless_eal_arguments(given.eal_arguments()));
  return config;
}

Status start_eal_without_trace(const Config& config) {
  // EAL makes a folder there even when it has nothing to put in it, and does without if it cannot.
  ::setenv("RUNTIME_DIRECTORY", "/dev/null", 1);
  return start_eal(config.eal_arguments());
}

}  // namespace

Result<Node> start_trial_node(const Config& config, const TrialPlan& plan,
                              std::vector<std::string>& warnings) {
  const bool quiet = !config.is_set("log-level");
  if (quiet) {
    set_log_sink([&warnings](LogLevel, std::string_view line) { warnings.emplace_back(line); });
  }
  const auto trial = trial_config(config, plan, warnings);
  const Status ready = trial ? start_eal_without_trace(*trial) : trial.error();
  auto node = ready ? Node::start(*trial) : ready.error();
  if (quiet) {
    set_log_sink([](LogLevel, std::string_view) {});
  }
  return node;
}

NodeStatus intended_workers(const Config& config, unsigned count) {
  NodeStatus status;
  const std::vector<std::string> eal = harmless_eal_arguments(config.eal_arguments());
  if (start_eal(eal)) {  // which repeats the outcome of the trial's attempt
    for (const Lcore& lcore :
         EalArguments(eal).chooses_lcores() ? eal_lcores() : free_lcores(count)) {
      NodeStatus::Worker& worker = status.workers.emplace_back();
      worker.cpus = lcore.cpus.list();
      worker.numa = lcore.numa_node;
    }
  }
  return status;
}

}  // namespace railyard::doctor
