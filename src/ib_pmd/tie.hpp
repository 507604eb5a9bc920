#pragma once

#include "ib_pmd/link.hpp"

namespace railyard::ib {

/// One user's hold on a queue pair, which stops when the last has gone. Its worker may need the
/// `Link` for longer, to drain it.
using Share = std::shared_ptr<Link>;
Share share(std::shared_ptr<Link> link, Function<void(std::shared_ptr<Link>)> on_stopped = {});

/// Never the same twice in 2^30 lanes, and no guide to another run's.
std::uint32_t next_token();

/// The part of a lane that threads share. The slow path fills it in before the lane is attached or
/// abandoned, and the worker reads the rest only after that.
struct Tie : Immovable {
  Tie(std::uint32_t own_token, std::shared_ptr<Bell> port_bell)
      : token(own_token), bell(std::move(port_bell)) {}

  /// Says that the lane has gone, attached or not, or will never be made.
  void abandon();

  const std::uint32_t token;
  const std::shared_ptr<Bell> bell;
  std::atomic<bool> abandoned = false;

  Target target{};
  /// On RC these are one queue pair. On XRC, this worker's initiator and the target of the peer's.
  Share out;
  Share in;
};

}  // namespace railyard::ib
