#pragma once

#include "ib_pmd/local_end.hpp"

namespace railyard::ib {

/// Fills in the attributes for the step to `attributes.qp_state`, and returns their mask.
using AttributeSource = Function<Result<int>(ibv_qp_attr& attributes)>;

/// What a connection asks of its queue pair, beyond the path and the rail's settings.
struct Terms {
  ibv_mtu peer_mtu = IBV_MTU_4096;
  unsigned lane_index = 0;  ///< as in `pmd::Route`
  std::uint8_t most_retries = 7;
};

/// Makes a queue pair ready to send, with the source's attributes as the settings amend them.
Result<ReadDepths> bring_up(const LocalEnd& local, const QueuePair& pair, const Terms& terms,
                            const AttributeSource& source);

}  // namespace railyard::ib
