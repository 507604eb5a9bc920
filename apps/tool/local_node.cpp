#include "tool/local_node.hpp"

#include <railyard/status.hpp>

#include "base/units.hpp"
#include "common/output.hpp"

namespace railyard::apps {
namespace {

std::string as_numa(const Json& value) {
  return value.text().starts_with('-') ? "-" : value.text();
}

}  // namespace

std::string as_size(const Json& value) { return format_size(value.number()); }

std::string local_name(Arguments& arguments) {
  const Config& config = arguments.config();
  return config.is_set("name") ? config.get("name") : default_node_name;
}

Result<Json> local_status(Arguments& arguments) { return status_of_node(local_name(arguments)); }

Result<Json> status_of_node(const std::string& name) {
  const auto text = query_status(name);
  return text ? Json::parse(*text) : text.error();
}

Result<std::vector<Json>> change_local_rails(Arguments& arguments,
                                             const std::vector<RailChange>& changes) {
  if (!arguments.status()) {
    return arguments.status().error();
  }
  for (const RailChange& change : changes) {
    if (const Status changed = change_rails(local_name(arguments), change); !changed) {
      return changed.error();
    }
  }
  const auto status = local_status(arguments);
  return status ? Result<std::vector<Json>>((*status)["rails"].items()) : status.error();
}

void print_columns(const std::vector<Json>& items, const std::vector<Column>& columns) {
  Table table(1);
  for (const Column& column : columns) {
    table.front().emplace_back(column.heading);
  }
  for (const Json& item : items) {
    auto& row = table.emplace_back();
    for (const Column& column : columns) {
      const Json value = item[column.field];
      row.push_back(column.format != nullptr ? column.format(value) : value.text());
    }
  }
  print_table(std::move(table));
}

void print_rails(const std::vector<Json>& rails) {
  print_columns(rails, {{"RAIL", "nid"},
                        {"DRIVER", "driver"},
                        {"DEVICE", "device"},
                        {"STATE", "state"},
                        {"HEALTH", "health"},
                        {"PRIORITY", "priority"},
                        {"NUMA", "numa", as_numa},
                        {"SENT", "tx_bytes", as_size},
                        {"RECEIVED", "rx_bytes", as_size},
                        {"FAULT", "fault"}});
}

}  // namespace railyard::apps
