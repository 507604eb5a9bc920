#include <gtest/gtest.h>

#include "tests/endpoint.hpp"
#include "tests/link.hpp"

namespace cuda_stand_in::test {

struct Link::Ends {
  vnic::test::Endpoint near{{.device = 0}};
  vnic::test::Endpoint far{{.device = 1}};
};

Link::Link() : ends_(std::make_unique<Ends>()) {
  ends_->near.aim_at(ends_->far.address());
  ends_->far.aim_at(ends_->near.address());
}

Link::~Link() = default;

ibv_pd* Link::pd(int side) const { return host(side)->pd; }
ibv_mr* Link::host(int side) const { return (side == 0 ? ends_->near : ends_->far).mr.get(); }
bool Link::can_write() const { return ends_->near.can_write(); }

Link::Outcome Link::transfer(ibv_wr_opcode opcode, ibv_sge local, ibv_sge remote) const {
  auto& [near, far] = *ends_;
  if (opcode == IBV_WR_SEND) {
    ibv_recv_wr receive{0, nullptr, &remote, 1};
    ibv_recv_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_recv(far.qp.get(), &receive, &bad), 0);
  }
  near.peer.rkey = remote.lkey;
  near.peer.memory = remote.addr;
  near.post(opcode, local);
  switch (near.next().error) {
    case 0:
      return opcode != IBV_WR_SEND || far.next().error == 0 ? Outcome::ok : Outcome::other;
    case 5:
      return Outcome::local_protection;
    case 7:
      return Outcome::remote_access;
    default:
      return Outcome::other;
  }
}

}  // namespace cuda_stand_in::test
