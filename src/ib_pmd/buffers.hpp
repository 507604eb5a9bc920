#pragma once

// A port's buffers, as its worker keeps track of them. Each has a ready-made work request.

#include <cstdint>
#include <utility>
#include <vector>

#include "ib_pmd/queues.hpp"

namespace railyard::ib {

// A failed completion does not say what it was for, so its `wr_id` must. That of a send, read or
// write is its number on its lane.
inline constexpr std::uint64_t receive_flag = std::uint64_t{1} << 63U;
inline constexpr std::uint64_t drain_marker = receive_flag - 1;

struct SendBuffer {
  ibv_send_wr request{};
  ibv_sge piece{};
  SendBuffer* next = nullptr;

  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(piece.addr); }
};

/// Send buffers, oldest first.
class SendList {
 public:
  [[nodiscard]] SendBuffer* front() const { return front_; }
  /// Only of a list that is not empty.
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

/// What a port's lanes share in order to send: buffers, and entries of the completion queue.
class SendPool : Immovable {
 public:
  explicit SendPool(const Queues& queues);

  /// For a lane that has `held` already. The more it has, the more must be left, and a quarter is
  /// kept for lanes that have none: so stalled peers cannot stop the others.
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

  /// Remembers that a lane was turned away, so that the next `give` counts as work.
  void note_shortage() { wanted_ = true; }
  [[nodiscard]] bool room_returned() const { return room_returned_; }
  void forget_shortage() { wanted_ = room_returned_ = false; }

  unsigned spare_entries = shared_entries;

 private:
  std::vector<SendBuffer> buffers_;
  SendBuffer* free_ = nullptr;
  unsigned free_count_ = 0;
  unsigned reserve_;
  bool wanted_ = false;
  bool room_returned_ = false;
};

/// The buffers of the shared receive queue.
class ReceivePool : Immovable {
 public:
  /// All of them wait for the first `post`.
  explicit ReceivePool(const Queues& queues);

  [[nodiscard]] Bytes frame(const ibv_wc& completion) const {
    const Buffer& buffer = buffers_[completion.wr_id & ~receive_flag];
    return {reinterpret_cast<const std::byte*>(buffer.piece.addr), completion.byte_len};
  }
  void give(std::uint64_t id) {
    ibv_recv_wr& request = buffers_[id & ~receive_flag].request;
    request.next = std::exchange(unposted_, &request);
  }
  /// Returns an errno. What the device refused is tried again by the next call.
  int post() {
    ibv_recv_wr* const first = std::exchange(unposted_, nullptr);
    ibv_recv_wr* refused = nullptr;
    const int error = first != nullptr ? ibv_post_srq_recv(queue_, first, &refused) : 0;
    if (error != 0) [[unlikely]] {
      unposted_ = refused;
    }
    return error;
  }

 private:
  struct Buffer {
    ibv_recv_wr request{};
    ibv_sge piece{};
  };

  ibv_srq* queue_;
  std::vector<Buffer> buffers_;
  ibv_recv_wr* unposted_ = nullptr;
};

}  // namespace railyard::ib
