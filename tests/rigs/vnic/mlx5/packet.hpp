// What mlx5 models say to each other. It is not the real wire format.
#pragma once

#include "core/wire.hpp"
#include "mlx5/queues.hpp"

namespace vnic::mlx5 {

/// The header. Each reliable request is answered by a copy with a syndrome. Where hardware would
/// keep silent the syndrome says so, so that a slow process is never taken for a lost packet.
struct Packet {
  [[nodiscard]] bool is_read() const { return opcode == MLX5_OPCODE_RDMA_READ; }
  [[nodiscard]] bool is_send() const {
    return opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_SEND_IMM;
  }
  [[nodiscard]] bool is_last() const { return offset + piece == length; }

  std::uint64_t attempt;
  std::uint64_t address;
  std::uint32_t key;  // remote, or a datagram's qkey
  std::uint32_t length;
  std::uint32_t offset;
  std::uint32_t piece;
  std::uint32_t mtu;  // a piece stands for packets of this size
  std::uint32_t psn;
  std::uint32_t srq;
  std::uint32_t immediate;
  std::uint32_t from_qp;
  std::uint32_t to_qp;
  Place from;
  Place to;
  std::uint16_t slid;
  std::uint16_t dlid;
  std::uint8_t type;  // of the sender's QP
  std::uint8_t opcode;
  std::uint8_t sl;
  std::uint8_t rnr_timer;
  Syndrome syndrome;
  bool is_answer;
  bool solicited;
  bool global;
  Framing framing;
  std::array<std::uint8_t, 3> padding;
};
static_assert(std::has_unique_object_representations_v<Packet> &&
              sizeof(Packet) <= Wire::max_header);

}  // namespace vnic::mlx5
