#pragma once

#include <map>

#include "connect/path.hpp"
#include "connect/rail_distances.hpp"
#include "rails/plan.hpp"

namespace railyard {

class Peer;

/// The rails that a session must keep to. An empty side allows any rail.
struct RailFilter {
  [[nodiscard]] bool allow(const Nid& ours, const Nid& theirs) const {
    return (!local || *local == ours) && (!remote || *remote == theirs);
  }

  std::optional<Nid> local{};
  std::optional<Nid> remote{};
};

/// What one session asks of the paths to its peer.
struct LaneDemand {
  RailFilter filter{};
  /// The paths that it plans around although they have not failed, and when it may dial them again.
  /// It was refused there for want of memory or queues, or is still waiting for an answer.
  std::map<RailPair, Deadline> refusals{};
  std::vector<Gpus> gpus{};
  unsigned extra_standbys = 0;
};

/// The paths to one peer. All the sessions with that peer share it, so that one's failure warns
/// the others. There may be a thousand pairs of rails, so only those that a session has wanted are
/// kept as a `Path`. Once the peer is lost, only `find` and `all` may be used.
class PeerPaths {
 public:
  PeerPaths(RailSet& rails, const Peer& peer) : rails_(rails), peer_(peer) {}

  /// Follows a change to either side's rails.
  void refresh(Deadline now);
  void on_new_node_info();
  /// Finds or adds the path of an accepted lane, which may have overtaken the node info that tells
  /// of its rail.
  Path& ensure(const LocalRail& rail, std::uint16_t remote);
  [[nodiscard]] Path* find(RailPair rails);
  [[nodiscard]] const std::map<RailPair, Path>& all() const { return paths_; }
  /// Every pair of rails that has an end down.
  [[nodiscard]] std::vector<Path> down();

  // The paths on which a session that this node opens should have a lane: before it has moved bulk
  // data, as `first_lanes` chooses them, and after.
  [[nodiscard]] std::vector<RailPair> wanted_first(const LaneDemand& demand, int numa_node,
                                                   std::uint32_t turn);
  [[nodiscard]] std::vector<RailPair> wanted(const LaneDemand& demand);
  /// Ranks the best lane that such a session could have between these GPUs.
  [[nodiscard]] PathCost best_between(const Gpus& gpus, LaneDemand demand);
  /// Without `untried`, it lists only the paths that are kept.
  void describe(NodeStatus::Peer& peer, bool untried);

 private:
  /// Both nodes' rails as they are now.
  struct Rails {
    std::vector<LocalRail*> rails;
    std::vector<pmd::RailInfo> local;
    std::span<const pmd::RailInfo> remote;
  };
  /// The places of two rails in `Rails`.
  struct Places {
    std::uint16_t local;
    std::uint16_t remote;
  };
  struct Plan {
    std::vector<Places> places;
    std::vector<Candidate> candidates;
  };

  [[nodiscard]] Rails survey();
  [[nodiscard]] static std::vector<Places> pairs_of(const Rails& rails);
  /// The path as it is kept, or else as it would begin.
  [[nodiscard]] Path path_at(const Rails& rails, Places places) const;
  [[nodiscard]] Plan candidates(const Rails& rails, std::span<const Places> pairs,
                                const LaneDemand& demand) const;
  [[nodiscard]] std::vector<Places> partners(const Rails& rails, const RailFilter& filter);
  [[nodiscard]] std::vector<RailPair> keep(const Rails& rails, const Plan& plan,
                                           std::span<const Use> uses);

  RailSet& rails_;
  const Peer& peer_;
  std::map<RailPair, Path> paths_;
  RailDistances distances_;
  std::vector<Places> partners_;  ///< `partners` with no filter; empty until it is asked for
};

}  // namespace railyard
