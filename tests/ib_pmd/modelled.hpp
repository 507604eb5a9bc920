#pragma once

// The four modelled mlx5 devices that `on-model` gives these tests.

#include "ib_pmd/port.hpp"
#include "ib_pmd/rail.hpp"
#include "pmd/conformance.hpp"
#include "support/model.hpp"

namespace railyard::test {

/// From mlx5_0 to mlx5_1, with these settings.
inline Driver mlx5(std::string_view connector, std::string_view acceptor) {
  return {.open_rails = ib::open_rails,
          .connector_net = fmt::format("o2ib0(mlx5_0;{})", connector),
          .acceptor_net = fmt::format("o2ib0(mlx5_1;{})", acceptor),
          .features = rdma_features,
          .slow = true};
}
inline Driver mlx5(std::string_view both) { return mlx5(both, both); }

/// Each kind of queue pair, with one end direct and the other not as well.
inline auto every_way() {
  return testing::Values(mlx5("qp=rc"), mlx5("qp=rc;path=verbs"), mlx5("qp=rc", "path=verbs"),
                         mlx5("qp=xrc"), mlx5("qp=xrc;path=verbs"), mlx5("path=verbs", "qp=xrc"));
}

inline const ib::QueuePair& pair_of(const End& end) {
  return static_cast<ib::Lane*>(end.lane)->qp().pair();
}

inline Error await_close(Rig& rig, const End& end) {
  rig.until("the lane to close", [&] { return end.closed.has_value(); });
  return *end.closed;
}

inline void expect_working(Rig& rig, const Link& link) {
  rig.send(link.near, "there");
  EXPECT_EQ(rig.receive(link.far), "there");
  rig.send(link.far, "back");
  EXPECT_EQ(rig.receive(link.near), "back");
}

}  // namespace railyard::test
