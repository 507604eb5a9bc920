#pragma once

// The data half of the driver contract, part two: a worker's queues on one rail.

#include <memory>

#include "pmd/lane.hpp"

namespace railyard::pmd {

/// The slow path opens a port and builds lanes on it, touching only what never changes. Everything
/// here is for the port's worker. A port owns its attached lanes; destroying it, on any thread and
/// perhaps after its rail, fences them without a word to their users.
class Port : Immovable {
 public:
  virtual ~Port() = default;

  /// Takes a lane that was built on this port. If it is lossless, earlier frames were kept for it.
  virtual Lane& attach(std::unique_ptr<Lane> lane, LaneUser& user) = 0;

  /// Does a bounded amount of work and says how much. Idle lanes cost nothing, and a port whose
  /// lanes are all idle makes a system call only now and then.
  virtual std::size_t poll(Deadline now) = 0;

  /// Readable when work has arrived since `prepare_wait`; -1 if the driver cannot wake a worker.
  [[nodiscard]] virtual int fd() const = 0;
  /// False if there is work, and the worker must poll instead. The next `poll` ends the wait,
  /// and looks at everything that could have made `fd` readable.
  virtual bool prepare_wait() = 0;

  /// From any thread: the frames that it has dropped because their lane had gone.
  [[nodiscard]] virtual std::uint64_t stray_frames() const { return 0; }
};

}  // namespace railyard::pmd
