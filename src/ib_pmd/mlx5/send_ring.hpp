#pragma once

// The layouts here are those of <infiniband/mlx5dv.h>. Every field is big-endian.

#include <array>
#include <cstring>

#include <infiniband/mlx5dv.h>

#include "base/codec.hpp"
#include "base/cpu.hpp"
#include "ib_pmd/completion.hpp"
#include "pmd/remote_memory.hpp"

namespace railyard::ib::mlx5 {

inline constexpr std::size_t block_size = MLX5_SEND_WQE_BB;
inline constexpr std::size_t segment_size = 16;
static_assert(block_size == 64 && sizeof(mlx5_wqe_ctrl_seg) == segment_size &&
              sizeof(mlx5_wqe_raddr_seg) == segment_size &&
              sizeof(mlx5_wqe_data_seg) == segment_size && sizeof(mlx5_wqe_inl_data_seg) == 4);

/// A frame that travels inside its work request, built in place behind the parts of that request
/// which are the same each time. The ring is no place to build it: there it would be misaligned,
/// and could wrap.
class InlineWqe {
 public:
  static constexpr std::size_t max_frame_size = 128;
  static constexpr unsigned max_blocks = 3;

  InlineWqe() = default;
  InlineWqe(const ibv_qp& pair, Destination destination);

  [[nodiscard]] std::byte* frame() { return &bytes_[frame_offset]; }
  [[nodiscard]] const std::byte* request(std::size_t header_size) const {
    return bytes_.data() + frame_offset - header_size;
  }

 private:
  static constexpr std::size_t frame_offset = 40;

  alignas(8) std::array<std::byte, frame_offset + max_blocks * block_size> bytes_{};
};

/// A queue pair's send queue, which this side of the driver writes and libmlx5 never touches again.
/// Its owner counts the blocks, and keeps the ring from overflowing.
class SendRing {
 public:
  /// The queue pairs of a thread domain share a doorbell register, and so `half`, which says which
  /// of its two halves is next.
  static Result<SendRing> take_over(ibv_qp& pair, unsigned min_blocks, std::uint32_t& half);

  // Each writes a request at block `at`. All but the first take one block.

  /// Returns how many blocks it took.
  unsigned add_inline(std::uint64_t at, const InlineWqe& wqe, std::size_t size) {
    const std::size_t length = inline_header_ + size;
    const std::byte* const request = wqe.request(inline_header_);
    begin_inline(block(at), at, wqe, size);
    unsigned count = 1;
    for (; count * block_size < length; ++count) {
      std::memcpy(block(at + count), request + count * block_size, block_size);
    }
    return count;
  }
  /// A length of 0 sends nothing but the token.
  void add_send(std::uint64_t at, Destination destination, const ibv_sge& sge) {
    std::byte* const rest = begin(at, MLX5_OPCODE_SEND_IMM, sge.length != 0 ? 1 : 0, destination);
    put_data(rest, sge.addr, sge.length, sge.lkey);
  }
  void add_copy(std::uint64_t at, Destination destination, bool write, const pmd::Copy& copy) {
    std::byte* const rest = begin(at, write ? MLX5_OPCODE_RDMA_WRITE : MLX5_OPCODE_RDMA_READ, 2,
                                  {.token = 0, .srq = destination.srq});
    store(rest, mlx5_wqe_raddr_seg{.raddr = htobe64(copy.remote),
                                   .rkey = htobe32(static_cast<std::uint32_t>(copy.remote_key)),
                                   .reserved = 0});
    put_data(rest + segment_size, reinterpret_cast<std::uintptr_t>(copy.local),
             static_cast<std::uint32_t>(copy.size), static_cast<std::uint32_t>(copy.local_key));
  }
  void add_nothing(std::uint64_t at) {
    store(block(at), std::array<std::uint64_t, 2>{opening(at, MLX5_OPCODE_NOP, 1), 0});
  }

  /// Before its doorbell.
  void ask_for_completion(std::uint64_t at) {
    block(at)[offsetof(mlx5_wqe_ctrl_seg, fm_ce_se)] = std::byte{MLX5_WQE_CTRL_CQ_UPDATE};
  }

