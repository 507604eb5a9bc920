#pragma once

#include <array>

#include "ib_pmd/buffers.hpp"
#include "ib_pmd/mlx5/send_ring.hpp"

namespace railyard::ib {

/// A queue pair's requests, through verbs or written straight into mlx5's ring. One lane uses an RC
/// queue pair's, and many an XRC initiator's. The worker owns it.
///
/// A request's number is one more than the places before it, which are blocks in a ring and whole
/// requests in verbs. Its per-message code is in datapath.cpp.
class SendQueue : Immovable {
 public:
  /// What a frame can take.
  static constexpr unsigned frame_slots = mlx5::InlineWqe::max_blocks;

  SendQueue(ibv_qp* pair, unsigned depth, unsigned inline_size, std::optional<mlx5::SendRing> ring)
      : ring_(ring), pair_(pair), depth_(depth), inline_size_(inline_size) {}

  /// `on_refusal` gets the errno if verbs refuses a request.
  void start(SendPool& pool, Function<void(int)> on_refusal);

  [[nodiscard]] bool direct() const { return ring_.has_value(); }
  [[nodiscard]] bool has_room(unsigned slots) { return issued_ + slots <= limit_ || borrow(slots); }
  /// For a frame, without borrowing.
  [[nodiscard]] bool has_spare_room() const { return issued_ + frame_slots <= limit_; }

  // After either. Frames wait for `flush`.

  void add_wqe(const mlx5::InlineWqe& wqe, std::size_t size) {
    last_ = issued_;
    issued_ += ring_->add_inline(last_, wqe, size);
  }
  void add_frame(SendBuffer& buffer, std::size_t size, Destination destination);
  void flush() {
    if (!direct()) {
      post_frames();
    } else if (issued_ != rung_) {
      ring();
    }
  }
  /// `add_wqe` and `flush` in one, for the shortest frames. False if it did nothing.
  bool send_alone(const mlx5::InlineWqe& wqe, std::size_t size) {
    const std::uint64_t at = issued_;
    if (at != rung_ || at + 1 >= signal_at_ || !ring_->send_alone(at, wqe, size)) [[unlikely]] {
      return false;
    }
    issued_ = rung_ = at + 1;
    return true;
  }
  /// False if there is no room.
  bool send_copies(Lane& lane, Destination destination, bool write,
                   std::span<const pmd::Copy> copies, std::uint64_t cookie);
  bool send_token(Destination destination);

  /// Takes a completion of one of its requests, or of its marker.
  void complete(const Completion& completion);

  // The end, after the queue pair has gone to its error state.

  void stop();
  /// Every other completion comes before this one's. False if it was refused.
  bool post_marker();
  [[nodiscard]] bool marker_returned() const { return marker_returned_; }
  /// Gives back all that it holds.
  void finish();
  [[nodiscard]] bool finished() const { return finished_; }
  /// That of the first completion that failed other than by being flushed.
  [[nodiscard]] ibv_wc_status failure() const { return failure_; }
  /// Whether that was a copy of another lane's.
  [[nodiscard]] bool failed_for_other_than(const Lane& lane) const {
    return failed_lane_ != nullptr && failed_lane_ != &lane;
  }

 private:
  struct Batch {
    std::uint64_t first;
    std::uint64_t last;
    std::uint64_t cookie;
    Lane* lane;
  };

  bool borrow(unsigned slots);
  void return_cq_quota();
  /// Whether the last request must be signalled.
  bool take_signal() {
    if (issued_ < signal_at_) [[likely]] {
      return false;
    }
    signal_at_ = issued_ + signal_interval;
    return true;
  }
  void ring() {
    if (take_signal()) {
      ring_->ask_for_completion(last_);
    }
    const bool is_alone = std::exchange(rung_, issued_) == last_;
    ring_->ring(last_, issued_, is_alone);
  }
  void post_frames();
  void post_copies(Destination destination, bool write, std::span<const pmd::Copy> copies);
  int post(ibv_send_wr& first);
  void give_back(SendBuffer& buffer);
  void on_failure(std::uint64_t number, ibv_wc_status status);

  /// So short that a queue which is out of room always has a completion on its way.
  static constexpr unsigned signal_interval = 16;
  static_assert(signal_interval + 2 * frame_slots <= own_entries);

  std::uint64_t issued_ = 0;
  std::uint64_t limit_ = 0;  ///< what `issued_` may reach without borrowing
  std::uint64_t last_ = 0;   ///< the places before the last request
  std::uint64_t rung_ = 0;
  std::uint64_t signal_at_ = signal_interval;
  std::optional<mlx5::SendRing> ring_;

  std::uint64_t completed_ = 0;
  unsigned cq_quota_ = own_entries;  ///< of the completion queue's entries
  SendPool* pool_ = nullptr;
  SendList unposted_;
  SendList in_flight_;
  ibv_qp* pair_;
  unsigned depth_;
  unsigned inline_size_;

  std::uint64_t batches_posted_ = 0;
  std::uint64_t batches_completed_ = 0;
  std::array<Batch, 128> batches_{};

  Function<void(int)> on_refusal_;
  bool stopped_ = false;
  bool finished_ = false;
  std::uint64_t marker_ = 0;
  bool marker_returned_ = false;
  ibv_wc_status failure_ = IBV_WC_SUCCESS;
  const Lane* failed_lane_ = nullptr;  ///< only to compare
};

}  // namespace railyard::ib
