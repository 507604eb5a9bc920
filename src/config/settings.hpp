#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <railyard/config.hpp>
#include <railyard/log.hpp>

#include "base/net_spec.hpp"
#include "discovery/peer.hpp"
#include "lcore/eal_plan.hpp"
#include "lcore/idler.hpp"
#include "memory/gpu_use.hpp"
#include "path_cache/settings.hpp"
#include "rails/topology.hpp"
#include "stream/settings.hpp"

namespace railyard {

/// A `Config`, checked and typed.
struct Settings {
  /// Says where a setting was given, in front of an error that its value caused.
  [[nodiscard]] Error blame(std::string_view setting, const Error& error) const;
  /// It leaves the file prefix to the node.
  [[nodiscard]] EalNeeds eal_needs() const;

  Config given;  ///< with absolute paths
  Endpoint listen;
  std::optional<Endpoint> advertise;
  std::vector<RailSpec> nets;  ///< empty: the default rails
  std::string name;
  std::optional<Endpoint> metrics;
  std::string key_file;  ///< once resolved, the one in use, or empty if none is
  bool no_auth = false;
  unsigned workers = 0;
  IdlePolicy idle = IdlePolicy::adaptive;
  std::optional<LogLevel> log_level;
  GpuMemory gpu_memory = GpuMemory::automatic;
  AllowedMapping gpu_mapping = AllowedMapping::any;
  bool checksums = false;
  bool encrypt = true;
  unsigned max_sessions = 0;
  unsigned send_credits = 0;
  DiscoverySettings discovery;
  SessionSettings session;
  TopologySettings topology;
  path_cache::CacheSettings paths;
};

struct SettingRule {
  Setting setting;
  Status (*apply)(Settings&, std::string_view value);
  /// Makes the paths in a value absolute, taking relative ones from `folder`. Null if it has none.
  std::string (*anchor)(std::string_view value, const std::filesystem::path& folder) = nullptr;
};

/// The one table behind flags, variables, YAML, `--help` and the manual.
std::span<const SettingRule> setting_rules();

/// Checks and types the settings. It reads no file, so the cluster key may be missing.
Result<Settings> apply_settings(const Config& config);
/// Does what `apply_settings` does, after reading the environment, the configuration file and the
/// cluster keys.
Result<Settings> resolve_settings(Config config);

}  // namespace railyard
