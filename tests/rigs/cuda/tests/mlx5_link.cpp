#include "tests/link.hpp"
#include "tests/mlx5/end.hpp"

namespace cuda_stand_in::test {

// Both scatter small payloads to the CQE.
struct Link::Ends {
  vnic::test::End near{{.device = 0}};
  vnic::test::End far{{.device = 1}};
};

Link::Link() : ends_(std::make_unique<Ends>()) { join(ends_->near, ends_->far); }

Link::~Link() = default;

ibv_pd* Link::pd(int side) const { return host(side)->pd; }
ibv_mr* Link::host(int side) const { return (side == 0 ? ends_->near : ends_->far).mr.get(); }
bool Link::can_write() const { return ends_->near.qp->qp_type == IBV_QPT_RC; }

Link::Outcome Link::transfer(ibv_wr_opcode opcode, ibv_sge local, ibv_sge remote) const {
  const auto& [near, far] = *ends_;
  if (opcode == IBV_WR_SEND) {
    ibv_recv_wr receive{0, nullptr, &remote, 1};
    ibv_recv_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_recv(far.qp.get(), &receive, &bad), 0);
  }
  ibv_send_wr request = near.request(opcode, far);
  request.sg_list = &local;
  request.num_sge = 1;
  request.wr.rdma = {remote.addr, remote.lkey};
  ibv_send_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_send(near.qp.get(), &request, &bad), 0);
  switch (near.next().status) {
    case IBV_WC_SUCCESS:
      return opcode != IBV_WR_SEND || far.next().status == IBV_WC_SUCCESS ? Outcome::ok
                                                                          : Outcome::other;
    case IBV_WC_LOC_PROT_ERR:
      return Outcome::local_protection;
    case IBV_WC_REM_ACCESS_ERR:
      return Outcome::remote_access;
    default:
      return Outcome::other;
  }
}

}  // namespace cuda_stand_in::test
