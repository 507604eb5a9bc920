#include "config/settings.hpp"

#include <pwd.h>

#include <algorithm>
#include <array>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "stream/wire.hpp"

namespace railyard {
namespace {

using Value = std::string_view;
using namespace std::chrono_literals;

constexpr std::size_t longest_name = 48;
constexpr unsigned most_workers = 1024;

template <class Field, class Parsed>
Status assign(Field& field, Result<Parsed> parsed) {
  if (!parsed) {
    return parsed.error();
  }
  field = static_cast<Field>(std::move(*parsed));
  return {};
}

Result<Duration> some_time(Value text) {
  auto duration = parse_duration(text);
  if (duration && *duration < 1ms) {
    return fail(Errc::bad_config, "{} is too short; give at least 1ms", quote(text));
  }
  return duration;
}

Result<std::uint64_t> size_between(Value text, std::size_t least, std::size_t most) {
  auto size = parse_size(text);
  if (size && (*size < least || *size > most)) {
    return fail(Errc::bad_config, "{} is not from {} to {}", quote(text), format_size(least),
                format_size(most));
  }
  return size;
}

/// The place of `text` among `words`.
Result<unsigned> one_of(Value text, std::initializer_list<std::string> words) {
  const auto* const found = std::ranges::find(words, lower_case(trim(text)));
  if (found == words.end()) {
    const std::vector<std::string_view> spellings(words.begin(), words.end());
    return fail(Errc::bad_config, "{} is not one of {}{}", quote(text), join(words),
                did_you_mean(lower_case(trim(text)), spellings));
  }
  return static_cast<unsigned>(found - words.begin());
}

/// YAML and Python spell these as booleans.
Result<bool> on_or_off(Value text) {
  const auto on = parse_switch(text);
  return on ? on : one_of(text, {"on", "off"}).error();
}

Result<std::string> node_name(Value text) {
  const bool plain = std::ranges::all_of(lower_case(text), [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') || letter == '.' ||
           letter == '-' || letter == '_';
  });
  if (text.empty() || text.size() > longest_name || text.front() == '.' || !plain) {
    return fail(Errc::bad_config,
                "{} is not a name; use up to {} ASCII letters, digits, '.', '-' and '_'",
                quote(text), longest_name);
  }
  return std::string(text);
}

Result<std::optional<Endpoint>> metrics_place(Value text) {
  if (lower_case(trim(text)) == "off") {
    return std::optional<Endpoint>();
  }
  const auto place = Endpoint::parse(text, 0);
  if (!place || Endpoint::parse(text, 1)->port != place->port) {
    return fail(Errc::bad_config, "{} is not an address and a port; write it like 127.0.0.1:9988",
                quote(text));
  }
  return std::optional(*place);
}

Result<std::uint64_t> user_id(Value text) {
  if (auto number = parse_number(text, 0, UINT32_MAX - 1)) {
    return number;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> room(64 * kib);
  ::getpwnam_r(printable(trim(text)).c_str(), &entry, room.data(), room.size(), &found);
  if (found == nullptr) {
    return fail(Errc::bad_config, "there is no user {}; give a name or a number", quote(text));
  }
  return found->pw_uid;
}

Status check_exports(Value lines) {
  for (const Value line : split(lines, '\n')) {
    if (line.find('=') == Value::npos) {
      return fail(
          Errc::bad_config,
          "{} is not NAME=DIR[,rw] or NAME=mem:SIZE; in a YAML list in brackets, put quotes "
          "around each",
          quote(line));
    }
  }
  return {};
}

std::string anchor_exports(Value lines, const std::filesystem::path& folder) {
  std::vector<std::string> anchored;
  for (const Value line : split(lines, '\n')) {
    const std::size_t start = line.find('=') + 1;
    const Value rights = line.ends_with(",rw") ? ",rw" : "";
    const Value target = line.substr(start, line.size() - start - rights.size());
    const bool is_path = start != 0 && !target.starts_with("mem:");
    anchored.push_back(is_path ? fmt::format("{}{}{}", line.substr(0, start),
                                             absolute_path(target, folder), rights)
                               : std::string(line));
  }
  return join(anchored, "\n");
}

/// Accepts any value, for a setting that is read only where it is used.
Status any_text(Settings& /*settings*/, Value /*value*/) { return {}; }

// An empty default means that the setting is not applied unless it is given.
// clang-format off
constexpr auto rules = std::to_array<SettingRule>({
  {{"listen", "ADDR[:PORT]", "127.0.0.1:0", "Where to listen for discovery; port 0 picks a free one"},
   [](Settings& s, Value v) { return assign(s.listen, Endpoint::parse(v, 0)); }},
  {{"advertise", "ADDR[:PORT]", "", "The address to give out, if it is not the listen address"},
   [](Settings& s, Value v) { return assign(s.advertise, Endpoint::parse(v, 0)); }},
  {{"net", "SPEC", "", "The rails, as in shm,tcp0(eth0),o2ib0(mlx5_0); by default shm, RDMA, and TCP where discovery runs", Setting::Use::any, ','},
   [](Settings& s, Value v) { return assign(s.nets, parse_net_spec(v)); }},
  {{"name", "NAME", "", "Names the control socket and the EAL file prefix; by default a unique one"},
   [](Settings& s, Value v) { return assign(s.name, node_name(v)); }},
  {{"metrics", "ADDR:PORT", "off", "Where to serve Prometheus metrics, to anyone who asks; port 0 picks a free one"},
   [](Settings& s, Value v) { return assign(s.metrics, metrics_place(v)); }},
  {{"key-file", "FILE", "", "The cluster keys; by default ~/.config/railyard/key"},
   [](Settings& s, Value v) { return assign(s.key_file, Result<Value>(v)); }, absolute_path},
  {{"key", "BYTES", "", "What a key file would hold, in place of one", Setting::Use::secret},
   [](Settings& s, Value v) { return assign(s.discovery.keys, parse_cluster_keys(v, "the key")); }},
  {{"no-auth", "", "false", "Use no cluster key; peers must do the same"},
   [](Settings& s, Value v) { return assign(s.no_auth, parse_switch(v)); }},
  {{"config", "FILE", "", "A YAML file with the settings that are not given otherwise"},
   any_text},
  {{"export", "NAME=DIR[,rw]|NAME=mem:SIZE", "", "For railyardd: serve a directory, read-only unless rw, or memory; may be repeated", Setting::Use::daemon, '\n'},
   [](Settings&, Value v) { return check_exports(v); }, anchor_exports},
  {{"eal", "ARGUMENTS", "", "The EAL arguments, if they are not given before '--'", Setting::Use::any, ' '},
   any_text},
  {{"workers", "N", "1", "How many workers, unless EAL arguments choose lcores"},
   [](Settings& s, Value v) { return assign(s.workers, parse_number(v, 1, most_workers)); }},
  {{"idle", "adaptive|spin", "adaptive", "Whether a worker sleeps when it has no work"},
   [](Settings& s, Value v) { return assign(s.idle, one_of(v, {"adaptive", "spin"})); }},
  {{"topology-file", "FILE", "", "An hwloc XML file to believe instead of this machine"},
   [](Settings& s, Value v) { return assign(s.topology.file, Result<Value>(v)); }, absolute_path},
  {{"gpu-nics", "SPEC", "", "The NICs that GPUs use, as in 0=mlx5_0+mlx5_1,1=mlx5_2; by default the nearest", Setting::Use::any, ','},
   [](Settings& s, Value v) { return assign(s.topology.gpu_nics, parse_gpu_nics(v)); }},
  {{"gpu-memory", "auto|direct|staged|off", "auto", "How GPU memory moves: staged where a NIC cannot map it; never staged; always; or it is not looked for"},
   [](Settings& s, Value v) { return assign(s.gpu_memory, one_of(v, {"auto", "direct", "staged", "off"})); }},
  {{"gpu-mapping", "auto|dma-buf|peermem", "auto", "How a NIC maps GPU memory: by dma-buf or else peermem; or only by the one named"},
   [](Settings& s, Value v) { return assign(s.gpu_mapping, one_of(v, {"auto", "dma-buf", "peermem"})); }},
  {{"numa-range", "N", "0", "NUMA distances up to this count as equal when a rail is chosen"},
   [](Settings& s, Value v) { return assign(s.topology.numa_range, parse_number(v, 0, UINT16_MAX)); }},
  {{"log-level", "LEVEL", "", "For the whole process: debug, info, warning (to begin with) or error"},
   [](Settings& s, Value v) { return assign(s.log_level.emplace(), one_of(v, {"debug", "info", "warning", "error"})); }},
  {{"encrypt", "on|off", "on", "Encrypt TCP and Ethernet lanes, except on loopback; off only if both sides say so"},
   [](Settings& s, Value v) { return assign(s.encrypt, on_or_off(v)); }},
  {{"checksums", "", "false", "Put a CRC-32C on each frame; on if either side asks"},
   [](Settings& s, Value v) { return assign(s.checksums, parse_switch(v)); }},
  {{"peer-timeout", "TIME", "10s", "How long a peer may be silent, or cut off, before its sessions end"},
   [](Settings& s, Value v) { return assign(s.discovery.peer_timeout, some_time(v)); }},
  {{"keepalive", "TIME", "1s", "How often a peer is probed, unless it is one of many idle ones; at most a quarter of peer-timeout is used"},
   [](Settings& s, Value v) { return assign(s.discovery.keepalive, some_time(v)); }},
  {{"connect-timeout", "TIME", "10s", "The limit on a discovery handshake, and on each attempt at a lane"},
   [](Settings& s, Value v) { return assign(s.discovery.connect_timeout, some_time(v)); }},
  {{"reconnect-min", "TIME", "10ms", "The least wait before dialling an address that has just failed"},
   [](Settings& s, Value v) { return assign(s.discovery.reconnect_min, some_time(v)); }},
  {{"reconnect-max", "TIME", "5s", "The most; the wait doubles with each failure, with jitter"},
   [](Settings& s, Value v) { return assign(s.discovery.reconnect_max, some_time(v)); }},
  {{"idle-timeout", "TIME", "5m", "Idleness after which a session's lanes are closed until they are needed; 0 for never"},
   [](Settings& s, Value v) { return assign(s.session.idle_timeout, parse_duration(v)); }},
  {{"peer-expiry", "TIME", "1m", "How long a peer that no session uses stays in the peer table"},
   [](Settings& s, Value v) { return assign(s.discovery.peer_expiry, some_time(v)); }},
  {{"fence-timeout", "TIME", "1s", "How long a NIC or a peer may hold on to memory that is wanted back before it is fenced"},
   [](Settings& s, Value v) { return assign(s.session.fence_timeout, some_time(v)); }},
  {{"max-peers", "N", "16384", "The most peers; one that dials and is dialled counts twice"},
   [](Settings& s, Value v) { return assign(s.discovery.max_peers, parse_number(v, 1, 1U << 24U)); }},
  {{"max-sessions", "N", "65536", "The most sessions, over all workers"},
   [](Settings& s, Value v) { return assign(s.max_sessions, parse_number(v, 1, 1U << 24U)); }},
  {{"max-message-size", "SIZE", "1G", "The largest message that this node takes, unless it is tagged and sent with a callback"},
   [](Settings& s, Value v) { return assign(s.session.max_message_size, size_between(v, small_message_size, max_message_size)); }},
  {{"credits", "N", "512", "The most credits, of 8 KiB each, that one session's peer is given"},
   [](Settings& s, Value v) { return assign(s.session.credits, parse_number(v, wire::base_credits, wire::max_credits)); }},
  {{"credit-pool", "N", "2048", "The credits that a worker shares out, beyond 8 for each session"},
   [](Settings& s, Value v) { return assign(s.session.credit_pool, parse_number(v, 16, wire::max_credits)); }},
  {{"credit-high-water", "PERCENT", "25", "The share of a session's credits at which they are returned at once"},
   [](Settings& s, Value v) { return assign(s.session.credit_high_water_percent, parse_number(v, 1, 50)); }},
  {{"credit-reserve", "N", "2", "Credits kept for answers, pulls and recalls, so that full peers cannot deadlock"},
   [](Settings& s, Value v) { return assign(s.session.credit_reserve, parse_number(v, 1, wire::base_credits / 2)); }},
  {{"send-credits", "N", "512", "Frames that a worker may have waiting in one NIC"},
   [](Settings& s, Value v) { return assign(s.send_credits, parse_number(v, 16, wire::max_credits)); }},
  {{"queue-depth", "N", "1024", "Operations that one session may have under way"},
   [](Settings& s, Value v) { return assign(s.session.queue_depth, parse_number(v, 1, wire::max_open_calls / 2)); }},
  {{"backlog", "N", "0", "Further operations of one session that wait for room, instead of \"try again\""},
   [](Settings& s, Value v) { return assign(s.session.backlog, parse_number(v, 0, 1U << 30U)); }},
  {{"max-operations", "N", "8192", "Operations that one worker may have under way"},
   [](Settings& s, Value v) { return assign(s.session.operations, parse_number(v, 16, 1U << 20U)); }},
  {{"send-budget", "SIZE", "64M", "A worker's memory for copies of large messages that wait to be sent"},
   [](Settings& s, Value v) { return assign(s.session.send_budget, size_between(v, 0, 1024 * gib)); }},
  {{"receive-budget", "SIZE", "256M", "A worker's memory for messages being assembled or retained"},
   [](Settings& s, Value v) { return assign(s.session.receive_budget, size_between(v, 0, 1024 * gib)); }},
  {{"paths-per-dest", "N", "127", "The most InfiniBand paths cached for one destination; 0 turns the cache off"},
   [](Settings& s, Value v) { return assign(s.paths.paths_per_dest, parse_number(v, 0, max_paths_per_dest)); }},
  {{"path-lookup", "least-used|random", "least-used", "How a connection's path is chosen among those cached"},
   [](Settings& s, Value v) { return assign(s.paths.lookup, one_of(v, {"least-used", "random"})); }},
  {{"path-refresh", "TIME", "15m", "How often all paths are fetched again; four times this while the SA reports changes"},
   [](Settings& s, Value v) { return assign(s.paths.refresh, some_time(v)); }},
  {{"path-renewal", "TIME", "1m", "How often the subscriptions to the SA's reports are checked, or tried again"},
   [](Settings& s, Value v) { return assign(s.paths.renewal, some_time(v)); }},
  {{"path-retry-min", "TIME", "4s", "How long the SA has to answer a query"},
   [](Settings& s, Value v) { return assign(s.paths.retry_min, some_time(v)); }},
  {{"path-retry-max", "TIME", "256s", "The most; the wait doubles with each failure, with jitter"},
   [](Settings& s, Value v) { return assign(s.paths.retry_max, some_time(v)); }},
  {{"share-paths", "", "false", "Cache the paths of every InfiniBand port from the start, for all nodes of the host"},
   [](Settings& s, Value v) { return assign(s.paths.share, parse_switch(v)); }},
  {{"paths-user", "USER", "", "A user whose shared paths are trusted, besides root and the node's own"},
   [](Settings& s, Value v) { return assign(s.paths.trusted_user, user_id(v)); }},
});
// clang-format on

Status find_keys(Settings& settings) {
  if (settings.no_auth || !settings.discovery.keys.empty()) {
    settings.discovery.keys.resize(settings.no_auth ? 0 : settings.discovery.keys.size());
    settings.key_file.clear();
    return {};
  }
  Status found =
      settings.key_file.empty() ? assign(settings.key_file, default_key_file()) : Status();
  found = found ? assign(settings.discovery.keys, read_cluster_keys(settings.key_file)) : found;
  return found ? found : settings.blame("key-file", found.error());
}

Status check_together(const Settings& settings) {
  const auto clash = [&](Value one, Value other, Value complaint) {
    const Error error = fail(Errc::bad_config, "{}", complaint);
    return settings.blame(settings.given.origin(one).empty() ? other : one, error);
  };
  if (settings.given.is_set("workers") &&
      EalArguments(settings.given.eal_arguments()).chooses_lcores()) {
    return clash("workers", "eal",
                 "EAL arguments choose lcores, and there is one worker per lcore; drop --workers");
  }
  if (settings.given.is_set("key") && settings.given.is_set("key-file")) {
    return clash("key", "key-file", "both key and key-file are given; remove one");
  }
  if (settings.discovery.reconnect_min > settings.discovery.reconnect_max) {
    return clash("reconnect-min", "reconnect-max",
                 "reconnect-min is longer than reconnect-max; change one of them");
  }
  if (settings.paths.retry_min > settings.paths.retry_max) {
    return clash("path-retry-min", "path-retry-max",
                 "path-retry-min is longer than path-retry-max; change one of them");
  }
  return {};
}

void derive(Settings& settings) {
  DiscoverySettings& discovery = settings.discovery;
  SessionSettings& session = settings.session;
  discovery.versions = {wire::oldest_version, wire::newest_version};
  discovery.keepalive = std::min(discovery.keepalive, discovery.peer_timeout / 4);
  session.close_timeout = discovery.peer_timeout;
  const Duration idle = session.idle_timeout == Duration{} ? 1h : session.idle_timeout;
  session.tick = std::clamp<Duration>(std::min(discovery.keepalive, idle / 4), 1ms, 1s);
}

}  // namespace

std::span<const SettingRule> setting_rules() { return rules; }

Error Settings::blame(std::string_view setting, const Error& error) const {
  const std::string origin = given.origin(setting);
  return origin.empty() ? error : fail(error.code(), "{}: {}", origin, error.detail());
}

EalNeeds Settings::eal_needs() const {
  EalNeeds needs{.workers = workers};
  for (const RailSpec& spec : nets) {
    if (spec.net.traits().on_eal_port) {
      needs.ports.push_back(spec.device);
    }
  }
  return needs;
}

Result<Settings> apply_settings(const Config& config) {
  Settings settings;
  settings.given = config;
  for (const auto& [setting, apply, anchor] : rules) {
    if (!config.is_set(setting.name) && setting.default_value.empty()) {
      continue;
    }
    std::string value = config.get(setting.name);
    // The working directory may be another by the time that the path is used again.
    if (std::string whole = anchor != nullptr ? anchor(value, {}) : value; whole != value) {
      value = std::move(whole);
      std::ignore = settings.given.set(setting.name, value);
    }
    if (const Status applied = apply(settings, value); !applied) {
      return applied.error();
    }
  }
  if (const Status agreed = check_together(settings); !agreed) {
    return agreed.error();
  }
  derive(settings);
  return settings;
}

Result<Settings> resolve_settings(Config config) {
  const Status completed = config.complete();
  auto settings = completed ? apply_settings(config) : completed.error();
  if (const Status found = settings ? find_keys(*settings) : Status(); !found) {
    return found.error();
  }
  return settings;
}

}  // namespace railyard
