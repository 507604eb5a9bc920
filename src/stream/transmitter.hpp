#pragma once

#include <optional>

#include "base/copy_short.hpp"
#include "stream/context.hpp"
#include "stream/counts.hpp"
#include "stream/lane_set.hpp"
#include "stream/listener.hpp"

namespace railyard {

/// CRC-32C. `bytes` is aligned to 8.
std::uint32_t checksum(Bytes bytes);

/// The sending half of a stream. A frame is built once, in its lane's memory, between `begin` and
/// `commit`; if the lane can fail, the transmit ring keeps a copy.
///
/// Credits, the choice of lane and room in the ring are settled ahead for a run of short frames,
/// the *window*. So a frame in the window tests one word, and whatever is rare closes the window.
class Transmitter : public Scheduled, public Counts {
 public:
  /// The most that one step of a bulk transfer moves.
  static constexpr std::size_t slice_size = pmd::max_copy_size;
  /// A part of a session stops for this poll once it has moved this much, since the worker's other
  /// sessions wait meanwhile.
  static constexpr std::size_t quantum = 256 * kib;
  /// The longest body of a frame in the window: a tagged message with a short payload.
  static constexpr std::size_t short_body = 24 + short_copy_size;

  /// Where a frame's body is to be written. It is false if there is no room.
  struct Room {
    explicit operator bool() const { return in_window || body != nullptr; }

    std::byte* body;
    bool in_window;
  };

  [[nodiscard]] StreamListener& listener() const { return listener_; }
  [[nodiscard]] const LaneSet& lanes() const { return lanes_; }
  [[nodiscard]] LaneSet& lanes() { return lanes_; }
  [[nodiscard]] TxRing& ring() { return ring_; }

  /// Whether frames other than the session's own greeting may be sent.
  [[nodiscard]] bool may_send() const { return may_send_; }
  void set_may_send(bool may) {
    may_send_ = may;
    close_window();
  }
  /// Sends later frames by the long way, until a frame of messages opens the window again.
  void close_window() { window_end_ = next_number() - 1; }
  [[nodiscard]] bool fits_window(std::size_t size) const {
    return size <= short_body && wire::before(next_number(), window_end_) &&
           outlet_->is_ready_for(sizeof(wire::Header) + size);
  }

  /// Room for a body of `size` bytes, unless credits, lanes or their room are short.
  Room begin(wire::Kind kind, std::size_t size) {
    if (fits_window(size)) [[likely]] {
      return {outlet_->claim(sizeof(wire::Header) + size) + sizeof(wire::Header), true};
    }
    return {make_room(kind, size), false};
  }

  /// Copies a payload into the room that `begin` gave.
  void fill(std::byte* to, Bytes payload) const {
    if (payload.size() <= short_copy_size) {
      copy_short(to, payload);
    } else {
      fill_long(*lane_, to, payload);
    }
  }

  /// Sends the first `size` bytes of the room, which hold so many `messages` for the counters.
  /// Inside a poll, frames leave together at its end.
  void commit(Room room, wire::Kind kind, std::size_t size, std::uint8_t flags = 0,
              unsigned messages = 0) {
    const std::uint32_t number = next_number();
    uncounted_bytes_ += sizeof(wire::Header) + size;
    note_kind(kind, messages);
    if (!room.in_window) [[unlikely]] {
      commit_outside_window(room.body, kind, size, flags);
      return;
    }
    flags |= window_flags_;
    write_header(room.body - sizeof(wire::Header), number, kind, flags, number + 1);
    if (keeps_frames_) {
      TxRing::Entry& entry = ring_.push(number, kind, size, flags);
      copy_short(entry.body(), {room.body, size});
      entry.lane = lane_;
      entry.serial = lane_->stats.on_short_sent(sizeof(wire::Header) + size);
    }
    schedule();
    outlet_->commit(sizeof(wire::Header) + size, flush_mode(kind));
  }

  /// Sends a whole small frame, if there is room.
  bool send(wire::Kind kind, Bytes body = {}, std::uint8_t flags = 0);
  /// Sends the first of `source` and says how much; nothing if there is no room. `flags_at_end` are
  /// set if that is all of it.
  std::optional<std::size_t> send_data(wire::Kind kind, const wire::Data& where, Source source,
                                       const Placement& buffers, std::uint8_t flags_at_end = 0);
  /// Leaves bytes of the last `send_data` out of the counters, which have them already.
  void uncount(std::size_t size) { uncounted_bytes_ -= size; }
  /// Sends a frame that has no number, with its body padded with zeros to `padded_size`.
  bool signal(LaneState& lane, wire::Kind kind, Bytes body, std::size_t padded_size = 0);
  /// Sends again what is due and has room. True if it stopped only to keep the poll short.
  bool resend();
  /// Pushes out the frames that drivers hold back, and brings the lanes' counters up to date.
  void flush() {
    if (uncounted_bytes_ != 0 || unflushed_) {
      flush_lanes();
    }
  }

