#pragma once

#include "rma/atomic_target.hpp"
#include "rma/atomics.hpp"
#include "rma/initiator.hpp"
#include "rma/target.hpp"

namespace railyard {

/// All that a session needs for puts, gets and atomics, in either direction. It is made on first
/// use, so a session that only carries messages stays small.
struct Rma : Immovable {
  explicit Rma(Operations& ops)
      : grants(ops.stream()),
        exports(ops.stream(), grants),
        writes(ops.stream(),
               [this](const DeviceWrite& write) {
                 write.job != nullptr ? Target::on_written(write) : initiator.on_written(write);
               }),
        target(ops.stream(), grants, exports, writes),
        late_writes(ops.stream()),
        flushes(ops),
        initiator(ops, grants, exports, writes, late_writes, flushes),
        atomic_target(ops.stream()),
        atomics(ops, late_writes, flushes) {}

  [[nodiscard]] bool idle() const {
    return exports.idle() && target.idle() && initiator.idle() && atomic_target.idle() &&
           atomics.idle();
  }

  LaneGrants grants;
  Exports exports;
  DeviceWrites writes;
  Target target;
  LateWrites late_writes;
  Flushes flushes;
  Initiator initiator;
  AtomicTarget atomic_target;
  Atomics atomics;
};

}  // namespace railyard
