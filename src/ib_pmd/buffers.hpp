#pragma once

// The buffers of an `SrqGroup`, which its worker owns. Each has a ready-made work request.

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "ib_pmd/queues.hpp"

namespace railyard::ib {

class Lane;

struct SendBuffer {
  ibv_send_wr request{};
  ibv_sge sge{};
  SendBuffer* next = nullptr;
  Lane* lane = nullptr;

  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(sge.addr); }
};

/// Send buffers, oldest first.
class SendList {
 public:
  [[nodiscard]] SendBuffer* front() const { return front_; }
  /// The list must not be empty.
  [[nodiscard]] SendBuffer& back() const { return *back_; }

  void push_back(SendBuffer& buffer) {
    buffer.next = nullptr;
    (front_ == nullptr ? front_ : back_->next) = &buffer;
    back_ = &buffer;
  }
  SendBuffer& pop_front() { return *std::exchange(front_, front_->next); }

 private:
  SendBuffer* front_ = nullptr;
  SendBuffer* back_ = nullptr;
};

/// What a group's lanes share in order to send: buffers, and entries of the completion queue.
class SendPool : Immovable {
 public:
  explicit SendPool(const Queues& queues);

  /// Gives a buffer to a lane that has `held` already, or null. The more it has, the more must be
  /// left, and a quarter is kept for lanes that have none. So stalled peers cannot stop the others.
  SendBuffer* take(unsigned held) {
    if (free_count_ <= (held == 0 ? 0 : held + reserve_)) {
      return nullptr;
    }
    --free_count_;
    return std::exchange(free_, free_->next);
  }
  void give(SendBuffer& buffer) {
    buffer.next = std::exchange(free_, &buffer);
    ++free_count_;
    room_returned_ = wanted_;
  }

  /// Remembers that a lane found no room, so that the next `give` counts as work.
  void note_shortage() { wanted_ = true; }
  [[nodiscard]] bool room_returned() const { return room_returned_; }
  void forget_shortage() { wanted_ = room_returned_ = false; }

  /// Makes the read that follows `write` to its last byte.
  [[nodiscard]] pmd::Copy read_back(const pmd::Copy& write) const {
    return {scratch_, scratch_key_, write.remote + write.size - 1, write.remote_key, 1};
  }

  unsigned spare_entries = shared_entries;

 private:
  std::vector<SendBuffer> buffers_;
  SendBuffer* free_ = nullptr;
  unsigned free_count_ = 0;
  unsigned reserve_;
  std::byte* scratch_;
  std::uint32_t scratch_key_;
  bool wanted_ = false;
  bool room_returned_ = false;
};

/// The buffers of the shared receive queue.
class ReceivePool : Immovable {
 public:
  /// All buffers wait for the first `post`.
  explicit ReceivePool(Queues& queues);

  [[nodiscard]] Bytes frame(const Completion& completion) const {
    return {memory_ + index_of(completion.id) * pmd::standard_frame_size, completion.size};
  }
  /// Takes a buffer back for the next `post`. With verbs, returns the sequence number that the
  /// buffer had; those count from 1, in the order of posting.
  std::uint64_t give(std::uint64_t id) {
    if (ring_ != nullptr) {
      ring_->give(static_cast<std::uint16_t>(id));
      return 0;
    }
    Buffer& buffer = buffers_[index_of(id)];
    buffer.request.next = nullptr;
    (unposted_ == nullptr ? unposted_ : last_unposted_->next) = &buffer.request;
    last_unposted_ = &buffer.request;
    latest_used_ = std::max(latest_used_, buffer.sequence);
    return std::exchange(buffer.sequence, ++posts_);
  }
  /// False for a completion that comes after its buffer was reclaimed.
  [[nodiscard]] bool expects(std::uint64_t id) const {
    return ring_ != nullptr || buffers_[index_of(id)].request.wr_id == id;
  }
  /// Posts the buffers that were given, and returns an errno. The next call retries what was
  /// refused.
  int post() {
    if (ring_ != nullptr) {
      ring_->ring();
      return 0;
    }
    ibv_recv_wr* const first = std::exchange(unposted_, nullptr);
    ibv_recv_wr* refused = nullptr;
    const int error = first != nullptr ? ibv_post_srq_recv(queue_, first, &refused) : 0;
    if (error != 0) [[unlikely]] {
      unposted_ = refused;
    }
    return error;
  }

  /// Whether as many buffers as there are have been used since the last `reclaim`.
  [[nodiscard]] bool lap_ended() const { return posts_ - reclaimed_at_ >= buffers_.size(); }
  /// Gives back the buffers from before `sequence` that the device took and never completed. The
  /// device must take its buffers in order.
  void reclaim(std::uint64_t sequence);

 private:
  struct Buffer {
    ibv_recv_wr request{};
    ibv_sge sge{};
    std::uint64_t sequence = 0;
  };

  static std::uint32_t index_of(std::uint64_t id) { return static_cast<std::uint32_t>(id); }

  const std::byte* memory_;
  mlx5::ReceiveRing* ring_;  ///< null with verbs, which the members below are for
  ibv_srq* queue_;
  std::vector<Buffer> buffers_;
  ibv_recv_wr* unposted_ = nullptr;
  ibv_recv_wr* last_unposted_ = nullptr;
  std::uint64_t posts_ = 0;
  std::uint64_t latest_used_ = 0;
  std::uint64_t reclaimed_at_ = 0;
};

}  // namespace railyard::ib
