#include "node/running_config.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace railyard {
namespace {

/// A net that was named with no device stays so, unless its rails have come to differ.
std::string spec_of(const LocalRail& rail, RailSet& rails) {
  RailSpec spec = rail.spec;
  spec.priority = rail.priority;
  const auto differs = [&rail](const auto& entry) {
    const LocalRail& other = entry.second;
    return other.is_settled() && other.spec.net == rail.spec.net && other.spec.device.empty() &&
           (other.priority != rail.priority || other.spec.to_string() != rail.spec.to_string());
  };
  if (spec.device.empty() &&
      (!rails.is_whole(rail.spec) || std::ranges::any_of(rails.all(), differs))) {
    spec.device = rail.driver->device();
  }
  return spec.to_string();
}

std::string net_setting(RailSet& rails) {
  std::vector<std::string> specs;
  const auto add = [&specs](std::string spec) {
    if (std::ranges::find(specs, spec) == specs.end()) {
      specs.push_back(std::move(spec));
    }
  };
  for (const auto& [id, rail] : rails.all()) {
    if (rail.is_settled()) {
      add(spec_of(rail, rails));
    }
  }
  if (rails.follows_any_address()) {
    add(Net{NetType::tcp}.to_string());
  }
  return join(specs, ",");
}

}  // namespace

Config running_config(const Settings& settings, BoundPorts ports, RailSet& rails,
                      const path_cache::CacheSettings& paths) {
  Config config = settings.given;
  // Each of these has passed the same check on its way in.
  const auto set = [&config](std::string_view name, const std::string& value) {
    std::ignore = config.set(name, value);
  };
  config.unset("config");
  set("name", settings.name);
  set("listen", Endpoint{settings.listen.host, ports.discovery}.to_string());
  if (settings.metrics) {
    set("metrics", Endpoint{settings.metrics->host, ports.metrics}.to_string());
  }
  set("paths-per-dest", std::to_string(paths.paths_per_dest));
  set("path-lookup", paths.lookup == PathLookup::random ? "random" : "least-used");
  if (!settings.key_file.empty()) {
    set("key-file", settings.key_file);
  }
  if (rails.edited()) {
    set("net", net_setting(rails));
  }
  return config;
}

}  // namespace railyard