  /// Gives the device all before block `end`. `last` is the last request's first block.
  void ring(std::uint64_t last, std::uint64_t end, bool is_alone) {
    ring(end, [&](std::byte* doorbell) {
      if (!is_alone || end - last > blueflame_blocks_) {
        *reinterpret_cast<volatile std::uint64_t*>(doorbell) = load<std::uint64_t>(block(last));
        return;
      }
      // BlueFlame: the request itself, which saves the device from fetching it.
      for (std::uint64_t at = last; at != end; ++at) {
        write_block_to_device(doorbell + (at - last) * block_size, block(at));
      }
    });
  }

  /// `add_inline` and `ring` for a request of one block, which asks for no completion. False if it
  /// is longer, or there is no BlueFlame.
  bool send_alone(std::uint64_t at, const InlineWqe& wqe, std::size_t size) {
    if (size > longest_alone_) {
      return false;
    }
    std::byte* const request = block(at);
    begin_inline(request, at, wqe, size);
    ring(at + 1, [request](std::byte* doorbell) { write_block_to_device(doorbell, request); });
    return true;
  }

 private:
  SendRing() = default;

  [[nodiscard]] std::byte* block(std::uint64_t at) const {
    return blocks_ + (at & mask_) * block_size;
  }
  /// The first eight bytes of a control segment.
  [[nodiscard]] std::uint64_t opening(std::uint64_t at, unsigned opcode,
                                      std::size_t segments) const {
    return htobe64((at & 0xffffU) << 40U | std::uint64_t{opcode} << 32U | number_field_ | segments);
  }
  /// Writes the first block.
  void begin_inline(std::byte* first, std::uint64_t at, const InlineWqe& wqe,
                    std::size_t size) const {
    const std::size_t header = inline_header_;
    std::memcpy(first, wqe.request(header), block_size);
    // The image has the rest of the control segment.
    store(first + 1, htobe16(static_cast<std::uint16_t>(at)));
    first[7] = static_cast<std::byte>((header + size + segment_size - 1) / segment_size);
    store(first + header - sizeof(mlx5_wqe_inl_data_seg),
          htobe32(static_cast<std::uint32_t>(size) | MLX5_INLINE_SEG));
  }
  template <class Writer>
  void ring(std::uint64_t end, const Writer& write_doorbell) {
    // The requests before the record, which the device may read at any time.
    dma_write_barrier();
    *record_ = htobe32(static_cast<std::uint16_t>(end));
    // The record before the register, whose write-combining mapping no other barrier orders.
    flush_device_writes();
    write_doorbell(register_ + *half_);
    // The register's write out of the processor now, and not merged with the next one.
    flush_device_writes();
    *half_ ^= half_size_;
  }
  /// Returns where the request's `more` segments go.
  std::byte* begin(std::uint64_t at, unsigned opcode, std::size_t more, Destination destination) {
    std::byte* const first = block(at);
    const std::size_t header = inline_header_ - sizeof(mlx5_wqe_inl_data_seg);
    // On RC, the segment that follows overwrites XRC's.
    store(first,
          std::array<std::uint64_t, 4>{opening(at, opcode, header / segment_size + more),
                                       htobe64(destination.token), htobe32(destination.srq), 0});
    return first + header;
  }
  static void put_data(std::byte* place, std::uint64_t address, std::uint32_t size,
                       std::uint32_t lkey) {
    store(place, mlx5_wqe_data_seg{htobe32(size), htobe32(lkey), htobe64(address)});
  }

  std::byte* blocks_ = nullptr;
  std::uint64_t mask_ = 0;
  std::uint64_t number_field_ = 0;
  /// The control segment, XRC's segment if there is one, and the inline length.
  std::size_t inline_header_ = 0;
  volatile std::uint32_t* record_ = nullptr;
  std::byte* register_ = nullptr;
  std::uint32_t* half_ = nullptr;
  std::uint32_t half_size_ = 0;
  std::uint32_t blueflame_blocks_ = 0;
  std::size_t longest_alone_ = 0;
};

}  // namespace railyard::ib::mlx5
