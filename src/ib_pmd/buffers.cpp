#include "ib_pmd/buffers.hpp"

namespace railyard::ib {

SendPool::SendPool(const Queues& queues)
    : buffers_(queues.send_buffers), reserve_(queues.send_buffers / 4) {
  for (unsigned index = queues.receive_buffers; SendBuffer & buffer : buffers_) {
    buffer.piece = queues.buffer(index++);
    buffer.request.opcode = IBV_WR_SEND;
    buffer.request.sg_list = &buffer.piece;
    buffer.request.num_sge = 1;
    give(buffer);
  }
}

ReceivePool::ReceivePool(const Queues& queues)
    : queue_(queues.receives.get()), buffers_(queues.receive_buffers) {
  for (unsigned index = 0; index < buffers_.size(); ++index) {
    Buffer& buffer = buffers_[index];
    buffer.piece = queues.buffer(index);
    buffer.request.wr_id = receive_flag | index;
    buffer.request.sg_list = &buffer.piece;
    buffer.request.num_sge = 1;
    give(buffer.request.wr_id);
  }
}

}  // namespace railyard::ib
