#include <railyard/status.hpp>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/json.hpp"
#include "common/output.hpp"
#include "tool/commands.hpp"

namespace railyard::apps {
namespace {

std::string as_is(const Json& value) { return value.text(); }
std::string as_size(const Json& value) { return format_size(value.number()); }
std::string as_list(const Json& value) {
  std::vector<std::string> items;
  for (const Json& item : value.items()) {
    items.push_back(item.text());
  }
  return join(items, ",");
}

struct Column {
  std::string_view heading;
  std::string_view field;
  std::string (*format)(const Json&) = as_is;
};

void print_section(const Json& list, const std::vector<Column>& columns) {
  Table table(1);
  for (const Column& column : columns) {
    table.front().emplace_back(column.heading);
  }
  for (const Json& item : list.items()) {
    auto& row = table.emplace_back();
    for (const Column& column : columns) {
      row.push_back(column.format(item[column.field]));
    }
  }
  if (table.size() > 1) {
    print_line();
    print_table(std::move(table));
  }
}

void print_tables(const Json& status) {
  print_table({{"name", status["name"].text()},
               {"address", status["address"].text()},
               {"incarnation", status["incarnation"].text()},
               {"huge pages", status["huge_pages"].text()},
               {"discoveries", status["discoveries"].text()},
               {"refused connections", status["refused_connections"].text()}});
  print_section(status["rails"], {{"RAIL", "nid"},
                                  {"DRIVER", "driver"},
                                  {"DEVICE", "device"},
                                  {"STATE", "state"},
                                  {"HEALTH", "health"},
                                  {"SENT", "tx_bytes", as_size},
                                  {"RECEIVED", "rx_bytes", as_size}});
  print_section(status["workers"], {{"WORKER", "index"},
                                    {"CPUS", "cpus", as_list},
                                    {"NUMA", "numa"},
                                    {"STATE", "state"},
                                    {"SESSIONS", "sessions"},
                                    {"LANES", "lanes"},
                                    {"SENT", "messages_sent"},
                                    {"RECEIVED", "messages_received"},
                                    {"UNHANDLED", "unhandled_messages"},
                                    {"EXCEPTIONS", "callback_exceptions"},
                                    {"MALFORMED", "protocol_errors"}});
  print_section(status["peers"], {{"PEER", "address"},
                                  {"NAME", "name"},
                                  {"INCARNATION", "incarnation"},
                                  {"SESSIONS", "sessions"}});
}

Status show_status(Arguments& arguments) {
  const Config& config = arguments.config();
  const auto text = query_status(config.is_set("name") ? config.get("name") : default_node_name);
  const auto status = text ? Json::parse(*text) : text.error();
  if (!status) {
    return status.error();
  }
  if (arguments.has("--json")) {
    print_line(status->dump());
  } else {
    print_tables(*status);
  }
  return {};
}

}  // namespace

Command status_command() {
  return {"status",
          "Show the rails, workers and peers of the local node --name (default: default)",
          {json_option},
          show_status};
}

}  // namespace railyard::apps
