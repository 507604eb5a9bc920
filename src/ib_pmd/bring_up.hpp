#pragma once

#include "ib_pmd/local_end.hpp"

namespace railyard::ib {

/// Fills in the attributes for the step to `attributes.qp_state`, and returns their mask.
using AttributeSource = Function<Result<int>(ibv_qp_attr& attributes)>;

/// Makes a queue pair ready to send, with the source's attributes as the settings amend them.
Result<ReadDepths> bring_up(const LocalEnd& local, const QueuePair& pair, ibv_mtu peer_mtu,
                            const AttributeSource& source);

}  // namespace railyard::ib
