#include <railyard/node.hpp>

#include "common/json.hpp"
#include "common/output.hpp"
#include "tool/commands.hpp"

namespace railyard::apps {
namespace {

/// As text, because many readers of JSON lose the low bits of a 64-bit number.
std::string incarnation_of(const PeerInfo& peer) {
  return fmt::format("{:016x}", peer.incarnation);
}
std::string state_of(const PeerInfo::Rail& rail) { return rail.up ? "up" : "down"; }

void print_json(const PeerInfo& peer) {
  std::vector<Json> rails;
  rails.reserve(peer.rails.size());
  for (const PeerInfo::Rail& rail : peer.rails) {
    rails.push_back(
        Json::object({{"nid", rail.nid}, {"driver", rail.driver}, {"state", state_of(rail)}}));
  }
  print_line(Json::object({{"name", peer.name},
                           {"address", peer.address},
                           {"incarnation", incarnation_of(peer)},
                           {"oldest_version", peer.oldest_version},
                           {"newest_version", peer.newest_version},
                           {"workers", peer.workers},
                           {"rails", Json::array(rails)}})
                 .dump());
}

void print_tables(const PeerInfo& peer) {
  print_table({{"name", peer.name},
               {"address", peer.address},
               {"incarnation", incarnation_of(peer)},
               {"versions", fmt::format("{} to {}", peer.oldest_version, peer.newest_version)},
               {"workers", std::to_string(peer.workers)}});
  Table rails = {{"RAIL", "DRIVER", "STATE"}};
  for (const PeerInfo::Rail& rail : peer.rails) {
    rails.push_back({rail.nid, rail.driver, state_of(rail)});
  }
  print_line();
  print_table(std::move(rails));
}

Status discover(Arguments& arguments) {
  auto node = Node::start(arguments.config());
  const auto peer = node ? node->discover(arguments.text("PEER")) : node.error();
  if (!peer) {
    return peer.error();
  }
  if (arguments.has("--json")) {
    print_json(*peer);
  } else {
    print_tables(*peer);
  }
  return {};
}

}  // namespace

Command discover_command() {
  return {"discover", "Ask a node for its rails", {peer_argument, json_option}, discover};
}

}  // namespace railyard::apps
