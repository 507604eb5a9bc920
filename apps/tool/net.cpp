#include <algorithm>
#include <array>

#include "base/net_spec.hpp"
#include "base/text.hpp"
#include "common/output.hpp"
#include "tool/commands.hpp"
#include "tool/local_node.hpp"

namespace railyard::apps {
namespace {

enum class NetAction : std::uint8_t { add, del, set, show };
constexpr auto net_actions = std::to_array<std::string_view>({"add", "del", "set", "show"});

constexpr std::uint64_t full_health = 1000;

constexpr std::string_view net_details =
    R"(For add, RAILS is written as for --net. Otherwise it is a NID, a net, a device or NET(DEVICE).
Traffic carries on, and peers are told. Each action then prints the node's rails.

Examples:
  railyard net add 'tcp1(eth1)'
  railyard net del 10.1.0.5@tcp1              returns when its traffic has moved
  railyard net set tcp1 --priority 2          a standby, if the others have 0 or 1
  railyard net set 'tcp1(eth1;priority=2)'    the same, for one device
  railyard net set mlx5_0 --health 1000       trust a repaired rail at once
  railyard net show --name trainer)";

/// From the form `tcp1(eth1;priority=2)`.
Result<std::vector<RailChange>> priorities_in(std::string_view text) {
  const auto specs = parse_net_spec(text);
  if (!specs) {
    return specs.error();
  }
  std::vector<RailChange> changes;
  for (const RailSpec& spec : *specs) {
    // A priority that is left out parses as 0, so count the settings.
    if (!spec.settings.empty() || spec.lanes != 0 ||
        std::ranges::count(text, ';') != std::ssize(*specs)) {
      return fail(Errc::bad_config,
                  "give each device in {} a priority and nothing else; other settings need net del "
                  "and net add",
                  quote(text));
    }
    const std::string net = spec.net.to_string();
    changes.push_back({.kind = RailChange::Kind::set_priority,
                       .rails = spec.device.empty() ? net : fmt::format("{}({})", net, spec.device),
                       .value = spec.priority});
  }
  return changes;
}

std::vector<RailChange> read_settings(Arguments& arguments, const std::string& rails) {
  std::vector<RailChange> changes;
  const auto read = [&](std::string_view name, RailChange::Kind kind, std::uint64_t most) {
    if (arguments.has(name)) {
      changes.push_back({kind, rails, static_cast<unsigned>(arguments.number(name, 0, most))});
    }
  };
  read("--priority", RailChange::Kind::set_priority, UINT16_MAX);
  read("--health", RailChange::Kind::set_health, full_health);
  const bool inline_settings = rails.find(';') != std::string::npos;
  if (changes.empty() != inline_settings) {
    arguments.refuse(inline_settings
                         ? "RAILS has settings of its own; leave them out, or the options"
                         : "there is nothing to set; give --priority or --health");
  }
  return inline_settings ? arguments.take("RAILS", priorities_in(rails)) : changes;
}

std::vector<RailChange> read_net_changes(Arguments& arguments) {
  const auto action =
      arguments.take("ACTION", parse_choice<NetAction>(arguments.text("ACTION"), net_actions));
  arguments.only_with("--priority", action == NetAction::set, "net set");
  arguments.only_with("--health", action == NetAction::set, "net set");
  const std::string_view name = arguments.has("--net") ? "--net" : "RAILS";
  arguments.only_with(name, action != NetAction::show, "net add, del and set");
  if (action == NetAction::show) {
    return {};
  }
  const std::string& rails = arguments.text(name);
  if (arguments.all("RAILS").size() + arguments.all("--net").size() != 1 || rails.empty()) {
    arguments.refuse("name the rails once, as RAILS or with --net; see 'railyard net --help'");
  }
  if (action == NetAction::set) {
    return read_settings(arguments, rails);
  }
  if (action == NetAction::del) {
    return {{RailChange::Kind::remove, rails}};
  }
  arguments.take(name, parse_net_spec(rails));
  return {{RailChange::Kind::add, rails}};
}

Status change_nets(Arguments& arguments) {
  const auto rails = change_local_rails(arguments, read_net_changes(arguments));
  if (!rails) {
    return rails.error();
  }
  if (arguments.has("--json")) {
    print_line(Json::object({{"rails", Json::array(*rails)}}).dump());
  } else {
    print_rails(*rails);
  }
  return {};
}

}  // namespace

Command net_command() {
  return {
      "net",
      "Add, remove or change rails of the local node --name (default: default)",
      {{.names = "ACTION", .placeholder = "", .help = "add, del, set or show", .required = true},
       {"RAILS", "", "Which rails"},
       {"--net", "RAILS", "Another way to give RAILS"},
       {"--priority", "N", "For set: 0 to 65535; lower is preferred"},
       {"--health", "N", "For set: 0 to 1000; probes then raise it, as after a failure"},
       json_option},
      change_nets,
      net_details};
}

}  // namespace railyard::apps
