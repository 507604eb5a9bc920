// One end of a connection, on a host with two mlx5 devices. meson.build gives the host's options.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include <gtest/gtest.h>
#include <infiniband/mlx5dv.h>

#include "tests/tool.hpp"

namespace vnic::test {

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

template <class T>
Owned<T> own(T* object, int (*destroy)(T*)) {
  if (!object) {
    throw std::system_error(errno, std::generic_category());
  }
  return {object, destroy};
}

template <class Condition>
void await(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("the condition never held");
    }
    std::this_thread::yield();
  }
}

Owned<ibv_context> open_device(int device);
bool readable(int fd);

/// Has --cut or --port-down in force while it lives.
class Outage {
 public:
  Outage(const std::string& begin, std::string end) : end_(std::move(end)) { tool(begin); }
  Outage(const Outage&) = delete;
  Outage& operator=(const Outage&) = delete;
  ~Outage() { tool(end_); }

 private:
  std::string end_;
};

struct End {
  static constexpr std::uint32_t depth = 64;
  static constexpr std::uint32_t first_psn = 0xff'fff0;

  struct Options {
    int device = 0;
    ibv_qp_type type = IBV_QPT_RC;
    bool srq = false;
    bool thread_domain = false;
    bool scatter = true;
    int cq_depth = 4 * depth;
  };

  explicit End(Options wanted);

  /// Another like `qp`, in INIT.
  [[nodiscard]] Owned<ibv_qp> make_qp() const;
  [[nodiscard]] Owned<ibv_srq> make_srq(ibv_pd& domain) const;
  /// What leads to a QP of this end.
  [[nodiscard]] ibv_qp_attr path(const ibv_qp* to = nullptr) const;
  [[nodiscard]] ibv_sge part(std::size_t offset, std::uint32_t length) const;
  void receive(std::uint64_t id, std::uint32_t length = 4096, ibv_srq* queue = nullptr) const;
  /// Signalled. It names the start of the peer's memory, and the peer's SRQ.
  [[nodiscard]] ibv_send_wr request(ibv_wr_opcode opcode, const End& peer) const;
  void post(ibv_send_wr request, std::uint32_t length, ibv_qp* on = nullptr) const;
  [[nodiscard]] ibv_wc next() const;
  [[nodiscard]] bool idle() const;
  [[nodiscard]] ibv_event_type next_event() const;
  [[nodiscard]] ibv_qp_state state() const;

  Options options;
  /// It begins with a pattern that differs between the devices.
  std::vector<std::uint8_t> memory;
  Owned<ibv_context> context;
  Owned<ibv_pd> pd;
  Owned<ibv_mr> mr;
  Owned<ibv_comp_channel> channel;
  Owned<ibv_cq> cq;
  Owned<ibv_td> thread_domain{nullptr, nullptr};
  Owned<ibv_pd> parent{nullptr, nullptr};
  Owned<ibv_xrcd> xrcd{nullptr, nullptr};
  Owned<ibv_srq> srq{nullptr, nullptr};
  Owned<ibv_qp> qp{nullptr, nullptr};
};

inline constexpr int rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

/// From INIT to RTS.
void aim(ibv_qp& qp, ibv_qp_attr path);
void join(const End& one, const End& other);

}  // namespace vnic::test
