#pragma once

#include <string>
#include <vector>

#include <railyard/node.hpp>

namespace railyard::doctor {

struct TrialPlan {
  /// If not, the node gets a random one.
  bool has_key;
  Duration connect_timeout;
};

/// A node like the one that `config` describes, but that can run beside it and leaves nothing
/// behind: it has no huge pages, and other ports and another name. What it warns of while it starts
/// goes to `warnings`, and later lines are dropped, unless `log-level` is set.
Result<Node> start_trial_node(const Config& config, const TrialPlan& plan,
                              std::vector<std::string>& warnings);

/// After a failed start: the workers that the node would have had, if EAL at least has started.
NodeStatus intended_workers(const Config& config, unsigned count);

}  // namespace railyard::doctor
