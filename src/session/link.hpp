#pragma once

#include <optional>

#include "base/counter.hpp"
#include "base/units.hpp"
#include "session/credits.hpp"
#include "session/settings.hpp"

namespace railyard {

class SessionCore;

/// One worker's traffic on one rail.
struct Traffic {
  Counter tx_bytes;
  Counter rx_bytes;
};

/// CRC-32C. `bytes` is aligned to 8.
std::uint32_t checksum(Bytes bytes);

/// A frame that has passed the link's checks.
struct Arrival {
  [[nodiscard]] Bytes body() const { return {bytes, size}; }

  const std::byte* bytes;
  std::size_t size;
  std::uint32_t number;
  std::uint32_t received;
  unsigned credits;  ///< to be released when the frame has been dealt with
  wire::Kind kind;
  std::uint8_t flags;
};

/// One epoch of a session: numbers, acknowledgements, credits and checksums over a lane. It knows
/// nothing of what frames mean. The worker owns it.
class Link : Immovable {
 public:
  /// The most that one step of a bulk transfer moves, so that no poll takes long.
  static constexpr std::size_t slice_size = pmd::max_copy_size;

  Link(const SessionSettings& settings, unsigned& credit_pool)
      : reserve_(settings.credit_reserve), settings_(settings), credit_pool_(credit_pool) {}

  void open(pmd::Lane& lane, Traffic& traffic, bool checksums);
  void close();
  /// Null between epochs.
  [[nodiscard]] pmd::Lane* lane() const { return lane_; }
  [[nodiscard]] Traffic& traffic() const { return *traffic_; }
  [[nodiscard]] bool checksums() const { return trailer_size_ != 0; }

  // Sending.

  /// Room for a body of `size` bytes, or null if credits or the lane's room are short.
  std::byte* begin(wire::Kind kind, std::size_t size) {
    const std::size_t total = overhead() + size;
    if (wire::is_numbered(kind) && credits_for(total) > spendable(kind)) [[unlikely]] {
      return nullptr;
    }
    frame_ = lane_->claim(total);
    if (frame_ == nullptr) [[unlikely]] {
      stalled_ = true;
      return nullptr;
    }
    return frame_ + sizeof(wire::Header);
  }

  /// Sends the first `size` bytes of what `begin` gave, and returns the frame's number.
  std::uint32_t commit(wire::Kind kind, std::size_t size, std::uint8_t flags = 0,
                       pmd::Flush flush = pmd::Flush::later) {
    const std::uint32_t number = next_number_;
    lane_->commit(seal(kind, size, flags, 0), flush);
    unflushed_ = flush == pmd::Flush::later;
    return number;
  }

  /// A whole small frame, if there is room.
  bool send(wire::Kind kind, Bytes body = {}, std::uint8_t flags = 0);
  /// Sends some of `bytes` and says how many; nothing if there is no room. `flags_at_end` are set
  /// if that is all of them.
  std::optional<std::size_t> send_data(wire::Kind kind, const wire::Data& where, Bytes bytes,
                                       std::uint8_t flags_at_end = 0);

  [[nodiscard]] unsigned spendable(wire::Kind kind) const {
    const unsigned kept = wire::is_request(kind) ? reserve_ : 0;
    return std::max(sending_.available(), kept) - kept;
  }
  /// The part of a request's price that its length does not show.
  void spend(unsigned credits) { sending_.spend(credits); }
  /// The longest body that is worth waiting for room for.
  [[nodiscard]] std::size_t longest_body() const;
  /// The body that one credit pays for.
  [[nodiscard]] std::size_t standard_body() const { return wire::credit_size - overhead(); }
  /// Returns credits beyond the base to the peer's pool.
  void give_back_credits();

  [[nodiscard]] std::uint32_t next_number() const { return next_number_; }
  [[nodiscard]] bool was_delivered(std::uint32_t number) const {
    return wire::before(number, peer_delivered_);
  }
  [[nodiscard]] bool all_delivered() const { return peer_delivered_ == next_number_; }

  [[nodiscard]] bool has_undelivered_messages() const {
    // By distance from the newest, which stays right when the numbers wrap.
    return next_number_ - after_last_message_ < next_number_ - peer_delivered_;
  }

  void note_stall() { stalled_ = true; }
  /// Whether the lane has lacked room since this was last asked.
  bool take_stall() { return std::exchange(stalled_, false); }
  void flush() {
    if (std::exchange(unflushed_, false)) {
      lane_->flush();
    }
  }

  // Receiving.

  /// Null, or what is wrong with the frame.
  const char* accept(Bytes frame, std::size_t tail_size, Arrival& arrival) {
    if (frame.size() < overhead()) [[unlikely]] {
      return "a frame is cut short";
    }
    const auto header = load<wire::Header>(frame.data());
    // Field by field: a wide copy of narrow stores would wait for the whole store buffer.
    arrival.number = header.number;
    arrival.received = header.received;
    arrival.kind = header.kind;
    arrival.flags = header.flags;
    arrival.bytes = frame.data() + sizeof header;
    arrival.size = frame.size() - overhead();
    arrival.credits = 0;
    if (checksums() && (tail_size != 0 || !verify(frame))) [[unlikely]] {
      return "a frame failed its checksum";
    }
    if (header.number != expected_ || wire::before(next_number_, header.received) ||
        wire::before(header.received, header.delivered) ||
        wire::before(header.delivered, peer_delivered_)) [[unlikely]] {
      return "a frame is out of sequence";
    }
    if (wire::is_numbered(header.kind)) {
      arrival.credits = credits_for(frame.size() + tail_size);
      ++expected_;
    }
    if (!sending_.update(header.credits) || !receiving_.charge(arrival.credits)) [[unlikely]] {
      return "a frame broke the credit limit";
    }
    peer_delivered_ = header.delivered;
    predicting_ = false;
    grew_ = (header.flags & wire::flag::hungry) != 0 &&
            receiving_.grow(settings_.credits, credit_pool_);
    traffic_->rx_bytes.add(frame.size() + tail_size);
    return nullptr;
  }

