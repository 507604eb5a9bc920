#pragma once

// The layouts here are those of <infiniband/mlx5dv.h>. Every field is big-endian.

#include <span>

#include <infiniband/mlx5dv.h>

#include "base/codec.hpp"
#include "base/cpu.hpp"
#include "ib_pmd/completion.hpp"
#include "pmd/rail.hpp"

namespace railyard::ib::mlx5 {

/// A shared receive queue: a linked list, whose tail the device never takes. Entry N always names
/// buffer N, so posting one again is only relinking it.
class ReceiveRing {
 public:
  /// Uses `count` + 1 buffers from `first` on, and posts `count` with the first `ring`.
  static Result<ReceiveRing> take_over(ibv_srq& queue, const ibv_sge& first, unsigned count);

  void give(std::uint32_t index) {
    store(entry(tail_) + offsetof(mlx5_wqe_srq_next_seg, next_wqe_index),
          htobe16(static_cast<std::uint16_t>(index)));
    tail_ = index;
    ++given_;
  }
  void ring() {
    if (given_ != posted_) {
      posted_ = given_;
      // The links, and our reading of the buffers, before the record lets the device refill them.
      dma_release_barrier();
      *record_ = htobe32(posted_);
    }
  }

 private:
  ReceiveRing() = default;

  [[nodiscard]] std::byte* entry(std::uint32_t index) const { return entries_ + index * stride_; }

  std::byte* entries_ = nullptr;
  std::size_t stride_ = 0;
  volatile std::uint32_t* record_ = nullptr;
  std::uint32_t tail_ = 0;
  std::uint16_t given_ = 0;
  std::uint16_t posted_ = 0;
};

/// A completion queue. Once it is taken over, destroying a queue pair leaves its entries there.
class CompletionRing {
 public:
  /// `buffers` are the receive ring's, for frames that arrive inside their completions.
  static Result<CompletionRing> take_over(ibv_cq& queue, std::byte* buffers);

  /// A send's id is only the low 16 bits of its request's first block.
  unsigned poll(std::span<Completion> into) {
    const mlx5_cqe64* entry = next();
    if (entry == nullptr) [[likely]] {
      return 0;
    }
    unsigned count = 0;
    do {
      // The owner bit before the rest of the entry, and before the frame that it announces.
      dma_read_barrier();
      read(*entry, into[count++]);
      ++consumed_;
    } while (count < into.size() && (entry = next()) != nullptr);
    // Our reading of the entries before the record lets the device overwrite them.
    dma_release_barrier();
    records_[0] = htobe32(consumed_ & counter_mask);
    return count;
  }

  /// Asks for an event at the next completion. libmlx5 cannot, since it has lost count.
  void arm();
  /// For each event that was read from the channel.
  void on_event() { ++events_; }

 private:
  static constexpr std::uint32_t counter_mask = 0xff'ffff;

  CompletionRing() = default;

  [[nodiscard]] const mlx5_cqe64* next() const {
    const auto* const entry =
        reinterpret_cast<const mlx5_cqe64*>(entries_ + (consumed_ & (count_ - 1)) * stride_);
    const unsigned owner = *static_cast<const volatile std::uint8_t*>(&entry->op_own);
    // The owner bit flips on each lap.
    const bool ours = ((owner & MLX5_CQE_OWNER_MASK) != 0) == ((consumed_ & count_) != 0);
    return ours && owner >> 4U != MLX5_CQE_INVALID ? entry : nullptr;
  }

  void read(const mlx5_cqe64& entry, Completion& into) const {
    const unsigned opcode = entry.op_own >> 4U;
    const std::uint16_t index = be16toh(entry.wqe_counter);
    into.id = index;
    into.qp_num = be32toh(entry.sop_drop_qpn) & counter_mask;
    into.status = IBV_WC_SUCCESS;
    if (opcode == MLX5_CQE_RESP_SEND_IMM) [[likely]] {
      into.id |= receive_flag;
      into.size = be32toh(entry.byte_cnt);
      into.token = be32toh(entry.imm_inval_pkey);
      const auto* const start = reinterpret_cast<const std::byte*>(&entry);
      std::byte* const buffer = buffers_ + index * pmd::standard_frame_size;
      if ((entry.op_own & MLX5_INLINE_SCATTER_32) != 0) {
        std::memcpy(buffer, start, 32);
      } else if ((entry.op_own & MLX5_INLINE_SCATTER_64) != 0) {
        std::memcpy(buffer, start - sizeof entry, sizeof entry);
      }
    } else if (opcode != MLX5_CQE_REQ) [[unlikely]] {
      read_failure(entry, into);
    }
  }
  static void read_failure(const mlx5_cqe64& entry, Completion& into);

  const std::byte* entries_ = nullptr;  ///< with entries of 128 bytes, the first one's second half
  std::size_t stride_ = 0;
  std::uint32_t count_ = 0;
  std::uint32_t consumed_ = 0;
  volatile std::uint32_t* records_ = nullptr;
  std::byte* buffers_ = nullptr;
  std::byte* registers_ = nullptr;
  std::uint32_t number_ = 0;
  std::uint32_t events_ = 0;
};

}  // namespace railyard::ib::mlx5
