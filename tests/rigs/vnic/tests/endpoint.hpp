// A small verbs program's worth of objects, for observing the model from outside.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

namespace vnic::test {

struct Destroy {
  void operator()(ibv_context* context) const { ibv_close_device(context); }
  void operator()(ibv_pd* pd) const { ibv_dealloc_pd(pd); }
  void operator()(ibv_mr* mr) const { ibv_dereg_mr(mr); }
  void operator()(ibv_comp_channel* channel) const { ibv_destroy_comp_channel(channel); }
  void operator()(ibv_cq_ex* cq) const { ibv_destroy_cq(ibv_cq_ex_to_cq(cq)); }
  void operator()(ibv_qp* qp) const { ibv_destroy_qp(qp); }
  void operator()(ibv_ah* ah) const { ibv_destroy_ah(ah); }
};

template <class T>
using Owned = std::unique_ptr<T, Destroy>;

inline constexpr std::uint32_t usual_qkey = 0x1234;
inline constexpr std::uint64_t receive_id = 1 << 30;

/// All that another endpoint needs. It is plain data, so it can come from another process.
struct Address {
  ibv_gid gid;
  std::uint32_t qp;
  std::uint32_t qkey;
  std::uint32_t rkey;
  std::uint64_t memory;
};

struct Completion {
  std::uint64_t id;
  std::uint32_t error;  // the vendor's code
  ibv_wc_opcode opcode;
  std::uint32_t length;
  std::uint32_t immediate;
  std::uint32_t source_qp;
  std::uint32_t slid;
  std::optional<ibv_gid> source;
};

struct Setup {
  int device = 0;
  std::size_t memory = 1 << 16;
  std::uint32_t depth = 256;
  std::uint32_t cq_depth = 512;
  std::optional<std::uint8_t> rnr_retry{};
  bool ready = true;  // or else its QP stays in RESET
};

/// Throws after a minute.
void wait_until(const std::function<bool()>& condition);

/// What an endpoint's memory holds at first. It is never zero.
inline std::uint8_t pattern(std::size_t offset) {
  return static_cast<std::uint8_t>(1 + (offset + offset / 4096) % 251);
}

/// A context with one SRD queue pair and one registration. It uses all that the device has.
struct Endpoint {
  explicit Endpoint(const Setup& wanted = {});

  void create_qp();
  [[nodiscard]] int modify(ibv_qp_attr attributes, int mask) const;
  [[nodiscard]] ibv_qp_state state() const;
  [[nodiscard]] bool can_write() const { return (operations & IBV_QP_EX_WITH_RDMA_WRITE) != 0; }
  [[nodiscard]] Address address() const;
  [[nodiscard]] Owned<ibv_ah> make_ah(const ibv_gid& gid) const;
  /// Makes `ah`, and aims all later work at this peer.
  void aim_at(const Address& target);

  [[nodiscard]] ibv_sge part(std::size_t offset, std::size_t length) const;
  void receive(std::size_t count = 1, std::size_t length = 64) const;
  /// Rings one doorbell for `count` requests, whose ids and immediates count from 0.
  void post(ibv_wr_opcode opcode, ibv_sge local, std::uint32_t count = 1) const;

  [[nodiscard]] std::optional<Completion> poll() const;
  [[nodiscard]] Completion next() const;
  /// Posts one request, and returns its vendor error.
  [[nodiscard]] std::uint32_t outcome(ibv_wr_opcode opcode, std::size_t length = 8) const;

  Setup setup;
  std::vector<std::uint8_t> memory;
  Owned<ibv_context> context;
  efadv_device_attr abilities{};
  std::uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  Owned<ibv_pd> pd;
  Owned<ibv_mr> mr;
  Owned<ibv_comp_channel> channel;
  Owned<ibv_cq_ex> cq;
  Owned<ibv_ah> ah;
  Owned<ibv_qp> qp;
  Address peer{};
};

}  // namespace vnic::test
