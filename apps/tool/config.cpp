#include <array>

#include <yaml-cpp/yaml.h>

#include "base/text.hpp"
#include "common/output.hpp"
#include "config/settings.hpp"
#include "tool/commands.hpp"
#include "tool/local_node.hpp"

namespace railyard::apps {
namespace {

enum class ConfigAction : std::uint8_t { export_running, check };
constexpr auto config_actions = std::to_array<std::string_view>({"export", "check"});

constexpr std::string_view config_details =
    R"(export prints the settings of a running node, with the changes made to its rails since it started.
check prints those that the options, the environment and --config give, and starts nothing.

Examples:
  railyard config export > node.yaml          railyardd --config node.yaml starts an equal node
  railyard config check --config node.yaml)";

/// Without the defaults, some of which depend on the program.
Result<std::string> checked_yaml(const Config& config) {
  if (const auto settings = apply_settings(config); !settings) {
    return settings.error();
  }
  YAML::Node root = YAML::Load(config.to_yaml());
  for (const Setting& setting : Config::settings()) {
    if (!config.is_set(setting.name)) {
      root.remove(std::string(setting.name));
    }
  }
  return YAML::Dump(root);
}

/// Also of the settings that only a newer node has.
std::string json_from_yaml(const std::string& yaml) {
  const YAML::Node root = YAML::Load(yaml);
  std::vector<Json::Field> fields;
  for (const auto& entry : root) {
    std::vector<Json> items;
    for (const YAML::Node& item : entry.second) {
      items.emplace_back(item.Scalar());
    }
    fields.emplace_back(entry.first.Scalar(),
                        entry.second.IsScalar() ? Json(entry.second.Scalar()) : Json::array(items));
  }
  return Json::object(fields).dump();
}

Status print_config(Arguments& arguments) {
  const auto action = parse_choice<ConfigAction>(arguments.text("ACTION"), config_actions);
  if (!action) {
    return action.error();
  }
  const auto yaml = *action == ConfigAction::check ? checked_yaml(arguments.config())
                                                   : query_config(local_name(arguments));
  if (!yaml) {
    return yaml.error();
  }
  print_line(arguments.has("--json") ? json_from_yaml(*yaml) : std::string(trim(*yaml)));
  return {};
}

}  // namespace

Command config_command() {
  return {"config",
          "Print the settings of the local node --name (default: default), or check a file",
          {{.names = "ACTION", .placeholder = "", .help = "export or check", .required = true},
           json_option},
          print_config,
          config_details};
}

}  // namespace railyard::apps
