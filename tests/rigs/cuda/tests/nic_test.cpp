// The model's devices on the stand-in's memory.
#include <csignal>

#include "tests/gpu.hpp"
#include "tests/link.hpp"
#include "tests/tool.hpp"

namespace cuda_stand_in::test {
namespace {

using Registration = std::unique_ptr<ibv_mr, int (*)(ibv_mr*)>;
using Outcome = Link::Outcome;

constexpr std::uint32_t length = 1000;

class Nic : public Gpu {
 public:
  ~Nic() override { EXPECT_EQ(control.count("nic_mappings"), 0); }

 protected:
  [[nodiscard]] unsigned rights() const {
    return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
           (link.can_write() ? IBV_ACCESS_REMOTE_WRITE : 0);
  }

  [[nodiscard]] Registration by_peermem(int side, CUdeviceptr memory) const {
    return {
        ibv_reg_mr_iova2(link.pd(side), reinterpret_cast<void*>(memory), length, memory, rights()),
        ibv_dereg_mr};
  }

  [[nodiscard]] Registration by_dma_buf(int side, CUdeviceptr memory) const {
    const std::size_t lead = memory % page;
    const int fd = dma_buf(memory - lead, (lead + length + page - 1) / page * page);
    Registration made(
        ibv_reg_dmabuf_mr(link.pd(side), lead, length, memory, fd, static_cast<int>(rights())),
        ibv_dereg_mr);
    close(fd);
    return made;
  }

  [[nodiscard]] ibv_sge on_host(int side, std::uint32_t size = length) const {
    return {address_of(link.host(side)->addr), size, link.host(side)->lkey};
  }

  [[nodiscard]] Bytes host_bytes(int side) const {
    const auto* const begin = static_cast<std::uint8_t*>(link.host(side)->addr);
    return {begin, begin + length};
  }

