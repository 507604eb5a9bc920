#pragma once

#include <utility>

#include "base/units.hpp"
#include "verbs/buffer_supply.hpp"

namespace railyard::verbs {

/// Marks the id of a receive, whose low half is its buffer's index. A completion's opcode is no
/// guide, since a failure has none.
inline constexpr std::uint64_t receive_flag = std::uint64_t{1} << 63U;

/// The buffers of a receive queue, each with a ready-made work request. A sender that finds none
/// posted must wait and try again, so the pool grows ahead of the credits that its lanes' peers are
/// given, and doubles after a burst that took three quarters of it. One thread owns it.
class ReceivePool : Immovable {
 public:
  /// It is empty until `adopt_new`.
  explicit ReceivePool(std::shared_ptr<BufferSupply> supply) : supply_(std::move(supply)) {
    buffers_.reserve(supply_->most());
  }

  /// Adds what the supply has registered, and calls `post(id, memory)` for each buffer, which may
  /// be `give`. Call it when woken.
  void adopt_new(const auto& post) {
    for (const ibv_sge& memory : supply_->take_new()) {
      const std::uint64_t id = receive_flag | buffers_.size();
      Buffer& buffer = buffers_.emplace_back(Buffer{.memory = memory});
      buffer.request.sg_list = &buffer.memory;
      buffer.request.num_sge = 1;
      post(id, memory);
    }
    high_water_ = size() - size() / 4;
  }

  [[nodiscard]] unsigned size() const { return static_cast<unsigned>(buffers_.size()); }
  static std::uint32_t index_of(std::uint64_t id) { return static_cast<std::uint32_t>(id); }
  [[nodiscard]] const ibv_sge& memory_of(std::uint64_t id) const {
    return buffers_[index_of(id)].memory;
  }

  /// Takes a buffer back for the next `post`, under this id.
  void give(std::uint64_t id) {
    ibv_recv_wr& request = buffers_[index_of(id)].request;
    request.wr_id = id;
    request.next = nullptr;
    (unposted_ == nullptr ? unposted_ : last_unposted_->next) = &request;
    last_unposted_ = &request;
  }
  // These post the buffers that were given, and return an errno. The next call retries what was
  // refused.
  int post(ibv_qp& queue) {
    ibv_recv_wr* const first = std::exchange(unposted_, nullptr);
    return first != nullptr ? ibv_post_recv(&queue, first, &unposted_) : 0;
  }
  int post(ibv_srq& queue) {
    ibv_recv_wr* const first = std::exchange(unposted_, nullptr);
    ibv_recv_wr* refused = nullptr;
    const int error = first != nullptr ? ibv_post_srq_recv(&queue, first, &refused) : 0;
    unposted_ = error != 0 ? refused : nullptr;
    return error;
  }

  /// Counts the receives of a poll. A burst lasts until the completion queue is empty. `kept`
  /// frames hold their buffers until their lanes are attached.
  void note_poll(unsigned received, bool caught_up, std::size_t kept) {
    burst_ += received;
    if (std::max(burst_, kept) >= high_water_) [[unlikely]] {
      supply_->grow_to(2 * size());
      burst_ = 0;
    }
    burst_ = caught_up ? 0 : burst_;
  }
  /// One lane's share of the frames that the pool must be able to hold has changed.
  void change_share(unsigned from, unsigned to) {
    expected_ += to - from;
    supply_->grow_to(static_cast<unsigned>(round_up(expected_ + spare, first_receive_buffers)));
  }

 private:
  struct Buffer {
    ibv_recv_wr request{};
    ibv_sge memory{};
  };

  /// These serve the credits that every session has, and frames that need none.
  static constexpr unsigned spare = first_receive_buffers / 2;

  std::vector<Buffer> buffers_;  ///< never moved, since requests point into it
  ibv_recv_wr* unposted_ = nullptr;
  ibv_recv_wr* last_unposted_ = nullptr;
  std::size_t burst_ = 0;
  std::size_t high_water_ = 0;
  unsigned expected_ = 0;
  std::shared_ptr<BufferSupply> supply_;
};

}  // namespace railyard::verbs
