#include "ib_pmd/buffers.hpp"

namespace railyard::ib {

SendPool::SendPool(const Queues& queues)
    : buffers_(queues.send_buffers),
      reserve_(queues.send_buffers / 4),
      scratch_(queues.scratch()),
      scratch_key_(queues.region->lkey) {
  for (unsigned index = queues.first_send_buffer(); SendBuffer & buffer : buffers_) {
    buffer.sge = queues.buffer(index++);
    buffer.request.opcode = IBV_WR_SEND_WITH_IMM;
    buffer.request.sg_list = &buffer.sge;
    buffer.request.num_sge = 1;
    give(buffer);
  }
}

ReceivePool::ReceivePool(Queues& queues)
    : memory_(queues.memory.get()),
      ring_(queues.direct() ? &*queues.receive_ring : nullptr),
      queue_(queues.receives.get()),
      buffers_(queues.direct() ? 0 : queues.receive_buffers) {
  for (unsigned index = 0; index < buffers_.size(); ++index) {
    Buffer& buffer = buffers_[index];
    buffer.sge = queues.buffer(index);
    buffer.request.wr_id = receive_flag | index;
    buffer.request.sg_list = &buffer.sge;
    buffer.request.num_sge = 1;
    give(buffer.request.wr_id);
  }
}

void ReceivePool::reclaim(std::uint64_t sequence) {
  constexpr std::uint64_t one_more_time = std::uint64_t{1} << 32U;
  const std::uint64_t end = std::min(sequence, latest_used_);
  for (Buffer& buffer : buffers_) {
    if (buffer.sequence < end) {
      buffer.request.wr_id = (buffer.request.wr_id + one_more_time) | receive_flag;
      give(buffer.request.wr_id);
    }
  }
  reclaimed_at_ = posts_;
}

}  // namespace railyard::ib
