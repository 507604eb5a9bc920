#include "monitor/status_json.hpp"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "monitor/figures.hpp"

namespace railyard {
namespace {

using Json = nlohmann::ordered_json;

/// An incarnation is written as text, since many JSON readers round a number of 64 bits.
std::string hexadecimal(std::uint64_t incarnation) { return fmt::format("{:016x}", incarnation); }

Json with_figures(const Figures& figures, Json json) {
  for (const Figure& figure : figures) {
    json[std::string(figure.name)] = figure.value;
  }
  return json;
}

template <class Part>
Json list_of(const std::vector<Part>& parts) {
  Json list = Json::array();
  for (const Part& part : parts) {
    list.push_back(json_of(part));
  }
  return list;
}

}  // namespace

Json json_of(const NodeStatus& node) {
  return with_figures(figures_of(node), {{"name", node.name},
                                         {"address", node.address},
                                         {"incarnation", hexadecimal(node.incarnation)},
                                         {"huge_pages", node.huge_pages},
                                         {"metrics", node.metrics}});
}

Json json_of(const NodeStatus::Rail& rail) {
  return with_figures(figures_of(rail), {{"nid", rail.nid},
                                         {"driver", rail.driver},
                                         {"device", rail.device},
                                         {"state", rail.state},
                                         {"priority", rail.priority},
                                         {"numa", rail.numa},
                                         {"pci", rail.pci},
                                         {"fault", rail.fault}});
}

Json json_of(const NodeStatus::Peer& peer) {
  Json json = with_figures(figures_of(peer), {{"id", peer.id},
                                              {"address", peer.address},
                                              {"name", peer.name},
                                              {"incarnation", hexadecimal(peer.incarnation)}});
  json["rails"] = Json::array();
  json["paths"] = Json::array();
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

Json json_of(const NodeStatus::Lane& lane) {
  return with_figures(figures_of(lane), {{"id", lane.id},
                                         {"peer", lane.peer},
                                         {"worker", lane.worker},
                                         {"local_nid", lane.local_nid},
                                         {"peer_nid", lane.peer_nid},
                                         {"driver", lane.driver},
                                         {"state", lane.state},
                                         {"encrypted", lane.encrypted}});
}

Json json_of(const NodeStatus::Worker& worker) {
  Json json = with_figures(figures_of(worker), {{"index", worker.index},
                                                {"cpus", worker.cpus},
                                                {"numa", worker.numa},
                                                {"state", worker.state}});
  json["handlers"] = Json::array();
  for (const NodeStatus::Handler& handler : worker.handlers) {
    json["handlers"].push_back(
        with_figures(figures_of(handler), {{"id", handler.id}, {"kind", handler.kind}}));
  }
  return json;
}

Json json_of(const NodeStatus::Gpu& gpu) {
  Json json = with_figures(figures_of(gpu), {{"name", gpu.name}, {"pci", gpu.pci}});
  json["rails"] = Json::array();
  for (const NodeStatus::Gpu::Rail& rail : gpu.rails) {
    json["rails"].push_back({{"nid", rail.nid}, {"mapping", rail.mapping}});
  }
  return json;
}

std::string to_json(const NodeStatus& status) {
  Json json = json_of(status);
  json["rails"] = list_of(status.rails);
  json["peers"] = list_of(status.peers);
  json["lanes"] = list_of(status.lanes);
  json["workers"] = list_of(status.workers);
  json["gpus"] = list_of(status.gpus);
  json["regions"] = Json::array();
  for (const NodeStatus::Region& region : status.regions) {
    json["regions"].push_back({{"id", region.id},
                               {"size", region.size},
                               {"memory", region.memory},
                               {"rights", region.rights},
                               {"keys", region.keys},
                               {"leases", region.leases}});
  }
  // An interface's name need not be valid UTF-8.
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace railyard
