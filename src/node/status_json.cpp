#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <railyard/status.hpp>

namespace railyard {
namespace {

using Json = nlohmann::ordered_json;

/// As text, since many JSON readers round a number of 64 bits.
std::string hexadecimal(std::uint64_t incarnation) { return fmt::format("{:016x}", incarnation); }

Json json_of(const NodeStatus::Peer& peer) {
  Json json = {{"address", peer.address},
               {"name", peer.name},
               {"incarnation", hexadecimal(peer.incarnation)},
               {"sessions", peer.sessions},
               {"rails", Json::array()},
               {"paths", Json::array()}};
  for (const NodeStatus::PeerRail& rail : peer.rails) {
    json["rails"].push_back({{"nid", rail.nid},
                             {"driver", rail.driver},
                             {"state", rail.state},
                             {"health", rail.health},
                             {"reason", rail.reason}});
  }
  for (const NodeStatus::Path& path : peer.paths) {
    json["paths"].push_back({{"local_nid", path.local_nid},
                             {"peer_nid", path.peer_nid},
                             {"driver", path.driver},
                             {"state", path.state},
                             {"reason", path.reason},
                             {"health", path.health},
                             {"lanes", path.lanes}});
  }
  return json;
}

Json json_of(const NodeStatus::Gpu& gpu) {
  Json json = {{"name", gpu.name},
               {"pci", gpu.pci},
               {"staged_bytes", gpu.staged_bytes},
               {"shared_bytes", gpu.shared_bytes},
               {"rails", Json::array()}};
  for (const NodeStatus::Gpu::Rail& rail : gpu.rails) {
    json["rails"].push_back({{"nid", rail.nid}, {"mapping", rail.mapping}});
  }
  return json;
}

}  // namespace

std::string to_json(const NodeStatus& status) {
  Json json = {{"name", status.name},
               {"address", status.address},
               {"incarnation", hexadecimal(status.incarnation)},
               {"huge_pages", status.huge_pages},
               {"discoveries", status.discoveries},
               {"refused_connections", status.refused_connections},
               {"rails", Json::array()},
               {"peers", Json::array()},
               {"workers", Json::array()},
               {"gpus", Json::array()}};
  for (const NodeStatus::Rail& rail : status.rails) {
    json["rails"].push_back({{"nid", rail.nid},
                             {"driver", rail.driver},
                             {"device", rail.device},
                             {"state", rail.state},
                             {"health", rail.health},
                             {"tx_bytes", rail.tx_bytes},
                             {"rx_bytes", rail.rx_bytes},
                             {"priority", rail.priority},
                             {"numa", rail.numa},
                             {"pci", rail.pci},
                             {"fault", rail.fault}});
  }
  for (const NodeStatus::Peer& peer : status.peers) {
    json["peers"].push_back(json_of(peer));
  }
  for (const NodeStatus::Worker& worker : status.workers) {
    json["workers"].push_back({{"index", worker.index},
                               {"cpus", worker.cpus},
                               {"numa", worker.numa},
                               {"state", worker.state},
                               {"sessions", worker.sessions},
                               {"lanes", worker.lanes},
                               {"messages_sent", worker.messages_sent},
                               {"messages_received", worker.messages_received},
                               {"unhandled_messages", worker.unhandled_messages},
                               {"callback_exceptions", worker.callback_exceptions},
                               {"protocol_errors", worker.protocol_errors},
                               {"failovers", worker.failovers},
                               {"replayed_frames", worker.replayed_frames},
                               {"duplicate_frames", worker.duplicate_frames}});
  }
  for (const NodeStatus::Gpu& gpu : status.gpus) {
    json["gpus"].push_back(json_of(gpu));
  }
  // A peer's name may not be valid UTF-8.
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace railyard
