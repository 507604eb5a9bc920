#include "base/text.hpp"
#include "common/output.hpp"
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

void print_section(const std::vector<Json>& items, const std::vector<Column>& columns) {
  if (!items.empty()) {
    print_line();
    print_columns(items, columns);
  }
}

void print_workers(const std::vector<Json>& workers) {
  print_section(workers, {{"WORKER", "index"},
                          {"CPUS", "cpus", as_list},
                          {"NUMA", "numa"},
                          {"STATE", "state"},
                          {"SESSIONS", "sessions"},
                          {"LANES", "lanes"},
                          {"SENT", "messages_sent"},
                          {"RECEIVED", "messages_received"}});
  print_section(workers, {{"WORKER", "index"},
                          {"FAILOVERS", "failovers"},
                          {"REPLAYED", "replayed_frames"},
                          {"DUPLICATES", "duplicate_frames"},
                          {"UNHANDLED", "unhandled_messages"},
                          {"EXCEPTIONS", "callback_exceptions"},
                          {"MALFORMED", "protocol_errors"}});
}

void print_gpu(const Json& gpu) {
  print_section({gpu}, {{"GPU", "name"},
                        {"PCI", "pci"},
                        {"STAGED", "staged_bytes", as_size},
                        {"SHARED", "shared_bytes", as_size}});
  print_section(gpu["rails"].items(), {{"ON RAIL", "nid"}, {"MAPPING", "mapping"}});
}

void print_peer(const Json& peer) {
  print_section({peer}, {{"PEER", "address"},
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
  print_table({{"name", status["name"].text()},
               {"address", status["address"].text()},
               {"incarnation", status["incarnation"].text()},
               {"huge pages", status["huge_pages"].text()},
               {"discoveries", status["discoveries"].text()},
               {"refused connections", status["refused_connections"].text()}});
  print_line();
  print_rails(status["rails"].items());
  for (const Json& gpu : status["gpus"].items()) {
    print_gpu(gpu);
  }
  print_workers(status["workers"].items());
  for (const Json& peer : status["peers"].items()) {
    print_peer(peer);
  }
}

Status show_status(Arguments& arguments) {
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
          "Show the rails, GPUs, workers and peers of the local node --name (default: default)",
          {json_option},
          show_status};
}

}  // namespace railyard::apps
