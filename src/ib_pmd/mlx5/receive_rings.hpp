#pragma once

// The layouts here are those of <infiniband/mlx5dv.h>. Every field is big-endian.

#include <utility>

#include <infiniband/mlx5dv.h>

#include "base/codec.hpp"
#include "base/cpu.hpp"
#include "ib_pmd/completion.hpp"

namespace railyard::ib::mlx5 {

/// A shared receive queue: a linked list whose tail the device never takes. Entry N always names
/// buffer N, so posting a buffer again only relinks its entry.
class ReceiveRing {
 public:
  /// The ring is empty, and has room for `most` buffers.
  static Result<ReceiveRing> take_over(ibv_srq& queue, unsigned most);

  /// Gives a new buffer. They come in order, from 0.
  void add(std::uint16_t index, const ibv_sge& memory);
  [[nodiscard]] std::byte* buffer(std::uint16_t index) const {
    constexpr std::size_t at = sizeof(mlx5_wqe_srq_next_seg) + offsetof(mlx5_wqe_data_seg, addr);
    return reinterpret_cast<std::byte*>(be64toh(load<std::uint64_t>(entry(index) + at)));
  }
  /// How many buffers have been given, modulo 65,536.
  [[nodiscard]] std::uint16_t given() const { return given_; }
  void give(std::uint16_t index) {
    std::byte* const link = std::exchange(tail_, entry(index));
    ++given_;
    store(link + offsetof(mlx5_wqe_srq_next_seg, next_wqe_index), htobe16(index));
  }
  /// Posts the buffers that have been given.
  void ring() {
    // Orders the links, and the reading of the buffers, before the device may refill those.
    dma_release_barrier();
    *record_ = htobe32(given_);
  }

 private:
  ReceiveRing() = default;

  [[nodiscard]] std::byte* entry(std::uint32_t index) const { return entries_ + index * stride_; }

  std::byte* entries_ = nullptr;
  std::size_t stride_ = 0;
  volatile std::uint32_t* record_ = nullptr;
  std::byte* tail_ = nullptr;
  std::uint16_t given_ = 0;
};

/// A completion queue. Once it is taken over, destroying a queue pair leaves its entries there.
class CompletionRing {
 public:
  static Result<CompletionRing> take_over(ibv_cq& queue);

  [[nodiscard]] bool empty() const {
    const unsigned owner =
        *reinterpret_cast<const volatile std::uint8_t*>(next_ + offsetof(mlx5_cqe64, op_own));
    // The owner bit flips on each lap.
    return ((owner ^ lap_) & MLX5_CQE_OWNER_MASK) != 0 || owner >> 4U == MLX5_CQE_INVALID;
  }
  /// Takes the next entry of a ring that is not empty. It stays valid until `release`.
  const mlx5_cqe64& pop() {
    // Orders the owner bit before the rest of the entry, and before the frame that it announces.
    dma_read_barrier();
    const std::byte* const entry = std::exchange(next_, next_ + stride_);
    ++consumed_;
    if (next_ == end_) [[unlikely]] {
      next_ = entries_;
      lap_ ^= 1U;
    }
    return *reinterpret_cast<const mlx5_cqe64*>(entry);
  }
  /// Gives the entries that were popped back to the device.
  void release() {
    // Orders the reading of the entries before the record lets the device overwrite them.
    dma_release_barrier();
    records_[0] = htobe32(consumed_ & counter_mask);
  }

  static bool has_frame(const mlx5_cqe64& entry) {
    return entry.op_own >> 4U == MLX5_CQE_RESP_SEND_IMM;
  }
  static std::uint32_t token_of(const mlx5_cqe64& entry) { return be32toh(entry.imm_inval_pkey); }
  static std::uint32_t size_of(const mlx5_cqe64& entry) { return be32toh(entry.byte_cnt); }
  static std::uint16_t buffer_of(const mlx5_cqe64& entry) { return be16toh(entry.wqe_counter); }
  /// The device may have put a short frame into the entry instead of into its buffer.
  static Bytes frame_of(const mlx5_cqe64& entry, const ReceiveRing& receives) {
    const auto* start = reinterpret_cast<const std::byte*>(&entry);
    if ((entry.op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64)) == 0) {
      start = receives.buffer(buffer_of(entry));
    } else if ((entry.op_own & MLX5_INLINE_SCATTER_32) == 0) [[unlikely]] {
      start -= sizeof entry;
    }
    return {start, size_of(entry)};
  }
  /// Gives the completion as verbs would, with its frame in its buffer. The id of a send is only
  /// the low 16 bits of the number of its WQE's first block.
  static Completion decode(const mlx5_cqe64& entry, const ReceiveRing& receives);

  /// Asks for an event at the next completion. libmlx5 cannot do that, since it has lost count.
  void arm();
  /// Call it for each event that was read from the completion channel.
  void on_event() { ++events_; }

 private:
  static constexpr std::uint32_t counter_mask = 0xff'ffff;

  CompletionRing() = default;

  static void decode_failure(const mlx5_cqe64& entry, Completion& into);

  const std::byte* next_ = nullptr;
  unsigned lap_ = 0;  ///< the owner bit that `next_` has once the device has written it
  const std::byte* entries_ = nullptr;  ///< with entries of 128 bytes, the first one's second half
  const std::byte* end_ = nullptr;
  std::size_t stride_ = 0;
  std::uint32_t consumed_ = 0;
  volatile std::uint32_t* records_ = nullptr;
  std::byte* registers_ = nullptr;
  std::uint32_t number_ = 0;
  std::uint32_t events_ = 0;
};

}  // namespace railyard::ib::mlx5
