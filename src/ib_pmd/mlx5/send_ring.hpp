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

/// One block of a send queue, held in vector registers.
struct Block {
  using Vector [[gnu::vector_size(segment_size), gnu::may_alias]] = long;

  static Block load(const std::byte* from) {
    const auto at = [from](std::size_t index) {
      Vector vector;
      std::memcpy(&vector, from + index * segment_size, segment_size);
      return vector;
    };
    return {at(0), at(1), at(2), at(3)};
  }
  /// Stores each byte once and in order, as a device's register needs and `memcpy` does not
  /// promise. `to` must be aligned to a block.
  void store_in_order(std::byte* to) const {
    auto* const vectors = reinterpret_cast<volatile Vector*>(to);
    vectors[0] = first;
    vectors[1] = second;
    vectors[2] = third;
    vectors[3] = fourth;
  }

  Vector first, second, third, fourth;
};

/// A lane's work queue entry (WQE) for a frame that is sent inline. The frame is built in place,
/// behind segments that are mostly the same each time. It is not built in the ring, because there
/// it would be misaligned, and could wrap.
class InlineWqe {
 public:
  static constexpr std::size_t max_frame_size = 128;
  static constexpr unsigned max_blocks = 3;

  InlineWqe(const ibv_qp& pair, Destination destination);

  [[nodiscard]] std::byte* frame() { return control() + header_size_; }
  /// The bytes that the WQE takes with a frame of `size` bytes.
  [[nodiscard]] std::size_t length(std::size_t size) const { return header_size_ + size; }

  void set_signalled(bool signalled) {
    control()[offsetof(mlx5_wqe_ctrl_seg, fm_ce_se)] =
        signalled ? std::byte{MLX5_WQE_CTRL_CQ_UPDATE} : std::byte{0};
  }
  /// Fills in the fields that depend on the frame and on the ring's block `at`. Returns the WQE.
  const std::byte* finish(std::uint64_t at, std::size_t size) {
    std::byte* const inline_length = frame() - sizeof(mlx5_wqe_inl_data_seg);
    const std::size_t segments = (length(size) + segment_size - 1) / segment_size;
    store(control() + index_offset, htobe16(static_cast<std::uint16_t>(at)));
    control()[segment_count_offset] = static_cast<std::byte>(segments);
    store(inline_length, htobe32(static_cast<std::uint32_t>(size) | MLX5_INLINE_SEG));
    return control();
  }

 private:
  static constexpr std::size_t index_offset = offsetof(mlx5_wqe_ctrl_seg, opmod_idx_opcode) + 1;
  static constexpr std::size_t segment_count_offset = offsetof(mlx5_wqe_ctrl_seg, qpn_ds) + 3;
  /// Either header ends 4 bytes past a multiple of 8, so this aligns the frame.
  static constexpr std::size_t control_offset = 4;

  [[nodiscard]] std::byte* control() { return &bytes_[control_offset]; }

  /// The control segment, XRC's segment if there is one, and the inline length.
  std::uint32_t header_size_;
  alignas(8) std::array<std::byte, control_offset + max_blocks * block_size> bytes_{};
};

/// A queue pair's send queue, which the driver writes and libmlx5 never touches again. Its owner
/// counts the blocks, and keeps the ring from overflowing.
class SendRing {
 public:
  /// The queue pairs of a thread domain share a doorbell register whose two halves are used in
  /// turn. So they also share `register_offset`, the offset of the next half.
  static Result<SendRing> take_over(ibv_qp& pair, unsigned min_blocks,
                                    std::uint32_t& register_offset);

  /// Copies a finished WQE of one or two blocks to block `at`, and rings the doorbell for it alone.
  template <unsigned count>
    requires(count == 1 || count == 2)
  void post(std::uint64_t at, const std::byte* wqe) {
    post_blocks<count>(at, Block::load(wqe), Block::load(wqe + (count - 1) * block_size));
  }

  // Each of these writes a WQE at block `at`, for a later `ring`. All but the first take one block.

