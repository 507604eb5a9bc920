#pragma once

#include <optional>
#include <string>
#include <vector>

#include <railyard/config.hpp>
#include <railyard/log.hpp>

#include "base/net_spec.hpp"
#include "discovery/peer.hpp"
#include "ib_pmd/sa/settings.hpp"
#include "lcore/idler.hpp"
#include "memory/gpu_use.hpp"
#include "rails/topology.hpp"
#include "session/settings.hpp"

namespace railyard {

/// A `Config`, checked and typed.
struct Settings {
  Endpoint listen;
  std::optional<Endpoint> advertise;
  std::vector<RailSpec> nets;  ///< empty: the default rails
  std::string name;
  std::string key_file;
  bool no_auth = false;
  unsigned workers = 0;
  IdlePolicy idle = IdlePolicy::adaptive;
  std::optional<LogLevel> log_level;
  GpuMemory gpu_memory = GpuMemory::automatic;
  bool checksums = false;
  unsigned max_sessions = 0;
  unsigned send_credits = 0;
  DiscoverySettings discovery;
  SessionSettings session;
  TopologySettings topology;
  ib::sa::CacheSettings paths;
};

struct SettingRule {
  Setting setting;
  Status (*apply)(Settings&, std::string_view value);
};

/// The one table behind flags, YAML, `--help` and the manual.
std::span<const SettingRule> setting_rules();

/// Reads no file, so the cluster key may be missing.
Result<Settings> apply_settings(const Config& config);
/// Also reads the configuration file and the cluster key.
Result<Settings> resolve_settings(Config config);

}  // namespace railyard
