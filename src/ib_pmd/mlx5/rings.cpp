// Taking the rings over from libmlx5, and the operations on them that are off the fast path.

#include <algorithm>

#include "base/errors.hpp"
#include "ib_pmd/mlx5/library.hpp"
#include "ib_pmd/mlx5/receive_rings.hpp"
#include "ib_pmd/mlx5/send_ring.hpp"

namespace railyard::ib::mlx5 {
namespace {

std::uint32_t header_size_of(const ibv_qp& pair) {
  return (pair.qp_type == IBV_QPT_XRC_SEND ? 2 : 1) * std::uint32_t{segment_size};
}

Error refused(std::string_view what, int number) {
  return system_error(fmt::format("take over a {} from libmlx5", what), number);
}

}  // namespace

InlineWqe::InlineWqe(const ibv_qp& pair, Destination destination)
    : header_size_(header_size_of(pair) + std::uint32_t{sizeof(mlx5_wqe_inl_data_seg)}) {
  static_assert(2 * segment_size + 4 + max_frame_size <= max_blocks * block_size);
  store(control(), std::array{htobe32(MLX5_OPCODE_SEND_IMM), htobe32(pair.qp_num << 8U)});
  store(control() + offsetof(mlx5_wqe_ctrl_seg, imm), htobe32(destination.token));
  if (pair.qp_type == IBV_QPT_XRC_SEND) {
    store(control() + segment_size, htobe32(destination.srq));
  }
}

Result<SendRing> SendRing::take_over(ibv_qp& pair, unsigned min_blocks,
                                     std::uint32_t& register_offset) {
  mlx5dv_qp layout{};
  mlx5dv_obj objects{};
  objects.qp = {.in = &pair, .out = &layout};
  if (const int error = library().init_obj(&objects, MLX5DV_OBJ_QP); error != 0) {
    return refused("send queue", error);
  }
  if (layout.sq.stride != block_size || layout.sq.wqe_cnt < min_blocks) {
    return refused("send queue", ERANGE);
  }
  SendRing ring;
  ring.blocks_ = static_cast<std::byte*>(layout.sq.buf);
  ring.mask_ = layout.sq.wqe_cnt - 1;
  ring.number_field_ = std::uint64_t{pair.qp_num} << 8U;
  ring.header_size_ = header_size_of(pair);
  ring.record_ = &layout.dbrec[MLX5_SND_DBR];
  ring.register_ = static_cast<std::byte*>(layout.bf.reg);
  ring.register_offset_ = &register_offset;
  ring.half_size_ = layout.bf.size;  // 0 without BlueFlame
  ring.blueflame_blocks_ = layout.bf.size / std::uint32_t{block_size};
  return ring;
}

Result<ReceiveRing> ReceiveRing::take_over(ibv_srq& queue, unsigned most) {
  mlx5dv_srq layout{};
  mlx5dv_obj objects{};
  objects.srq = {.in = &queue, .out = &layout};
  if (const int error = library().init_obj(&objects, MLX5DV_OBJ_SRQ); error != 0) {
    return refused("receive queue", error);
  }
  if (layout.head != 0 || layout.tail < most) {
    return refused("receive queue", ERANGE);
  }
  ReceiveRing ring;
  ring.entries_ = static_cast<std::byte*>(layout.buf);
  ring.stride_ = layout.stride;
  ring.record_ = layout.dbrec;
  ring.tail_ = ring.entry(0);
  return ring;
}

void ReceiveRing::add(std::uint16_t index, const ibv_sge& memory) {
  std::byte* const data = entry(index) + sizeof(mlx5_wqe_srq_next_seg);
  store(data,
        mlx5_wqe_data_seg{htobe32(memory.length), htobe32(memory.lkey), htobe64(memory.addr)});
  if (stride_ > 2 * segment_size) {
    store(data + segment_size, mlx5_wqe_data_seg{0, htobe32(MLX5_INVALID_LKEY), 0});
  }
  if (index != 0) {  // The first is the list's tail already.
    give(index);
  }
}

Result<CompletionRing> CompletionRing::take_over(ibv_cq& queue) {
  mlx5dv_cq layout{};
  mlx5dv_obj objects{};
  objects.cq = {.in = &queue, .out = &layout};
  if (const int error = library().init_obj(&objects, MLX5DV_OBJ_CQ); error != 0) {
    return refused("completion queue", error);
  }
  CompletionRing ring;
  ring.entries_ = static_cast<std::byte*>(layout.buf) + (layout.cqe_size - sizeof(mlx5_cqe64));
  ring.stride_ = layout.cqe_size;
  ring.next_ = ring.entries_;
  ring.end_ = ring.entries_ + std::size_t{layout.cqe_cnt} * layout.cqe_size;
  ring.records_ = layout.dbrec;
  ring.registers_ = static_cast<std::byte*>(layout.cq_uar);
  ring.number_ = layout.cqn;
  return ring;
}

void CompletionRing::arm() {
  const std::uint32_t request =
      (events_ & 3U) << 28U | MLX5_CQ_DB_REQ_NOT | (consumed_ & counter_mask);
  records_[1] = htobe32(request);
  // Orders the record before the register: the device reads the record if a doorbell is dropped.
  flush_device_writes();
  *reinterpret_cast<volatile std::uint64_t*>(registers_ + MLX5_CQ_DOORBELL) =
      htobe64(std::uint64_t{request} << 32U | number_);
  // Pushes the register's write out before the worker looks once more and sleeps.
  flush_device_writes();
}

Completion CompletionRing::decode(const mlx5_cqe64& entry, const ReceiveRing& receives) {
  Completion completion{.id = be16toh(entry.wqe_counter),
                        .qp_num = be32toh(entry.sop_drop_qpn) & counter_mask,
                        .status = IBV_WC_SUCCESS,
                        .size = size_of(entry),
                        .token = token_of(entry)};
  if (has_frame(entry)) {
    completion.id |= receive_flag;
    std::byte* const buffer = receives.buffer(buffer_of(entry));
    if (const Bytes frame = frame_of(entry, receives); frame.data() != buffer) {
      copy_bytes(buffer, frame);
    }
  } else if (entry.op_own >> 4U != MLX5_CQE_REQ) [[unlikely]] {
    decode_failure(entry, completion);
  }
  return completion;
}

void CompletionRing::decode_failure(const mlx5_cqe64& entry, Completion& into) {
  static constexpr auto statuses = std::to_array<std::pair<std::uint8_t, ibv_wc_status>>({
      {MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, IBV_WC_LOC_LEN_ERR},
      {MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR},
      {MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, IBV_WC_LOC_PROT_ERR},
      {MLX5_CQE_SYNDROME_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR},
      {MLX5_CQE_SYNDROME_BAD_RESP_ERR, IBV_WC_BAD_RESP_ERR},
      {MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR, IBV_WC_LOC_ACCESS_ERR},
      {MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, IBV_WC_REM_INV_REQ_ERR},
      {MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR},
      {MLX5_CQE_SYNDROME_REMOTE_OP_ERR, IBV_WC_REM_OP_ERR},
      {MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, IBV_WC_RETRY_EXC_ERR},
      {MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR},
      {MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR, IBV_WC_REM_ABORT_ERR},
  });
  const unsigned opcode = entry.op_own >> 4U;
  into.id |= opcode != MLX5_CQE_REQ_ERR ? receive_flag : 0;
  into.status = IBV_WC_REM_INV_REQ_ERR;  // This stands for a receive that is not a frame.
  if (opcode == MLX5_CQE_REQ_ERR || opcode == MLX5_CQE_RESP_ERR) {
    const auto syndrome = load<std::uint8_t>(reinterpret_cast<const std::byte*>(&entry) +
                                             offsetof(mlx5_err_cqe, syndrome));
    const auto* const known = std::ranges::find_if(
        statuses, [syndrome](const auto& status) { return status.first == syndrome; });
    into.status = known != statuses.end() ? known->second : IBV_WC_GENERAL_ERR;
  }
}

}  // namespace railyard::ib::mlx5
