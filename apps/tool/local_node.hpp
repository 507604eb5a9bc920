#pragma once

// What the commands share that talk to a running node of this host.

#include <string>
#include <vector>

#include <railyard/rails.hpp>

#include "common/command_line.hpp"
#include "common/json.hpp"

namespace railyard::apps {

/// `--name`, or railyardd's default.
std::string local_name(Arguments& arguments);
/// Of the node that has that name.
Result<Json> local_status(Arguments& arguments);
Result<Json> status_of_node(const std::string& name);
/// Makes the changes in turn, and returns the node's rails as they then are.
Result<std::vector<Json>> change_local_rails(Arguments& arguments,
                                             const std::vector<RailChange>& changes);

struct Column {
  std::string_view heading;
  std::string_view field;
  std::string (*format)(const Json&) = nullptr;
};

/// A format for a count of bytes.
std::string as_size(const Json& value);

void print_columns(const std::vector<Json>& items, const std::vector<Column>& columns);
void print_rails(const std::vector<Json>& rails);

}  // namespace railyard::apps
