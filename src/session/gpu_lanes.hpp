#pragma once

#include <vector>

#include "session/link.hpp"

namespace railyard {

/// Gets a session lanes between the rails of the GPUs that it uses. There are too many pairs of
/// GPUs to connect them all when it opens.
class GpuLanes : Immovable {
 public:
  GpuLanes(SessionCore& session, Link& link) : session_(session), link_(link) {}

  /// Whether a transfer should wait a moment for a better lane than `best`: memory is mapped for
  /// each NIC that it uses, which may take long.
  bool should_wait(const Gpus& gpus, const Path& best);
  /// From the slow path: what the best lane will be worth.
  void on_best(const Gpus& gpus, const Merit& best);
  /// From the acceptor, which cannot connect lanes itself.
  void on_wish(const wire::Wish& wish);

 private:
  struct Known {
    Gpus gpus;
    Deadline patience_ends;
    std::optional<Merit> best{};
  };

  Known* find_or_add(const Gpus& gpus, bool tell_peer);

  SessionCore& session_;
  Link& link_;
  std::vector<Known> known_;
};

}  // namespace railyard
