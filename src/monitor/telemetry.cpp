// An answer of DPDK's holds 16 KiB at most. So, as under /ethdev/, one command lists the parts of a
// kind, and another shows one of them.

#include "monitor/telemetry.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include <nlohmann/json.hpp>
#include <rte_telemetry.h>
#include <rte_version.h>

#include "base/guarded.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "monitor/status_json.hpp"

namespace railyard {
namespace {

#if RTE_VERSION >= RTE_VERSION_NUM(23, 3, 0, 0)
constexpr auto add_number_to_list = rte_tel_data_add_array_uint;
constexpr auto add_number_to_dict = rte_tel_data_add_dict_uint;
#else
constexpr auto add_number_to_list = rte_tel_data_add_array_u64;
constexpr auto add_number_to_dict = rte_tel_data_add_dict_u64;
#endif

struct NodeList {
  struct Entry {
    const TelemetryEntry* owner;
    std::string name;
    std::shared_ptr<const TelemetryEntry::Snapshot> snapshot;
  };

  std::mutex mutex;
  std::vector<Entry> entries;  ///< oldest first
};

// The list is never destroyed, since telemetry's threads run until the process has gone.
NodeList& node_list() {
  static auto* const instance = new NodeList;
  return *instance;
}

/// The status of the named node, or of the oldest if `name` is empty.
Result<NodeStatus> snapshot_of(std::string_view name) {
  std::unique_lock lock(node_list().mutex);
  const auto found = std::ranges::find_if(
      node_list().entries, [&](const auto& entry) { return name.empty() || entry.name == name; });
  if (found == node_list().entries.end()) {
    return Error(Errc::unreachable);
  }
  const auto snapshot = found->snapshot;
  lock.unlock();
  return (*snapshot)();
}

/// A command's parameters, of which those that are missing are empty.
using Parameters = std::array<std::string_view, 2>;

/// DPDK garbles every byte of a string that is not ASCII.
void fill_dict(rte_tel_data& answer, const nlohmann::ordered_json& fields) {
  rte_tel_data_start_dict(&answer);
  for (const auto& field : fields.items()) {
    const char* const name = field.key().c_str();
    const auto& value = field.value();
    if (value.is_number_unsigned()) {
      add_number_to_dict(&answer, name, value.get<std::uint64_t>());
    } else if (value.is_number() || value.is_boolean()) {
      rte_tel_data_add_dict_int(&answer, name, value.get<int>());
    } else if (value.is_string()) {
      rte_tel_data_add_dict_string(&answer, name,
                                   printable_ascii(value.get<std::string>()).c_str());
    }
  }
}

bool list_nodes(const Parameters& /*none*/, rte_tel_data& answer) {
  rte_tel_data_start_array(&answer, RTE_TEL_STRING_VAL);
  const std::lock_guard lock(node_list().mutex);
  for (const NodeList::Entry& entry : node_list().entries) {
    rte_tel_data_add_array_string(&answer, entry.name.c_str());
  }
  return true;
}

bool show_node(const Parameters& parameters, rte_tel_data& answer) {
  const auto status = snapshot_of(parameters[0]);
  if (status) {
    fill_dict(answer, json_of(*status));
  }
  return status.has_value();
}

template <auto parts, auto key>
bool list_parts(const Parameters& parameters, rte_tel_data& answer) {
  const auto status = snapshot_of(parameters[0]);
  const auto skip = parse_number(parameters[1].empty() ? "0" : parameters[1], 0, UINT32_MAX);
  if (!status || !skip) {
    return false;
  }
  const auto& all = (*status).*parts;
  constexpr bool named = !std::integral<std::remove_cvref_t<decltype(all.front().*key)>>;
  rte_tel_data_start_array(&answer, named ? RTE_TEL_STRING_VAL : RTE_TEL_U64_VAL);
  for (std::size_t index = *skip; index < all.size(); ++index) {
    if constexpr (named) {
      rte_tel_data_add_array_string(&answer, (all[index].*key).c_str());
    } else {
      add_number_to_list(&answer, all[index].*key);
    }
  }
  return true;
}

template <auto parts, auto key>
bool show_part(const Parameters& parameters, rte_tel_data& answer) {
  const auto status = snapshot_of(parameters[1]);
  if (!status) {
    return false;
  }
  for (const auto& part : (*status).*parts) {
    if (fmt::format("{}", part.*key) == parameters[0]) {
      fill_dict(answer, json_of(part));
      return true;
    }
  }
  return false;
}

/// A failure is answered with `null`.
template <bool (*command)(const Parameters&, rte_tel_data&)>
int on_telemetry(const char* /*path*/, const char* text, rte_tel_data* answer) {
  bool answered = false;
  run_guarded([&] {
    const auto given = split(text != nullptr ? text : "", ',');
    Parameters parameters;
    if (given.size() <= parameters.size()) {
      std::ranges::copy(given, parameters.begin());
      answered = command(parameters, *answer);
    }
  });
  return answered ? 0 : -1;
}

void register_command(const std::string& name, telemetry_cb callback, const std::string& help) {
  if (rte_telemetry_register_cmd(("/railyard/" + name).c_str(), callback, help.c_str()) != 0) {
    log(LogLevel::warning, "DPDK's telemetry refused the command /railyard/{}", name);
  }
}

template <auto parts, auto key>
void register_parts(const std::string& kind, std::string_view key_name) {
  register_command(kind + "s", on_telemetry<list_parts<parts, key>>,
                   fmt::format("Lists a node's {}s. Parameters: [node[,how many to skip]]", kind));
  register_command(kind, on_telemetry<show_part<parts, key>>,
                   fmt::format("Shows a {}'s counters. Parameters: {}[,node]", kind, key_name));
}

void register_commands() {
  register_command("nodes", on_telemetry<list_nodes>, "Lists the nodes of this process");
  register_command("node", on_telemetry<show_node>, "Shows a node. Parameters: [node]");
  register_parts<&NodeStatus::rails, &NodeStatus::Rail::nid>("rail", "nid");
  register_parts<&NodeStatus::peers, &NodeStatus::Peer::id>("peer", "id");
  register_parts<&NodeStatus::lanes, &NodeStatus::Lane::id>("lane", "id");
  register_parts<&NodeStatus::workers, &NodeStatus::Worker::index>("worker", "index");
  register_parts<&NodeStatus::gpus, &NodeStatus::Gpu::name>("gpu", "name");
}

}  // namespace

TelemetryEntry::TelemetryEntry(std::string node_name, Snapshot snapshot) {
  // DPDK has no way to take a command back.
  static std::once_flag registered;
  std::call_once(registered, register_commands);
  const std::lock_guard lock(node_list().mutex);
  node_list().entries.push_back(
      {this, std::move(node_name), std::make_shared<const Snapshot>(std::move(snapshot))});
}

TelemetryEntry::~TelemetryEntry() {
  const std::lock_guard lock(node_list().mutex);
  std::erase_if(node_list().entries, [this](const auto& entry) { return entry.owner == this; });
}

}  // namespace railyard