  /// Copies a finished WQE of `length` bytes. Returns how many blocks it took.
  unsigned add_inline(std::uint64_t at, const std::byte* wqe, std::size_t length) {
    unsigned count = 0;
    do {
      std::memcpy(block(at + count), wqe + count * block_size, block_size);
    } while (++count * block_size < length);
    return count;
  }
  /// With a length of 0, it sends only the token.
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

  /// Makes the WQE at block `at` signalled. Call it before that WQE's doorbell.
  void ask_for_completion(std::uint64_t at) {
    block(at)[offsetof(mlx5_wqe_ctrl_seg, fm_ce_se)] = std::byte{MLX5_WQE_CTRL_CQ_UPDATE};
  }

  /// Gives the device all blocks before `end`. `last` is the first block of the last WQE, and
  /// `is_alone` says that no other WQE was waiting.
  void ring(std::uint64_t last, std::uint64_t end, bool is_alone) {
    std::byte* const doorbell = begin_doorbell(end);
    if (is_alone && end - last <= blueflame_blocks_) {
      // BlueFlame: writing the whole WQE saves the device from fetching it.
      for (std::uint64_t at = last; at != end; ++at) {
        Block::load(block(at)).store_in_order(doorbell + (at - last) * block_size);
      }
    } else {
      write_plain_doorbell(doorbell, block(last));
    }
    end_doorbell();
  }

 private:
  SendRing() = default;

  [[nodiscard]] std::byte* block(std::uint64_t at) const {
    return blocks_ + (at & mask_) * block_size;
  }
  /// The blocks are passed by value, so that they stay in registers for both of their copies.
  template <unsigned count>
  void post_blocks(std::uint64_t at, Block first, Block last) {
    std::byte* const first_place = block(at);
    std::byte* const last_place = block(at + count - 1);
    first.store_in_order(first_place);
    if constexpr (count == 2) {
      last.store_in_order(last_place);
    }
    std::byte* const doorbell = begin_doorbell(at + count);
    if (count <= blueflame_blocks_) [[likely]] {
      first.store_in_order(doorbell);
      if constexpr (count == 2) {
        last.store_in_order(doorbell + block_size);
      }
    } else {
      write_plain_doorbell(doorbell, first_place);
    }
    end_doorbell();
  }
  static void write_plain_doorbell(std::byte* doorbell, const std::byte* wqe) {
    *reinterpret_cast<volatile std::uint64_t*>(doorbell) = load<std::uint64_t>(wqe);
  }
  /// Returns the first eight bytes of a control segment.
  [[nodiscard]] std::uint64_t opening(std::uint64_t at, unsigned opcode,
                                      std::size_t segments) const {
    return htobe64((at & 0xffffU) << 40U | std::uint64_t{opcode} << 32U | number_field_ | segments);
  }
  /// Publishes the blocks before `end`. Returns the register to write, before `end_doorbell`.
  std::byte* begin_doorbell(std::uint64_t end) {
    // Orders the WQEs before the record, which the device may read at any time.
    dma_write_barrier();
    *record_ = htobe32(static_cast<std::uint16_t>(end));
    // Orders the record before the register, whose write-combining mapping no other barrier orders.
    flush_device_writes();
    return register_ + *register_offset_;
  }
  void end_doorbell() {
    // Pushes the register's write out now, so that it is not merged with the next one.
    flush_device_writes();
    *register_offset_ ^= half_size_;
  }
  /// Writes a WQE's header, and returns where its `more` other segments go.
  std::byte* begin(std::uint64_t at, unsigned opcode, std::size_t more, Destination destination) {
    std::byte* const first = block(at);
    const std::size_t header = header_size_;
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
  /// The control segment, and XRC's segment if there is one.
  std::size_t header_size_ = 0;
  volatile std::uint32_t* record_ = nullptr;
  std::byte* register_ = nullptr;
  std::uint32_t* register_offset_ = nullptr;
  std::uint32_t half_size_ = 0;
  std::uint32_t blueflame_blocks_ = 0;
};

}  // namespace railyard::ib::mlx5
