#pragma once

// The buffers of an `SrqGroup`, which its worker owns.

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "ib_pmd/queues.hpp"
#include "verbs/send_pool.hpp"

namespace railyard::ib {

class Lane;

/// It has a ready-made work request.
struct SendBuffer : Immovable {
  explicit SendBuffer(const ibv_sge& memory) : sge(memory) {
    request.opcode = IBV_WR_SEND_WITH_IMM;
    request.sg_list = &sge;
    request.num_sge = 1;
  }

  ibv_send_wr request{};
  ibv_sge sge;
  SendBuffer* next = nullptr;
  Lane* lane = nullptr;
};

using SendList = verbs::SendList<SendBuffer>;

/// What a group's lanes share in order to send: buffers, and entries of the completion queue.
struct SendRoom {
  explicit SendRoom(const Queues& queues)
      : buffers(queues.send_buffers), scratch(queues.send_buffers->scratch()) {}

  void give(SendBuffer& buffer) {
    buffers.give(buffer);
    returned = wanted;
  }
  /// Makes the read that follows `write` to its last byte.
  [[nodiscard]] pmd::Copy read_back(const pmd::Copy& write) const {
    return {verbs::data_of(scratch), scratch.lkey, write.remote + write.size - 1, write.remote_key,
            1};
  }

  verbs::SendPool<SendBuffer> buffers;
  const ibv_sge scratch;
  unsigned spare_entries = shared_entries;
  /// Once a lane has found no room, the next buffer that comes back counts as work.
  bool wanted = false;
  bool returned = false;
};

/// Keeps the shared receive queue filled, through verbs or mlx5's ring.
class ReceiveQueue : Immovable {
 public:
  explicit ReceiveQueue(Queues& queues);

  /// Gives the buffers that have been registered since the last call.
  void adopt_new();
  [[nodiscard]] Bytes frame(const Completion& completion) const {
    return {verbs::data_of(pool.memory_of(completion.id)), completion.size};
  }
  /// Takes a buffer back for the next `post`. With verbs, returns the sequence number that the
  /// buffer had; those count from 1, in the order of posting.
  std::uint64_t give(std::uint64_t id) {
    if (ring_ != nullptr) {
      ring_->give(static_cast<std::uint16_t>(id));
      return 0;
    }
    pool.give(id);
    const Use last = std::exchange(uses_[verbs::ReceivePool::index_of(id)], {id, ++posts_});
    latest_used_ = std::max(latest_used_, last.sequence);
    return last.sequence;
  }
  /// False for a completion that comes after its buffer was reclaimed.
  [[nodiscard]] bool expects(std::uint64_t id) const {
    return ring_ != nullptr || uses_[verbs::ReceivePool::index_of(id)].id == id;
  }
  /// Posts the buffers that were given, and returns an errno.
  int post() {
    if (ring_ != nullptr) {
      ring_->ring();
      return 0;
    }
    return pool.post(queue_);
  }

  /// Whether as many buffers as there are have been used since the last `reclaim`.
  [[nodiscard]] bool lap_ended() const { return posts_ - reclaimed_at_ >= uses_.size(); }
  /// Gives back the buffers from before `sequence` that the device took and never completed. The
  /// device must take its buffers in order.
  void reclaim(std::uint64_t sequence);

  verbs::ReceivePool pool;

 private:
  /// A buffer's latest posting. Above its index, the id counts how often it was reclaimed.
  struct Use {
    std::uint64_t id = 0;
    std::uint64_t sequence = 0;
  };

  mlx5::ReceiveRing* ring_;  ///< null with verbs, which the members below are for
  ibv_srq& queue_;
  std::vector<Use> uses_;
  std::uint64_t posts_ = 0;
  std::uint64_t latest_used_ = 0;
  std::uint64_t reclaimed_at_ = 0;
};

}  // namespace railyard::ib
