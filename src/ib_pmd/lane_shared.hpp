#pragma once

#include "ib_pmd/connected_qp.hpp"

namespace railyard::ib {

/// One user's reference to a queue pair, which stops when the last has gone. Its worker may hold
/// the `ConnectedQp` for longer, to drain it.
using QpRef = std::shared_ptr<ConnectedQp>;
QpRef make_qp_ref(std::shared_ptr<ConnectedQp> qp,
                  Function<void(std::shared_ptr<ConnectedQp>)> on_stopped = {});

/// Draws a token that is not repeated within 2^30 lanes, and says nothing about another run's.
std::uint32_t next_token();

/// The part of a lane that threads share. The slow path fills it in before the lane is attached or
/// abandoned, and the worker reads the rest only after that.
struct LaneShared : Immovable {
  LaneShared(std::uint32_t own_token, std::shared_ptr<verbs::Waker> port_waker)
      : token(own_token), waker(std::move(port_waker)) {}

  /// Says that the lane has gone, attached or not, or will never be made.
  void abandon();

  const std::uint32_t token;
  const std::shared_ptr<verbs::Waker> waker;
  std::atomic<bool> abandoned = false;

  Destination destination{};
  /// On RC these are one queue pair. On XRC they are this worker's initiator, and the target of the
  /// peer's.
  QpRef out;
  QpRef in;
};

}  // namespace railyard::ib
