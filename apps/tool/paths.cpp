#include <algorithm>
#include <array>
#include <thread>
#include <tuple>

#include <railyard/paths.hpp>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/output.hpp"
#include "config/settings.hpp"
#include "path_cache/one_shot.hpp"
#include "tool/commands.hpp"
#include "tool/local_node.hpp"

namespace railyard::apps {
namespace {

enum class PathsAction : std::uint8_t { show, refresh, set };
constexpr auto paths_actions = std::to_array<std::string_view>({"show", "refresh", "set"});

constexpr Duration refresh_poll_interval = std::chrono::milliseconds(20);

constexpr std::string_view paths_details =
    R"(refresh and set wait for the new table, and then print the ports without their records.

Examples:
  railyard paths
  railyard paths --dgid fe80::2:c903:1:2345 --json
  railyard paths refresh
  railyard paths set --paths-per-dest 4 --path-lookup random
  railyard paths --device mlx5_0:1)";

PathCacheRequest read_path_request(Arguments& arguments, PathsAction action,
                                   const path_cache::CacheSettings& settings) {
  const Config& config = arguments.config();
  PathCacheRequest request{.refresh = action == PathsAction::refresh,
                           .with_records = action == PathsAction::show};
  const bool sets_limit = config.is_set("paths-per-dest");
  const bool sets_lookup = config.is_set("path-lookup");
  if (action == PathsAction::set) {
    if (sets_limit) {
      request.paths_per_dest = settings.paths_per_dest;
    }
    if (sets_lookup) {
      request.lookup = settings.lookup;
    }
    if (!sets_limit && !sets_lookup) {
      arguments.refuse("there is nothing to set; give --paths-per-dest or --path-lookup");
    }
  } else if ((sets_limit && config.origin("paths-per-dest").empty()) ||
             (sets_lookup && config.origin("path-lookup").empty())) {
    arguments.refuse("--paths-per-dest and --path-lookup change a node only with 'paths set'");
  }
  return request;
}

Result<PathCacheReport> ask_node(const std::string& name, const PathCacheRequest& request,
                                 Duration patience) {
  const Deadline deadline = after(patience);
  auto report = control_path_cache(name, request);
  while (report && (request.refresh || request.paths_per_dest)) {
    const auto busy = std::ranges::find_if(report->ports, &PathCacheReport::Port::refreshing);
    if (busy == report->ports.end()) {
      break;
    }
    if (Clock::now() >= deadline) {
      return fail(Errc::timed_out, "{} has no new table after {}, and keeps trying{}{}",
                  busy->device, format_duration(patience), busy->problem.empty() ? "" : ": ",
                  busy->problem);
    }
    std::this_thread::sleep_for(refresh_poll_interval);
    report = control_path_cache(name, {.with_records = false});
  }
  return report;
}

Json json_of_port(const PathCacheReport::Port& port) {
  return Json::object({{"device", port.device},
                       {"gid", port.gid.to_string()},
                       {"state", to_string(port.state)},
                       {"problem", port.problem},
                       {"borrowed", port.borrowed},
                       {"subscribed", port.subscribed},
                       {"refreshing", port.refreshing},
                       {"hits", port.hits},
                       {"misses", port.misses},
                       {"queries", port.queries},
                       {"table_queries", port.table_queries}});
}

/// Not through `Json`, which would take seconds and gigabytes for a large subnet.
std::string json_of_path(const PathRecord& path) {
  return fmt::format(
      R"({{"sgid":"{}","dgid":"{}","dlid":{},"slid":{},"sl":{},"mtu":{},"pkey":{},"rate":{},)"
      R"("lifetime":{},"preference":{},"qos_class":{},"traffic_class":{},"flow_label":{},)"
      R"("hop_limit":{}}})",
      path.sgid.to_string(), path.dgid.to_string(), path.dlid, path.slid, path.sl, path.mtu,
      path.pkey, path.rate, path.lifetime, path.preference, path.qos_class, path.traffic_class,
      path.flow_label, path.hop_limit);
}

void print_paths_as_json(const PathCacheReport& report, bool with_records) {
  std::vector<Json> ports;
  std::vector<std::string> paths;
  for (const PathCacheReport::Port& port : report.ports) {
    ports.push_back(json_of_port(port));
    std::ranges::transform(port.paths, std::back_inserter(paths), json_of_path);
  }
  print_line(fmt::format(R"({{"path_lookup":"{}","paths_per_dest":{},"ports":{}{}}})",
                         to_string(report.lookup), report.paths_per_dest, Json::array(ports).dump(),
                         with_records ? R"(,"paths":[)" + join(paths, ",") + "]" : ""));
}

void print_port_records(const PathCacheReport::Port& port) {
  Table table{{"FROM " + port.device + " TO", "DLID", "SLID", "SL", "MTU", "PKEY", "PREFERENCE"}};
  for (const PathRecord& path : port.paths) {
    table.push_back({path.dgid.to_string(), std::to_string(path.dlid), std::to_string(path.slid),
                     std::to_string(path.sl), std::to_string(path.mtu),
                     fmt::format("{:#06x}", path.pkey), std::to_string(path.preference)});
  }
  print_table(std::move(table));
  print_line();
}

/// The summary comes last, where a long list leaves it in view.
void print_paths(const PathCacheReport& report) {
  std::vector<Json> ports;
  for (const PathCacheReport::Port& port : report.ports) {
    ports.push_back(json_of_port(port));
    if (!port.paths.empty()) {
      print_port_records(port);
    }
  }
  print_table({{"paths-per-dest", std::to_string(report.paths_per_dest)},
               {"path-lookup", std::string(to_string(report.lookup))}});
  print_line();
  if (ports.empty()) {
    print_line(report.paths_per_dest == 0 ? "the cache is off"
                                          : "the node has needed no InfiniBand port's paths");
    return;
  }
  print_columns(ports, {{"PORT", "device"},
                        {"GID", "gid"},
                        {"STATE", "state"},
                        {"BORROWED", "borrowed"},
                        {"SUBSCRIBED", "subscribed"},
                        {"HITS", "hits"},
                        {"MISSES", "misses"},
                        {"QUERIES", "queries"},
                        {"TABLES", "table_queries"},
                        {"PROBLEM", "problem"}});
}

Result<PathCacheReport> get_paths(Arguments& arguments, PathsAction action) {
  const auto settings = apply_settings(arguments.config());
  if (!settings) {
    return settings.error();
  }
  const Duration patience =
      arguments.take("--timeout", parse_duration(arguments.text("--timeout")));
  if (!arguments.has("--device")) {
    const PathCacheRequest request = read_path_request(arguments, action, settings->paths);
    return arguments.status() ? ask_node(local_name(arguments), request, patience)
                              : arguments.status().error();
  }
  if (settings->paths.paths_per_dest == 0) {
    arguments.refuse("with --device, --paths-per-dest must be at least 1");
  }
  return arguments.status()
             ? path_cache::fetch_paths(arguments.text("--device"), settings->paths, patience)
             : arguments.status().error();
}

Status show_paths(Arguments& arguments) {
  const auto action =
      arguments.take("ACTION", parse_choice<PathsAction>(arguments.text("ACTION"), paths_actions));
  arguments.only_with("--device", action == PathsAction::show, "paths show");
  arguments.only_with("--dgid", action == PathsAction::show, "paths show");
  const bool filtered = arguments.has("--dgid");
  const Gid wanted =
      filtered ? arguments.take("--dgid", Gid::parse(arguments.text("--dgid"))) : Gid();
  auto report = get_paths(arguments, action);
  if (!report) {
    return report.error();
  }
  for (PathCacheReport::Port& port : report->ports) {
    std::erase_if(port.paths,
                  [&](const PathRecord& path) { return filtered && path.dgid != wanted; });
    std::ranges::sort(port.paths, {}, [](const PathRecord& path) {
      return std::tie(path.dgid, path.preference, path.slid, path.dlid);
    });
  }
  if (arguments.has("--json")) {
    print_paths_as_json(*report, action == PathsAction::show);
  } else {
    print_paths(*report);
  }
  return {};
}

}  // namespace

Command paths_command() {
  return {"paths",
          "Show or change the InfiniBand path cache of the local node --name (default: default)",
          {{"ACTION", "", "show, refresh or set", "show"},
           {"--device", "DEV", "Ask the subnet administrator instead, through mlx5_0 or mlx5_0:1"},
           {"--dgid", "GID", "Show only the paths to this destination"},
           {"--timeout", "TIME", "How long to wait for a table", "15s"},
           json_option},
          show_paths,
          paths_details};
}

}  // namespace railyard::apps
