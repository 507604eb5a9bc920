#include "common/survey.hpp"

namespace railyard::apps {

Result<Survey> survey_rails(Node& node, std::string_view address) {
  const auto card = node.discover(address);
  const auto status = card ? node.status() : card.error();
  if (!status) {
    return status.error();
  }
  Survey survey{*card, status->rails};
  for (const NodeStatus::Peer& peer : status->peers) {
    for (const NodeStatus::Path& path : peer.paths) {
      if (peer.incarnation == card->incarnation) {
        survey.pairs.insert({path.local_nid, path.peer_nid});
      }
    }
  }
  return survey;
}

}  // namespace railyard::apps
