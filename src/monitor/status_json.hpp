#pragma once

#include <nlohmann/json_fwd.hpp>

#include <railyard/status.hpp>

namespace railyard {

/// Each of these writes one thing's fields. The node's leaves out the lists of its parts.
nlohmann::ordered_json json_of(const NodeStatus& node);
nlohmann::ordered_json json_of(const NodeStatus::Rail& rail);
nlohmann::ordered_json json_of(const NodeStatus::Peer& peer);
nlohmann::ordered_json json_of(const NodeStatus::Lane& lane);
nlohmann::ordered_json json_of(const NodeStatus::Worker& worker);
nlohmann::ordered_json json_of(const NodeStatus::Gpu& gpu);

}  // namespace railyard
