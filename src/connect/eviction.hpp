#pragma once

#include "connect/context.hpp"

namespace railyard {

/// Frees queue pairs on a rail that has run out of them, by parking the session that has been used
/// least lately. That one opens its lanes again when it has work, so with more busy sessions than
/// queue pairs, they take turns. Returns whether `session` should ask for its lane again in a
/// moment; if not, nothing that this node may close is in its way.
bool make_room(ConnectContext& context, SessionRecord& session, std::uint16_t rail);

}  // namespace railyard
