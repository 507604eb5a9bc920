#pragma once

// A forked child has none of a node's threads, yet shares its rings, EAL's heap and its sockets. So
// there every handle is inert: destroying one does nothing, and using one fails.

#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

/// From now on, a child that is forked counts as one.
void watch_for_forks();

inline constinit bool forked_from_node = false;  // NOLINT(*-non-const-global-variables)
/// Whether this process was forked from one that had started a node.
inline bool in_forked_child() { return forked_from_node; }
/// The error that every call gives in a forked child.
Error forked_child_error();

/// Owns a descriptor that a child must not hold open: it would keep a port, a name or a CPU taken,
/// and hide its parent's end from peers. The child finds /dev/null in its place.
Fd closed_on_fork(int descriptor);

}  // namespace railyard
