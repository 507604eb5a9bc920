#pragma once

#include "rma/initiator.hpp"
#include "rma/target.hpp"

namespace railyard {

/// All that a session needs for puts and gets, in either direction. It is made on first use, so a
/// session that only carries messages stays small.
struct Rma : Immovable {
  explicit Rma(Operations& ops)
      : grants(ops.stream()),
        exports(ops.stream(), grants),
        writes(ops.stream(),
               [this](const DeviceWrite& write) {
                 write.job != nullptr ? Target::on_written(write) : initiator.on_written(write);
               }),
        target(ops.stream(), grants, exports, writes),
        initiator(ops, grants, exports, writes) {}

  [[nodiscard]] bool idle() const { return exports.idle() && target.idle() && initiator.idle(); }

  LaneGrants grants;
  Exports exports;
  DeviceWrites writes;
  Target target;
  Initiator initiator;
};

}  // namespace railyard
