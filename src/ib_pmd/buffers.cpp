#include "ib_pmd/buffers.hpp"

namespace railyard::ib {

ReceiveQueue::ReceiveQueue(Queues& queues)
    : pool(queues.receive_buffers),
      ring_(queues.direct() ? &*queues.receive_ring : nullptr),
      queue_(*queues.receives) {
  adopt_new();
}

void ReceiveQueue::adopt_new() {
  pool.adopt_new([this](std::uint64_t id, const ibv_sge& memory) {
    if (ring_ != nullptr) {
      ring_->add(static_cast<std::uint16_t>(id), memory);
    } else {
      uses_.push_back({});
      give(id);
    }
  });
}

void ReceiveQueue::reclaim(std::uint64_t sequence) {
  constexpr std::uint64_t one_more_time = std::uint64_t{1} << 32U;
  const std::uint64_t end = std::min(sequence, latest_used_);
  for (const Use& use : uses_) {
    if (use.sequence < end) {
      give((use.id + one_more_time) | receive_flag);
    }
  }
  reclaimed_at_ = posts_;
}

}  // namespace railyard::ib