  static void flush() {
    EXPECT_CU(cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                         CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
  }

  Link link;
};

TEST_F(Nic, WhatItWritesShowsAfterAFlushOfThatGpu) {
  CUcontext other = nullptr;
  EXPECT_CU(cuDevicePrimaryCtxRetain(&other, 1));
  for (const auto opcode : {IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE}) {
    if (opcode == IBV_WR_RDMA_WRITE && !link.can_write()) {
      continue;
    }
    const bool reads = opcode == IBV_WR_RDMA_READ;
    const CUdeviceptr memory = two_chunks(true) + chunk - 300;
    EXPECT_CU(cuMemsetD8(memory, 0, length));
    const auto mr = by_dma_buf(reads ? 0 : 1, memory);
    ASSERT_TRUE(mr);
    const ibv_sge gpu{memory, length, mr->lkey};
    EXPECT_EQ(link.transfer(opcode, reads ? gpu : on_host(0), reads ? on_host(1) : gpu),
              Outcome::ok);
    EXPECT_CU(cuCtxPushCurrent(other));
    flush();
    EXPECT_CU(cuCtxPopCurrent(nullptr));
    EXPECT_CU(cuMemsetD8(memory, 7, 1));
    Bytes stale(length, 0);
    Bytes fresh = host_bytes(reads ? 1 : 0);
    stale[0] = fresh[0] = 7;
    EXPECT_EQ(contents(memory, length), stale);
    flush();
    EXPECT_EQ(contents(memory, length), fresh);
  }
  EXPECT_CU(cuDevicePrimaryCtxRelease(1));
}

using LateWrites = Nic;

TEST_F(LateWrites, ArePushedByAReadOfTheGpuAndNotByOneOfTheHost) {
  const CUdeviceptr memory = filled(length, 0);
  const auto mr = by_peermem(1, memory);
  const Bytes sent = host_bytes(0);
  ASSERT_EQ(link.transfer(IBV_WR_RDMA_WRITE, on_host(0), {memory, length, mr->rkey}), Outcome::ok);
  ASSERT_EQ(link.transfer(IBV_WR_RDMA_READ, on_host(0, 1), on_host(1, 1)), Outcome::ok);
  flush();
  EXPECT_EQ(contents(memory, length), Bytes(length, 0));
  ASSERT_EQ(link.transfer(IBV_WR_RDMA_READ, on_host(0, 1), {memory, 1, mr->rkey}), Outcome::ok);
  flush();
  EXPECT_EQ(contents(memory, length), sent);
}

TEST_F(Nic, AnOrderedGpuNeedsNoFlush) {
  const CUdeviceptr memory = filled(length, 0);
  const auto mr = by_peermem(0, memory);
  control.set("ordering", "owner");
  EXPECT_EQ(link.transfer(IBV_WR_RDMA_READ, {memory, length, mr->lkey}, on_host(1)), Outcome::ok);
  control.set("ordering", "none");
  EXPECT_EQ(contents(memory, length), host_bytes(1));
}

TEST_F(Nic, ADmaBufOutlivesItsAllocationAndPeermemDoesNot) {
  const std::uint64_t dma_bufs = vnic::test::figure(1, "dma_buf_registrations");
  const std::uint64_t peermems = vnic::test::figure(1, "peermem_registrations");
  const CUdeviceptr memory = filled(length, 5);
  const auto kept = by_dma_buf(1, memory);
  const auto revoked = by_peermem(1, memory);
  EXPECT_EQ(vnic::test::figure(1, "dma_buf_registrations"), dma_bufs + 1);
  EXPECT_EQ(vnic::test::figure(1, "peermem_registrations"), peermems + 1);
  EXPECT_CU(cuMemFree(memory));
  EXPECT_EQ(filled(length, 6), memory);
  EXPECT_EQ(link.transfer(IBV_WR_RDMA_READ, on_host(0), {memory, length, kept->rkey}), Outcome::ok);
  EXPECT_EQ(host_bytes(0), Bytes(length, 5));
  EXPECT_EQ(link.transfer(IBV_WR_RDMA_READ, on_host(0), {memory, length, revoked->rkey}),
            Outcome::remote_access);
}

TEST_F(Nic, ABrokenMappingFaults) {
  const CUdeviceptr memory = filled(length, 5);
  const auto mr = by_dma_buf(0, memory);
  EXPECT_EQ(link.transfer(IBV_WR_SEND, {memory, length, mr->lkey}, on_host(1)), Outcome::ok);
  EXPECT_EQ(host_bytes(1), Bytes(length, 5));
  control.break_mappings(memory);
  EXPECT_EQ(link.transfer(IBV_WR_SEND, {memory, length, mr->lkey}, on_host(1)),
            Outcome::local_protection);
}

TEST_F(Nic, RegistrationIsRefusedWithAReason) {
  const CUdeviceptr memory = filled(chunk, 5);
  const auto refusal = [](const auto& mr) { return mr ? 0 : errno; };
  const int fd = dma_buf(memory, page);
  EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(link.pd(0), 0, 0, 0, -1, 0)), EBADF);
  EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(link.pd(0), 0, 8, memory + 8, fd, 0)), EINVAL);
  EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(link.pd(0), 0, page + 1, memory, fd, 0)), EINVAL);
  close(fd);
  EXPECT_EQ(refusal(by_peermem(0, two_chunks(false))), EFAULT);
  control.set("peermem", "0");
  EXPECT_EQ(refusal(by_peermem(0, memory)), EFAULT);
  control.set("peermem", "1");

  control.set("bar1", "65536");
  auto first = by_peermem(0, memory);
  EXPECT_EQ(refusal(by_peermem(1, memory)), 0);
  EXPECT_EQ(refusal(by_peermem(0, memory + 65536)), ENOMEM);
  first.reset();
  EXPECT_EQ(refusal(by_peermem(0, memory + 65536)), 0);
  control.set("bar1", std::to_string(forever).c_str());
}

// Only mlx5 puts a short message in its completion, from where the provider copies it.
using Mlx5Nic = Nic;

TEST_F(Mlx5Nic, ScatterToCqeCrashes) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto receive_one_byte = [this] {
    std::signal(SIGSEGV, SIG_DFL);  // not a sanitizer's
    const CUdeviceptr memory = filled(length, 0);
    const auto mr = by_dma_buf(1, memory);
    std::fprintf(stderr, "key %u\n", mr->lkey);
    return link.transfer(IBV_WR_SEND, on_host(0, 1), {memory, length, mr->lkey});
  };
  EXPECT_EXIT(receive_one_byte(), testing::KilledBySignal(SIGSEGV), "key");
}

}  // namespace
}  // namespace cuda_stand_in::test
