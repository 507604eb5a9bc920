#include "common/survey.hpp"

namespace railyard::apps {

Result<Survey> survey_rails(Node& node, std::string_view address) {
  const auto node_info = node.discover(address);
  const auto status = node_info ? node.status() : node_info.error();
  if (!status) {
    return status.error();
  }
  Survey survey{*node_info, status->rails};
  for (const NodeStatus::Peer& peer : status->peers) {
    for (const NodeStatus::Path& path : peer.paths) {
      if (peer.incarnation == node_info->incarnation) {
        survey.pairs.insert({path.local_nid, path.peer_nid});
      }
    }
  }
  return survey;
}

}  // namespace railyard::apps
