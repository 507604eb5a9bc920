// Queues that the program has taken over, so that it makes no call to post or to poll.
#include <atomic>
#include <map>

#include "tests/mlx5/end.hpp"

namespace vnic::test {
namespace {

using Words = std::array<std::uint64_t, 8>;

/// Writes 8 bytes by RDMA with each WQE.
struct Sender {
  Sender(const End& from, ibv_qp& taken, const End& to) : near(from), far(to), qp(taken) {
    mlx5dv_obj objects{};
    objects.qp = {&qp, &queue};
    EXPECT_EQ(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP), 0);
  }

  Words write(std::size_t offset = 0) {
    struct {
      mlx5_wqe_ctrl_seg control;
      mlx5_wqe_raddr_seg remote;
      mlx5_wqe_data_seg data;
      mlx5_wqe_data_seg unused;
    } wqe{};
    mlx5dv_set_ctrl_seg(&wqe.control, posted, MLX5_OPCODE_RDMA_WRITE, 0, qp.qp_num,
                        MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
    wqe.remote = {htobe64(far.part(offset, 0).addr), htobe32(far.mr->rkey), 0};
    mlx5dv_set_data_seg(&wqe.data, 8, near.mr->lkey, near.part(offset, 0).addr);
    return static_cast<Words*>(queue.sq.buf)[posted++ % queue.sq.wqe_cnt] =
               std::bit_cast<Words>(wqe);
  }

  void record() const { std::atomic_ref(queue.dbrec[MLX5_SND_DBR]) = htobe32(posted); }

  /// All of it is a BlueFlame copy.
  void ring(const Words& wqe, std::size_t words = 1) const {
    for (std::size_t i = 0; i < words; ++i) {
      std::atomic_ref(static_cast<std::uint64_t*>(queue.bf.reg)[i]) = wqe[i];
    }
  }

  void send(std::size_t words = 1) {
    const Words wqe = write();
    record();
    ring(wqe, words);
  }

  const End& near;
  const End& far;
  ibv_qp& qp;
  mlx5dv_qp queue{};
  std::uint16_t posted = 0;
};

struct Direct : testing::Test {
  Direct() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    join(near, far);
    mlx5dv_obj objects{};
    objects.cq = {near.cq.get(), &completions};
    EXPECT_EQ(mlx5dv_init_obj(&objects, MLX5DV_OBJ_CQ), 0);
  }