  [[nodiscard]] unsigned spendable(wire::Kind kind) const {
    const unsigned kept = wire::is_request(kind) ? reserve_ : 0;
    return std::max(available(), kept) - kept;
  }
  /// Whether requests must leave half of the credits, and not just `credit-reserve`.
  void reserve_half(bool wanted);
  /// Pays the part of a frame's price that its length does not show.
  void spend(unsigned credits) {
    credit_end_ -= credits;
    close_window();
  }
  /// Returns credits beyond the base to the peer's pool.
  void give_back_credits();
  /// Gives an empty ring's buffer back to the worker.
  void release_ring();

  /// The longest body that is worth waiting for room for.
  [[nodiscard]] std::size_t longest_body() const;
  /// How much of a body small messages may share.
  [[nodiscard]] std::size_t longest_batch() const {
    const LaneState* const lane = lanes_.primary();
    return lane != nullptr && lane->congestion
               ? std::min(lane->longest_unsplit_body(), wire::credit_size)
               : wire::credit_size;
  }
  [[nodiscard]] bool has_undelivered_messages() const {
    const std::uint32_t undelivered = next_number() - peer_delivered_;
    return undelivered > (others_end_ == next_number() ? others_end_ - others_begin_ : 0);
  }

  /// The lane has no room, so the session must be served again once a port has done some work.
  void note_stall(LaneState& lane);
  bool take_stall() { return std::exchange(stalled_, false); }

 protected:
  Transmitter(WorkerContext& worker, StreamListener& listener)
      : Scheduled(worker),
        reserve_(worker.settings().credit_reserve),
        listener_(listener),
        lanes_(worker.numa_node()) {}

  /// Claims room for a body on this lane, without using the window.
  std::byte* claim(LaneState& lane, std::size_t size);
  /// Sends a claimed body under a header of its own, whose `number` is not a new one.
  void send_again(LaneState& lane, std::byte* body, std::size_t size, std::uint32_t number,
                  wire::Kind kind, std::uint8_t flags);
  /// Acknowledgements have brought credits, or room in the ring. A window that has only been used
  /// up ends at the next number, and a closed one before it. The next acknowledgement is usually
  /// a quarter of the credits away.
  void extend_window() {
    if (!wire::before(window_end_, next_number()) &&
        (window_flags_ != 0 || window_end_ - next_number() < peak_ / 4)) {
      open_window();
    }
  }
  void update_counters();

 private:
  /// How far a replay in fragments got before its lane ran out of room.
  struct Cut {
    std::uint32_t number = 0;
    LaneId lane = 0;
    std::uint16_t next_index = 0;
  };

  /// Frames of other kinds are sent only by a service, which flushes.
  [[nodiscard]] pmd::Flush flush_mode(wire::Kind kind) const {
    return kind != wire::Kind::messages || worker_.polling() ? pmd::Flush::later : pmd::Flush::now;
  }
  /// A frame of one message, which the counters assume, stores nothing here.
  void note_kind(wire::Kind kind, unsigned messages) {
    if (messages != 1) {
      counted_end_ += 1 - messages;
    }
    if (kind != wire::Kind::messages) {
      others_begin_ = others_end_ == next_number() ? others_begin_ : next_number();
      others_end_ = next_number() + 1;
    }
  }

  std::byte* make_room(wire::Kind kind, std::size_t size);
  std::byte* claim_for_new(LaneState& lane, wire::Kind kind, std::size_t size, std::size_t kept);
  void open_window();
  void commit_outside_window(std::byte* body, wire::Kind kind, std::size_t size,
                             std::uint8_t flags);
  std::uint8_t number_frame(std::byte* body, wire::Kind kind, std::size_t size, std::uint8_t flags);
  static void fill_long(LaneState& lane, std::byte* to, Bytes payload);
  void send_claimed(LaneState& lane, std::byte* body, std::size_t size, pmd::Flush flush);
  void send_with_bulk(LaneState& lane, std::byte* body, std::size_t size, Bytes bulk);
  bool resend(TxRing::Entry& entry, LaneState& lane);
  bool resend_in_fragments(TxRing::Entry& entry, LaneState& lane);
  void count_credit_stall();
  void flush_lanes();

  // The window. Frames before `window_end_` may leave by `lane_`, which took the last new frame.
  std::uint32_t window_end_ = UINT32_MAX;
  std::uint8_t window_flags_ = 0;
  bool keeps_frames_ = false;
  bool may_send_ = false;
  bool unflushed_ = false;
  pmd::Lane* outlet_ = nullptr;
  LaneState* lane_ = nullptr;

  // What has left by `lane_`, and is not yet in its counters.
  std::size_t uncounted_bytes_ = 0;
  std::uint32_t counted_end_ = 0;  ///< `next_number`, less the messages

  unsigned reserve_;
  // The latest run of frames that hold no messages.
  std::uint32_t others_begin_ = 0;
  std::uint32_t others_end_ = 0;
  std::uint32_t last_credit_request_ = 0;
  std::optional<std::uint32_t> starved_at_;  ///< the frame that last waited for credits
  Cut cut_;
  bool stalled_ = false;

 protected:
  StreamListener& listener_;
  TxRing ring_;
  LaneSet lanes_;
};

}  // namespace railyard
