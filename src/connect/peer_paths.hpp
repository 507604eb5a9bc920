#pragma once

#include <map>

#include "connect/rail_set.hpp"
#include "discovery/node_info.hpp"
#include "rails/plan.hpp"

namespace railyard {

/// The rails that a session must keep to. An empty side allows any rail.
struct RailFilter {
  [[nodiscard]] bool allow(const Nid& ours, const Nid& theirs) const {
    return local.value_or(ours) == ours && remote.value_or(theirs) == theirs;
  }

  std::optional<Nid> local{};
  std::optional<Nid> remote{};
};

/// The pairs that one session plans around although they have not failed, and when it may dial them
/// again. It was refused there for want of memory or queues, or is still waiting for an answer.
using Refusals = std::map<RailPair, Deadline>;

/// Every pair of a local rail and a rail of one peer on the same net, and how each has fared. All
/// the sessions with that peer share it, so that one's failure warns the others.
class PeerPaths {
 public:
  struct Pair {
    /// What its lanes should do, as far as the rails decide that.
    [[nodiscard]] LaneConfig config() const;
    [[nodiscard]] bool up() const { return local.up && remote.up; }
    [[nodiscard]] bool leaving() const { return local.leaving || remote.leaving; }
    [[nodiscard]] std::string name() const;
    /// How many lanes a session should have on it: from the start, or else once one is busy.
    [[nodiscard]] unsigned width(bool busy) const;

    pmd::RailInfo local{};
    pmd::RailInfo remote{};
    std::optional<unsigned> distance{};  ///< nothing if this side cannot connect it
    Position position{};
    Health link_health{};  ///< of the local rail alone
    Fault fault{};
    bool advertised = false;
    /// A lane has connected since the last node info, so the peer's rail is up whatever that said.
    bool revived = false;

    Health health{};
    bool tried = false;
    std::optional<Error> last_failure{};
    Deadline next_probe{};
    bool connects = false;  ///< a lane has been connected since the last failure
    Deadline reached_at{};  ///< when the peer's host last answered an attempt
    Deadline proven_at{};   ///< when a lane last answered a full-size probe
    std::optional<Error> last_refusal{};
    unsigned lanes = 0;
  };

  /// Follows a change to either side's rails.
  void refresh(std::span<LocalRail* const> rails, const NodeInfo& node_info,
               const pmd::Route& route, Deadline now);
  void on_new_node_info();
  /// Finds or adds the pair of an accepted lane, which may have overtaken the node info that tells
  /// of its rail.
  Pair& ensure(const LocalRail& rail, std::uint16_t remote);
  [[nodiscard]] Pair* find(RailPair rails);
  [[nodiscard]] const std::map<RailPair, Pair>& all() const { return pairs_; }

  /// The pairs on which a session that this node opens should have a lane.
  [[nodiscard]] std::vector<RailPair> wanted(const RailFilter& filter, const Refusals& refusals,
                                             std::span<const Gpus> gpus = {}) const;
  /// Ranks the best lane that such a session could have between these GPUs.
  [[nodiscard]] PathCost best_between(const Gpus& gpus, const RailFilter& filter,
                                      const Refusals& refusals) const;
  void describe(const NodeInfo& node_info, NodeStatus::Peer& peer) const;

 private:
  [[nodiscard]] std::map<RailPair, Use> plan(const RailFilter& filter, const Refusals& refusals,
                                             std::span<const Gpus> gpus = {}) const;
  [[nodiscard]] NodeStatus::Path describe(const Pair& pair, std::optional<Use> use) const;

  std::map<RailPair, Pair> pairs_;
};

}  // namespace railyard
