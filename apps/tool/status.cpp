#include <algorithm>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/output.hpp"
#include "monitor/control_socket.hpp"
#include "tool/commands.hpp"
#include "tool/local_node.hpp"

namespace railyard::apps {
namespace {

std::string as_list(const Json& value) {
  std::vector<std::string> items;
  for (const Json& item : value.items()) {
    items.push_back(item.text());
  }
  return join(items, ",");
}

std::string as_percent(const Json& value) { return value.text() + "%"; }
std::string as_time(const Json& value) { return format_duration(Duration(value.number())); }

void print_section(const std::vector<Json>& items, const std::vector<Column>& columns) {
  if (!items.empty()) {
    print_line();
    print_columns(items, columns);
  }
}

void print_unless_empty(Table table) {
  if (table.size() > 1) {
    print_line();
    print_table(std::move(table));
  }
}

void print_workers(const std::vector<Json>& workers) {
  print_section(workers, {{"WORKER", "index"},
                          {"CPUS", "cpus", as_list},
                          {"NUMA", "numa"},
                          {"STATE", "state"},
                          {"SESSIONS", "sessions"},
                          {"LANES", "lanes"},
                          {"BUSY", "busy_percent", as_percent},
                          {"LONGEST POLL", "longest_poll_ns", as_time},
                          {"EXCEPTIONS", "callback_exceptions"},
                          {"OVER BUDGET", "stalled_sessions"}});
  Table budgets{{"IN USE BY", "SEND BUDGET", "RECEIVE BUDGET", "OPERATIONS"}};
  Table handlers{{"HANDLER", "KIND", "ON WORKER", "RUNS"}};
  for (const Json& worker : workers) {
    const auto share = [&](std::string_view used, std::string_view limit) {
      return fmt::format("{} of {}", as_size(worker[used]), as_size(worker[limit]));
    };
    const std::string index = worker["index"].text();
    budgets.push_back({"worker " + index, share("send_budget_bytes", "send_budget_limit_bytes"),
                       share("receive_budget_bytes", "receive_budget_limit_bytes"),
                       fmt::format("{} of {}", worker["pending_operations"].text(),
                                   worker["max_operations"].text())});
    for (const Json& handler : worker["handlers"].items()) {
      handlers.push_back(
          {handler["id"].text(), handler["kind"].text(), index, handler["runs"].text()});
    }
  }
  print_unless_empty(std::move(budgets));
  print_section(workers, {{"WAITING ON WORKER", "index"},
                          {"BACKLOG", "backlog_operations"},
                          {"UNANSWERED CALLS", "unanswered_calls"},
                          {"POSTED RECEIVES", "posted_receives"},
                          {"UNEXPECTED MESSAGES", "unexpected_messages"}});
  print_unless_empty(std::move(handlers));
}

/// A row for each rail, worker, peer and lane.
void print_counters(const Json& status, const std::string& heading,
                    const std::vector<Column>& columns) {
  struct Scope {
    std::string_view word;
    std::string_view key;
  };
  Table table{{heading}};
  for (const Column& column : columns) {
    table.front().emplace_back(column.heading);
  }
  for (const auto& [word, key] :
       {Scope{"rail", "nid"}, {"worker", "index"}, {"peer", "id"}, {"lane", "id"}}) {
    for (const Json& item : status[fmt::format("{}s", word)].items()) {
      auto& row = table.emplace_back(1, fmt::format("{} {}", word, item[key].text()));
      for (const Column& column : columns) {
        const Json value = item[column.field];
        const std::string text = column.format != nullptr ? column.format(value) : value.text();
        row.push_back(text == "null" ? "-" : text);
      }
    }
  }
  print_line();
  print_table(std::move(table));
}

void print_counters(const Json& status) {
  print_counters(status, "TRAFFIC OF",
                 {{"SENT", "tx_bytes", as_size},
                  {"RECEIVED", "rx_bytes", as_size},
                  {"MESSAGES OUT", "tx_messages"},
                  {"MESSAGES IN", "rx_messages"},
                  {"CREDIT STALLS", "credit_stalls"},
                  {"QUEUE STALLS", "queue_stalls"}});
  print_counters(status, "TROUBLE OF",
                 {{"FAILOVERS", "failovers"},
                  {"REPLAYED", "replayed_frames"},
                  {"DUPLICATE", "duplicate_frames"},
                  {"DAMAGED", "damaged_frames"},
                  {"REJECTED", "rejected_records"},
                  {"STRAY", "stray_frames"},
                  {"DRILL", "fault_drops"},
                  {"UNHANDLED", "unhandled_messages"},
                  {"REFUSED", "refused_requests"},
                  {"MALFORMED", "protocol_errors"},
                  {"BUDGET STALLS", "budget_stalls"}});
  std::vector<Json> ports = status["rails"].items();
  std::erase_if(ports, [](const Json& rail) { return rail["driver"].text() != "eth"; });
  print_section(ports, {{"PACKETS DROPPED BY", "nid"},
                        {"FOREIGN", "foreign_packets"},
                        {"DAMAGED", "damaged_packets"},
                        {"MISSED", "missed_packets"}});
}

void print_gpu(const Json& gpu) {
  print_section({gpu}, {{"GPU", "name"},
                        {"PCI", "pci"},
                        {"STAGED", "staged_bytes", as_size},
                        {"IPC", "ipc_bytes", as_size}});
  print_section(gpu["rails"].items(), {{"ON RAIL", "nid"}, {"MAPPING", "mapping"}});
}

void print_peer(const Json& peer) {
  print_section({peer}, {{"PEER", "id"},
                         {"ADDRESS", "address"},
                         {"NAME", "name"},
                         {"INCARNATION", "incarnation"},
                         {"SESSIONS", "sessions"}});
  print_section(peer["rails"].items(), {{"ITS RAIL", "nid"},
                                        {"DRIVER", "driver"},
                                        {"STATE", "state"},
                                        {"HEALTH", "health"},
                                        {"WHY NOT IN USE", "reason"}});
  print_section(peer["paths"].items(), {{"PATH FROM", "local_nid"},
                                        {"TO", "peer_nid"},
                                        {"STATE", "state"},
                                        {"HEALTH", "health"},
                                        {"LANES", "lanes"},
                                        {"WHY NOT ACTIVE", "reason"}});
}

void print_status(const Json& status) {
  const std::string metrics = status["metrics"].text();
  print_table({{"name", status["name"].text()},
               {"address", status["address"].text()},
               {"incarnation", status["incarnation"].text()},
               {"uptime", format_uptime(status["uptime_ns"].number())},
               {"metrics", metrics.empty() ? "off" : fmt::format("http://{}/metrics", metrics)},
               {"huge pages", status["huge_pages"].text()},
               {"discoveries", status["discoveries"].text()},
               {"refused connections", status["refused_connections"].text()},
               {"regions", fmt::format("{} ({})", status["regions_in_use"].text(),
                                       as_size(status["region_bytes"]))},
               {"leases", status["leases"].text()}});
  print_line();
  print_rails(status["rails"].items());
  for (const Json& gpu : status["gpus"].items()) {
    print_gpu(gpu);
  }
  print_workers(status["workers"].items());
  print_section(status["regions"].items(), {{"REGION", "id"},
                                            {"SIZE", "size", as_size},
                                            {"MEMORY", "memory"},
                                            {"RIGHTS", "rights"},
                                            {"KEYS", "keys"},
                                            {"LEASES", "leases"}});
  for (const Json& peer : status["peers"].items()) {
    print_peer(peer);
  }
  print_section(status["lanes"].items(), {{"LANE", "id"},
                                          {"WORKER", "worker"},
                                          {"PEER", "peer"},
                                          {"FROM", "local_nid"},
                                          {"TO", "peer_nid"},
                                          {"STATE", "state"},
                                          {"ENCRYPTED", "encrypted"}});
  print_counters(status);
}

/// Another user's node may say anything, so only numbers and printable text are taken from it.
Json summary_of(const LocalNode& node) {
  const Json status = Json::parse(node.status).value_or(Json::object({}));
  const bool answers = status["uptime_ns"].number() != 0;
  return Json::object({{"name", node.name},
                       {"user", node.user},
                       {"answers", answers},
                       {"address", answers ? printable(status["address"].text()) : std::string()},
                       {"uptime_ns", status["uptime_ns"].number()},
                       {"workers", std::uint64_t{status["workers"].items().size()}},
                       {"peers", std::uint64_t{status["peers"].items().size()}}});
}

std::string as_uptime(const Json& value) {
  return value.number() != 0 ? format_uptime(value.number()) : "no answer";
}

/// Lists the host's nodes, and says whether the default one is still to be shown.
bool list_nodes(bool as_json) {
  const std::vector<LocalNode> nodes = query_local_nodes();
  const bool has_default = std::ranges::count(nodes, default_node_name, &LocalNode::name) != 0;
  if (nodes.empty() || (has_default && (as_json || nodes.size() == 1))) {
    return true;
  }
  std::vector<Json> summaries;
  std::ranges::transform(nodes, std::back_inserter(summaries), summary_of);
  if (as_json) {
    print_line(Json::object({{"nodes", Json::array(summaries)}}).dump());
    return false;
  }
  print_columns(summaries, {{"NODE", "name"},
                            {"USER", "user"},
                            {"ADDRESS", "address"},
                            {"UPTIME", "uptime_ns", as_uptime},
                            {"WORKERS", "workers"},
                            {"PEERS", "peers"}});
  if (has_default) {
    print_line();
  }
  return has_default;
}

Status show_status(Arguments& arguments) {
  if (!arguments.config().is_set("name") && !list_nodes(arguments.has("--json"))) {
    return {};
  }
  const auto status = local_status(arguments);
  if (!status) {
    return status.error();
  }
  if (arguments.has("--json")) {
    print_line(status->dump());
  } else {
    print_status(*status);
  }
  return {};
}

}  // namespace

Command status_command() {
  return {"status",
          "Show the state and counters of the local node --name, or list this host's nodes",
          {json_option},
          show_status};
}

}  // namespace railyard::apps