  mlx5_cqe64 next(int opcode = MLX5_CQE_REQ, bool publish = true) {
    mlx5_cqe64& entry = static_cast<mlx5_cqe64*>(completions.buf)[polled % completions.cqe_cnt];
    const int lap = (polled & completions.cqe_cnt) != 0 ? 1 : 0;
    await([&] {
      const std::uint8_t last = std::atomic_ref(entry.op_own);
      return last >> 4 != MLX5_CQE_INVALID && (last & 1) == lap;
    });
    const mlx5_cqe64 copy = entry;
    EXPECT_EQ(copy.op_own >> 4, opcode);
    ++polled;
    if (publish) {
      std::atomic_ref(*completions.dbrec) = htobe32(polled & 0xff'ffff);
    }
    return copy;
  }

  /// Gives the device time for a whole operation on another connection.
  static void let_it_run() {
    const End other({});
    aim(*other.qp, other.path());
    other.post(other.request(IBV_WR_RDMA_WRITE, other), 8);
    ASSERT_EQ(other.next().status, IBV_WC_SUCCESS);
  }

  /// Two QPs share a register, in bursts of both kinds of doorbell.
  void run_past_the_wrap() {
    const auto near_qp = near.make_qp();
    const auto far_qp = far.make_qp();
    aim(*near_qp, far.path(far_qp.get()));
    aim(*far_qp, near.path(near_qp.get()));
    Sender second(near, *near_qp, far);
    ASSERT_EQ(second.queue.bf.reg, sender.queue.bf.reg);
    std::map<std::uint32_t, std::uint16_t> expected;
    for (std::uint32_t done = 0; done < 70'000; done += End::depth) {
      second.send(8);
      for (std::uint32_t i = 0; i < End::depth; ++i) {
        sender.send(i % 2 == 0 ? 1 : 8);
      }
      for (std::uint32_t i = 0; i <= End::depth; ++i) {
        const mlx5_cqe64 entry = next();
        ASSERT_EQ(be16toh(entry.wqe_counter), expected[entry.sop_drop_qpn]++);
      }
    }
  }

  End near{{.device = 0, .thread_domain = true}};
  End far{{.device = 1}};
  Sender sender{near, *near.qp, far};
  mlx5dv_cq completions{};
  std::uint32_t polled = 0;
};

struct Disordered : Direct {};

TEST_F(Disordered, CountersWrapAndNoDoorbellIsMissed) { run_past_the_wrap(); }

TEST_F(Direct, ASendWaitsForItsOwnDoorbell) {
  const Words first = sender.write(0);
  const Words second = sender.write(8);
  sender.record();
  let_it_run();
  EXPECT_NE(far.memory[0], near.memory[0]);
  sender.ring(first);
  next();
  let_it_run();
  EXPECT_EQ(far.memory[0], near.memory[0]);
  EXPECT_NE(far.memory[8], near.memory[8]);
  sender.ring(second);
  next();
  EXPECT_EQ(far.memory[8], near.memory[8]);
}

TEST_F(Direct, AnErrorFlushesWhatIsOnlyInTheRecord) {
  const Words first = sender.write(near.memory.size());
  sender.write();
  sender.record();
  sender.ring(first);
  EXPECT_EQ(std::bit_cast<mlx5_err_cqe>(next(MLX5_CQE_REQ_ERR)).syndrome, 0x04);
  EXPECT_EQ(std::bit_cast<mlx5_err_cqe>(next(MLX5_CQE_REQ_ERR)).syndrome, 0x05);
}

TEST_F(Direct, ACqIsArmedByItsRecordAndItsRegister) {
  const std::uint64_t request = MLX5_CQ_DB_REQ_NOT;
  std::atomic_ref(completions.dbrec[1]) = htobe32(request);
  sender.send();
  next();
  let_it_run();
  EXPECT_FALSE(readable(near.channel->fd));
  std::atomic_ref(static_cast<std::uint64_t*>(completions.cq_uar)[MLX5_CQ_DOORBELL / 8]) =
      htobe64(request << 32 | completions.cqn);
  await([&] { return readable(near.channel->fd); });
}

TEST_F(Direct, ADoorbellWithoutItsRecordAborts) {
  EXPECT_DEATH((sender.ring(sender.write()), next()), "write the record first");
}

TEST_F(Direct, ABlueFlameCopyThatDiffersAborts) {
  const auto send_another_address = [&] {
    const Words wqe = sender.write();
    sender.record();
    static_cast<std::uint64_t*>(sender.queue.bf.reg)[2] = ~wqe[2];
    sender.ring(wqe);
    next();
  };
  EXPECT_DEATH(send_another_address(), "differs from its WQE at byte 16");
}

TEST_F(Direct, AnOverflowingSendQueueAborts) {
  const auto overflow = [&] {
    sender.posted = static_cast<std::uint16_t>(sender.queue.sq.wqe_cnt);
    sender.send();
    next();
  };
  EXPECT_DEATH(overflow(), "send queue has overflowed");
}

TEST_F(Direct, ACqWhoseRecordIsNeverWrittenAborts) {
  const auto overflow = [&] {
    for (std::uint32_t i = 0; i <= completions.cqe_cnt; ++i) {
      sender.send();
      next(MLX5_CQE_REQ, false);
    }
  };
  EXPECT_DEATH(overflow(), "CQ of 512 entries overflowed");
}

}  // namespace
}  // namespace vnic::test
