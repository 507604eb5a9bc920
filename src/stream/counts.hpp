#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "stream/wire.hpp"

namespace railyard {

constexpr unsigned credits_for(std::size_t body_size) {
  return body_size <= wire::credit_size
             ? 1
             : static_cast<unsigned>((body_size + wire::credit_size - 1) / wire::credit_size);
}

/// The numbers, acknowledgements and credits that headers carry, as arithmetic alone. All are
/// cumulative, so a frame that is sent changes nothing here but the record of its own header.
class Counts {
 public:
  // What this side has sent, and may send.

  [[nodiscard]] std::uint32_t next_number() const { return told_.number; }
  /// Whether every frame before `number` has arrived.
  [[nodiscard]] bool received_up_to(std::uint32_t number) const {
    return !wire::before(peer_received_, number);
  }
  [[nodiscard]] bool was_delivered(std::uint32_t number) const {
    return wire::before(number, peer_delivered_);
  }
  [[nodiscard]] std::uint32_t last_delivered() const { return peer_delivered_ - 1; }
  [[nodiscard]] bool all_delivered() const { return peer_delivered_ == next_number(); }
  /// Whether the peer has yet to acknowledge a frame or to return a credit.
  [[nodiscard]] bool awaits_ack() const { return !all_delivered() || available() < peak_; }
  /// A value that changes whenever the peer does either.
  [[nodiscard]] std::uint32_t ack_mark() const {
    return peer_received_ + peer_delivered_ + peer_granted_;
  }

  // What the peer has sent, and may send. Its window grows from the worker's pool on demand, and
  // shrinks only when the peer gives credits back, so a frame on its way is always covered.

  [[nodiscard]] std::uint32_t expected() const { return expected_; }
  [[nodiscard]] bool has_credit() const { return told_.credits != charged_; }
  /// Takes credits from the peer. False if it did not have them.
  [[nodiscard]] bool charge(unsigned credits) {
    const bool covered = credits <= static_cast<std::uint16_t>(told_.credits - charged_);
    if (covered) [[likely]] {
      charged_ += static_cast<std::uint16_t>(credits);
    }
    return covered;
  }
  void release(unsigned credits) { granted_ += static_cast<std::uint16_t>(credits); }
  /// Returns credits to the pool. False if the peer gave back more than it could.
  [[nodiscard]] bool shrink_window(unsigned credits, unsigned& pool) {
    const bool covered = credits <= window_ - wire::base_credits && charge(credits);
    window_ -= covered ? credits : 0;
    pool += covered ? credits : 0;
    return covered;
  }

  /// Records that every message in the frames before `number` has been handled.
  void set_delivered(std::uint32_t number) {
    delivered_ = withheld_from_ && wire::before(*withheld_from_, number) ? *withheld_from_ : number;
  }
  /// Keeps `set_delivered` from going past this frame, which it has not passed yet.
  void withhold_from(std::optional<std::uint32_t> number) { withheld_from_ = number; }
  /// Makes an acknowledgement leave at the end of this poll, unless a frame carries one before.
  void hasten_ack() { set_ack(Ack::urgent); }

 protected:
  enum class Ack : std::uint8_t { none, delayed, urgent };

  [[nodiscard]] unsigned available() const { return credit_end_ - next_number(); }
  [[nodiscard]] bool runs_low_after(unsigned credits) const {
    return available() - credits <= peak_ / 2;
  }

  /// Writes a header that tells the peer all that it is owed. `next` is the next frame's number.
  /// It goes as two words, because the count of stores limits the rate of small frames.
  void write_header(std::byte* to, std::uint32_t number, wire::Kind kind, std::uint8_t flags,
                    std::uint32_t next) {
    const std::uint64_t received = std::uint64_t{expected_} << 32U;
    const std::uint64_t rest = delivered_ | std::uint64_t{granted_} << 32U |
                               std::uint64_t{static_cast<std::uint8_t>(kind)} << 48U |
                               std::uint64_t{flags} << 56U;
    auto* const record = reinterpret_cast<std::byte*>(&told_);
    store(record, received | next);
    store(record + 8, rest);
    store(to, received | number);
    store(to + 8, rest);
  }

  /// Takes in the counts of a header. Null, or what is wrong with them.
  const char* read_counts(const wire::Header& header) {
    if (wire::before(next_number(), header.received) ||
        wire::before(header.received, header.delivered) ||
        !wire::before(header.number, expected_ + wire::max_credits + 1)) [[unlikely]] {
      return "a frame is out of sequence";
    }
    // An overtaken header tells nothing, and its 16-bit count of credits may have been lapped.
    if (wire::before(header.received, peer_received_)) [[unlikely]] {
      return nullptr;
    }
    if (const auto more = static_cast<std::int16_t>(header.credits - peer_granted_); more > 0) {
      credit_end_ += static_cast<unsigned>(more);
      peer_granted_ = header.credits;
      peak_ = std::max(peak_, available());
      if (peak_ > wire::max_credits) [[unlikely]] {
        return "a frame broke the credit limit";
      }
    }
    peer_received_ = header.received;
    peer_delivered_ =
        wire::before(peer_delivered_, header.delivered) ? header.delivered : peer_delivered_;
    return nullptr;
  }

  /// Doubles the peer's window, but leaves at least half of the pool to others.
  void grow_window(unsigned limit, unsigned& pool) {
    const unsigned more = std::min({window_, limit - std::min(limit, window_), pool / 2});
    pool -= more;
    window_ += more;
    release(more);
  }

  [[nodiscard]] unsigned owed_credits() const {
    return static_cast<std::uint16_t>(granted_ - told_.credits);
  }
  /// Whether the next header would tell the peer anything.
  [[nodiscard]] bool owes_ack() const {
    return owed_credits() != 0 || told_.delivered != delivered_ || told_.received != expected_;
  }
  /// A new frame that has left since `set_ack` has carried the acknowledgement.
  [[nodiscard]] Ack ack() const { return ack_set_at_ == next_number() ? ack_ : Ack::none; }
  void set_ack(Ack ack) {
    ack_ = ack;
    ack_set_at_ = next_number();
  }

  /// The counts of the last header that was sent, and the number of the next frame.
  alignas(8) wire::Header told_{0, 0, 0, wire::base_credits, {}, 0};
  std::uint32_t expected_ = 0;
  std::uint32_t delivered_ = 0;
  std::uint16_t granted_ = wire::base_credits;
  std::uint16_t charged_ = 0;
  unsigned window_ = wire::base_credits;
  std::optional<std::uint32_t> withheld_from_;
  std::uint32_t ack_set_at_ = 0;
  Ack ack_ = Ack::none;

  std::uint16_t peer_granted_ = wire::base_credits;
  std::uint32_t peer_received_ = 0;
  std::uint32_t peer_delivered_ = 0;
  /// The number at which credits run out. A frame that costs more than one lowers it by the rest.
  std::uint32_t credit_end_ = wire::base_credits;
  /// The most credits that were ever available. As many will be again when the peer catches up.
  unsigned peak_ = wire::base_credits;
};

}  // namespace railyard