  // Header prediction, as in TCP: in a stream of messages each header is the last one with the next
  // number, so it tells nothing new and needs none of the checks above.

  /// Expects more frames like this one, which `accept` has passed and which has been delivered.
  void predict(const Arrival& arrival) {
    const bool plain = !checksums() && (arrival.flags & wire::flag::ack_now) == 0;
    predicted_ = {
        0, arrival.received, peer_delivered_, sending_.granted(), arrival.kind, arrival.flags};
    predicting_ = plain && !grew_;
  }
  void stop_predicting() { predicting_ = false; }
  /// If so, it is accepted, and must be followed by `deliver_predicted`.
  bool accept_predicted(Bytes frame) {
    if (!predicting_ || frame.size() - sizeof predicted_ > wire::credit_size - sizeof predicted_) {
      return false;
    }
    const std::byte* const predicted = bytes_of(predicted_).data();
    if (load<std::uint64_t>(frame.data()) != (load<std::uint64_t>(predicted) | expected_) ||
        load<std::uint64_t>(frame.data() + 8) != load<std::uint64_t>(predicted + 8) ||
        !receiving_.charge(1)) {
      return false;
    }
    ++expected_;
    traffic_->rx_bytes.add(frame.size());
    return true;
  }
  void deliver_predicted() {
    receiving_.release(1);
    delivered_ = expected_;
  }

  /// The counterpart of `spend`. These two give false if the peer did not have the credits.
  [[nodiscard]] bool charge(unsigned credits) { return receiving_.charge(credits); }
  [[nodiscard]] bool take_back(unsigned credits) {
    return receiving_.shrink(credits, credit_pool_);
  }
  void release(unsigned credits) { receiving_.release(credits); }

  [[nodiscard]] std::uint32_t expected() const { return expected_; }
  /// Every message in a frame before `number` has been handled.
  void set_delivered(std::uint32_t number, bool tell_now) {
    ack_ = tell_now ? Ack::urgent : ack_;
    delivered_ = number;
  }

  /// Whether the next header would tell the peer anything, and whether that cannot wait.
  [[nodiscard]] bool owes_ack() const {
    return receiving_.owed() != 0 || told_delivered_ != delivered_;
  }
  [[nodiscard]] bool must_ack() const {
    return ack_ == Ack::urgent ||
           receiving_.owed() * 100 >= receiving_.window() * settings_.credit_high_water_percent;
  }
  /// An acknowledgement becomes urgent if no frame has left between these two calls.
  void delay_ack() { ack_ = Ack::delayed; }
  void end_ack_delay() { ack_ = ack_ == Ack::delayed ? Ack::urgent : ack_; }

 private:
  enum class Ack : std::uint8_t { none, delayed, urgent };

  [[nodiscard]] std::size_t overhead() const { return sizeof(wire::Header) + trailer_size_; }

  /// Completes the claimed frame and pays for it. Returns its length.
  std::size_t seal(wire::Kind kind, std::size_t size, std::uint8_t flags, std::size_t tail_size) {
    const std::size_t total = overhead() + size;
    const std::uint32_t number = next_number_;
    if (wire::is_numbered(kind)) {
      ++next_number_;
      after_last_message_ = kind == wire::Kind::messages ? next_number_ : after_last_message_;
      sending_.spend(credits_for(total + tail_size));
      flags |= sending_.running_low() ? wire::flag::hungry : std::uint8_t{0};
    }
    told_delivered_ = delivered_;
    ack_ = Ack::none;
    store(frame_, wire::Header{number, expected_, delivered_, receiving_.announce(), kind, flags});
    if (checksums()) [[unlikely]] {
      add_trailer(total);
    }
    traffic_->tx_bytes.add(total + tail_size);
    return total;
  }

  void add_trailer(std::size_t total);
  static bool verify(Bytes frame);

  pmd::Lane* lane_ = nullptr;
  Traffic* traffic_ = nullptr;
  std::byte* frame_ = nullptr;
  SendCredits sending_;
  ReceiveCredits receiving_;
  std::uint32_t next_number_ = 0;
  std::uint32_t after_last_message_ = 0;
  std::uint32_t peer_delivered_ = 0;
  std::uint32_t expected_ = 0;
  std::uint32_t delivered_ = 0;
  std::uint32_t told_delivered_ = 0;
  unsigned trailer_size_ = 0;
  unsigned reserve_;
  alignas(8) wire::Header predicted_{};
  Ack ack_ = Ack::none;
  bool predicting_ = false;
  bool grew_ = false;  ///< the window, at the last frame; so it may again at the next
  bool unflushed_ = false;
  bool stalled_ = false;
  const SessionSettings& settings_;
  unsigned& credit_pool_;
};

}  // namespace railyard
