#pragma once

#include <array>

#include "base/list.hpp"
#include "ib_pmd/buffers.hpp"
#include "ib_pmd/mlx5/send_ring.hpp"

namespace railyard::ib {

/// A queue pair's work requests, posted through verbs or written straight into mlx5's ring. An RC
/// queue pair's serves one lane, and an XRC initiator's serves many. The worker owns it.
///
/// It counts in slots, which are blocks in mlx5's ring and whole requests in verbs. A request's
/// number is one more than the slots before it.
class SendQueue : Immovable {
 public:
  /// The most slots that one frame takes.
  static constexpr unsigned frame_slots = mlx5::InlineWqe::max_blocks;

  SendQueue(ibv_qp* pair, unsigned depth, unsigned inline_size, std::optional<mlx5::SendRing> ring)
      : ring_(ring), pair_(pair), depth_(depth), inline_size_(inline_size) {}

  /// `on_refusal` gets the errno if verbs refuses a request.
  void start(SendRoom& room, Function<void(int)> on_refusal);

  [[nodiscard]] bool direct() const { return ring_.has_value(); }
  /// The longest frame that can be sent without a buffer.
  [[nodiscard]] std::size_t max_inline() const {
    constexpr std::size_t in_wqe = mlx5::InlineWqe::max_frame_size;
    return direct() ? in_wqe : std::min<std::size_t>(in_wqe, inline_size_);
  }
  [[nodiscard]] bool has_room(unsigned slots) { return issued_ + slots <= limit_ || borrow(slots); }
  /// From now on the queue keeps room for a frame, or else calls `Lane::clear_ready`. It must have
  /// that room now.
  void keep_room_for(Lane& lane);

  // These four need room for a frame. The first two hold it back until `flush`.

  void add_buffer(SendBuffer& buffer, std::size_t size, Destination destination);
  void add_inline(mlx5::InlineWqe& wqe, std::size_t size) {
    last_ = issued_;
    issued_ += ring_->add_inline(last_, wqe.finish(last_, size), wqe.length(size));
    hold_back();
  }
  /// Does `add_inline` and `flush` in one. This is the fast path.
  void send_inline(mlx5::InlineWqe& wqe, std::size_t size) {
    const std::size_t length = wqe.length(size);
    if (issued_ >= plain_until_ || length > 2 * mlx5::block_size) [[unlikely]] {
      send_inline_with_upkeep(wqe, size);
    } else {
      post_inline(wqe, size);
    }
  }
  /// The same through verbs, for a frame of up to `max_inline` bytes.
  void send_inline(Bytes frame, Destination destination);

  void flush() {
    if (!direct()) {
      post_frames();
    } else if (held_ != 0) {
      ring();
    }
  }
  // These two return false if there is no room.

  bool send_copies(Lane& lane, Destination destination, bool write,
                   std::span<const pmd::Copy> copies, std::uint64_t cookie);
  bool send_token(Destination destination);

  /// Takes a completion of one of its requests, or of its marker.
  void complete(const Completion& completion);

  // These drain the queue, after the queue pair has gone to its error state.

  void stop();
  /// Posts the drain marker, a request that completes after all others. False if it was refused.
  bool post_marker();
  [[nodiscard]] bool marker_returned() const { return marker_returned_; }
  /// Gives back all buffers and borrowed entries, and abandons the batches.
  void finish();
  [[nodiscard]] bool finished() const { return finished_; }
  /// The status of the first completion that failed other than by being flushed.
  [[nodiscard]] ibv_wc_status failure() const { return failure_; }
  /// Whether the queue failed on a copy of another lane's.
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

  /// Posts a lone frame of one or two blocks.
  [[gnu::always_inline]] void post_inline(mlx5::InlineWqe& wqe, std::size_t size) {
    const std::uint64_t at = issued_;
    if (wqe.length(size) <= mlx5::block_size) {
      issued_ = at + 1;
      ring_->post<1>(at, wqe.finish(at, size));
    } else {
      issued_ = at + 2;
      ring_->post<2>(at, wqe.finish(at, size));
    }
  }
  void send_inline_with_upkeep(mlx5::InlineWqe& wqe, std::size_t size);
  void update_plain_until() {
    const std::uint64_t room_until = limit_ - std::min<std::uint64_t>(limit_, frame_slots + 1);
    plain_until_ = held_ != 0 ? 0 : std::min(signal_at_, room_until);
  }
  /// Counts a WQE that has been added to the ring.
  void hold_back() {
    ++held_;
    plain_until_ = 0;
    keep_room();
  }
  /// Runs after each request is added, so that a ready lane never has to ask for room.
  void keep_room() {
    if (issued_ + frame_slots > limit_) [[unlikely]] {
      borrow_or_clear_ready();
    }
  }
  void borrow_or_clear_ready();
  /// Takes entries of the completion queue from the pool, enough for `slots` more slots.
  bool borrow(unsigned slots);
  void return_cq_quota();
  /// Returns whether the last request must be signalled, and if so starts the next interval.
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
    ring_->ring(last_, issued_, std::exchange(held_, 0) == 1);
    update_plain_until();
  }
  void post_frames();
  bool post_unbuffered(Bytes frame, Destination destination);
  void add_copies(Destination destination, bool write, std::span<const pmd::Copy> copies);
  void post_copies(Destination destination, std::span<const pmd::Copy> writes,
                   std::span<const pmd::Copy> reads);
  int post(ibv_send_wr& first);
  void give_back(SendBuffer& buffer);
  void on_failure(std::uint64_t number, ibv_wc_status status);

  /// This is short enough that a full queue always has a completion on its way.
  static constexpr unsigned signal_interval = 16;
  static_assert(signal_interval + 1 + 2 * frame_slots <= own_entries);

  std::uint64_t issued_ = 0;
  /// While `issued_` is below this, an inline frame needs no upkeep: it is not signalled, follows
  /// no held frame, and leaves room for the next.
  std::uint64_t plain_until_ = 0;
  std::uint64_t limit_ = 0;  ///< what `issued_` may reach without borrowing
  std::uint64_t last_ = 0;   ///< the slots before the last request
  unsigned held_ = 0;        ///< the WQEs that wait for a doorbell
  std::uint64_t signal_at_ = signal_interval;
  std::optional<mlx5::SendRing> ring_;

  std::uint64_t completed_ = 0;
  unsigned cq_quota_ = own_entries;  ///< how many entries of the completion queue it may fill
  SendRoom* shared_room_ = nullptr;
  List<Lane> ready_lanes_;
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
  const Lane* failed_lane_ = nullptr;  ///< only compared, since it may have gone
};

}  // namespace railyard::ib
