#pragma once

#include <optional>

#include "session/credits.hpp"
#include "session/host.hpp"
#include "session/paths.hpp"
#include "session/reorder.hpp"
#include "session/replay.hpp"

namespace railyard {

/// CRC-32C. `bytes` is aligned to 8.
std::uint32_t checksum(Bytes bytes);

/// Makes one reliable, ordered, flow-controlled stream of frames out of a session's lanes, whatever
/// they lose, repeat or reorder. It knows nothing of what frames mean. The worker owns it.
///
/// link.cpp sends, and resend.cpp sends again.
class Link : Immovable {
 public:
  /// The most that one step of a bulk transfer moves.
  static constexpr std::size_t slice_size = pmd::max_copy_size;
  /// A part of a session stops for this poll once it has moved this much, since the worker's other
  /// sessions wait meanwhile.
  static constexpr std::size_t turn_size = 256 * kib;

  explicit Link(SessionHost& host)
      : paths_(host.numa_node()), reserve_(host.settings().credit_reserve), host_(host) {}

  [[nodiscard]] Paths& paths() { return paths_; }
  [[nodiscard]] const Paths& paths() const { return paths_; }
  [[nodiscard]] Replay& replay() { return replay_; }
  [[nodiscard]] EarlyFrames& early() { return early_; }
  [[nodiscard]] Fragments& fragments() { return fragments_; }
  Path& add(std::unique_ptr<Path> path, std::uint32_t turn);
  /// Takes a path out, and makes what was on it due.
  std::unique_ptr<Path> remove(Path& path);
  /// Once the session is over, and has no lanes.
  void close();

  /// Those of the lane that took the last frame. Only straight after `begin` or `commit`.
  [[nodiscard]] LaneCounters& outbound() const { return path_->counters; }
  /// Those of the lane that brought the last frame, even if it has closed since.
  [[nodiscard]] LaneCounters& inbound() const { return *inbound_; }

  // Sending numbered frames.

  /// Room for a body of `size` bytes, or null if credits, lanes or their room are short.
  std::byte* begin(wire::Kind kind, std::size_t size) {
    if (credits_for(size) > spendable(kind)) [[unlikely]] {
      count_credit_stall();
      return nullptr;
    }
    Path* const path = paths_.for_frame(size);
    return path != nullptr ? claim(*path, size) : nullptr;
  }

  /// Copies a payload into what `begin` gave.
  void fill(std::byte* to, Bytes payload) const {
    if (payload.size() > small_message_size) [[unlikely]] {
      path_->outlet->copy_in(to, payload);
    } else {
      copy_bytes(to, payload);
    }
  }

  /// Sends the first `size` bytes of what `begin` gave, and returns the frame's number.
  std::uint32_t commit(wire::Kind kind, std::size_t size, std::uint8_t flags = 0,
                       pmd::Flush flush = pmd::Flush::later) {
    const std::uint32_t number = next_number_;
    number_frame(kind, size, flags);
    if (path_->keeps_frames) {
      keep(size);
    }
    path_->counters.tx_bytes.add(sizeof(wire::Header) + size);
    send_claimed(size, flush);
    return number;
  }

  /// `begin` and `commit` for one small message, with all that can wait done after it has left.
  /// False, with nothing done, if it has to wait or to choose among lanes.
  template <pmd::Flush flush>
  bool send_message(wire::Record record, Bytes payload) {
    Path* const path = paths_.plain_primary();
    if (sending_.available() <= reserve_ || path == nullptr ||
        path->gauge.in_flight() >= Paths::keeping_up) [[unlikely]] {
      return path == nullptr && send_any_message(record, payload, flush);
    }
    constexpr std::size_t head = sizeof(wire::Header) + sizeof record;
    std::byte* const frame = path->outlet->claim(head + payload.size());
    if (frame == nullptr) [[unlikely]] {
      return false;
    }
    put_header(frame, next_number_, wire::Kind::messages, hunger_after(1));
    store(frame + sizeof(wire::Header), record);
    copy_bytes(frame + head, payload);
    path->outlet->commit(head + payload.size(), flush);

    if (path->keeps_frames) {
      keep_message(record, payload.data());
    }
    after_last_message_ = ++next_number_;
    sending_.spend(1);
    note_header_sent();
    LaneCounters& counters = path->counters;
    counters.tx_bytes.add(head + payload.size());
    counters.tx_messages.add();
    if constexpr (flush == pmd::Flush::later) {
      path->unflushed = unflushed_ = true;
    }
    return true;
  }

  /// A whole small frame, if there is room.
  bool send(wire::Kind kind, Bytes body = {}, std::uint8_t flags = 0);
  /// Sends the first of `source` and says how much; nothing if there is no room. `flags_at_end` are
  /// set if that is all of it.
  std::optional<std::size_t> send_data(wire::Kind kind, const wire::Data& where, Source source,
                                       const Placement& buffers, std::uint8_t flags_at_end = 0);
  /// Sends again what is due and has room. True if it stopped only to keep the poll short.
  bool resend();

  [[nodiscard]] unsigned spendable(wire::Kind kind) const {
    const unsigned kept = wire::is_request(kind) ? reserve_ : 0;
    return std::max(sending_.available(), kept) - kept;
  }
  /// Whether requests must leave half of the window, and not just `credit-reserve`.
  void reserve_half(bool wanted) {
    reserve_ = std::max(host_.settings().credit_reserve, wanted ? sending_.peak() / 2 : 0);
  }
  /// The part of a request's price that its length does not show.
  void spend(unsigned credits) { sending_.spend(credits); }
  /// The longest body that is worth waiting for room for.
  [[nodiscard]] std::size_t longest_body() const;
  /// How much of a body small messages may share.
  [[nodiscard]] std::size_t longest_batch() const {
    const Path* const path = paths_.primary();
    return path != nullptr && path->congestion
               ? std::min(path->longest_unsplit_body(), wire::credit_size)
               : wire::credit_size;
  }
  /// Returns credits beyond the base to the peer's pool.
  void give_back_credits();

  [[nodiscard]] std::uint32_t next_number() const { return next_number_; }
  /// Whether every frame before `number` has arrived.
  [[nodiscard]] bool received_up_to(std::uint32_t number) const {
    return !wire::before(peer_received_, number);
  }
  [[nodiscard]] bool was_delivered(std::uint32_t number) const {
    return wire::before(number, peer_delivered_);
  }
  [[nodiscard]] std::uint32_t last_delivered() const { return peer_delivered_ - 1; }
  [[nodiscard]] bool all_delivered() const { return peer_delivered_ == next_number_; }
  [[nodiscard]] bool has_undelivered_messages() const {
    // By distance from the newest, which stays right when the numbers wrap.
    return next_number_ - after_last_message_ < next_number_ - peer_delivered_;
  }
  /// Whether the peer has yet to acknowledge or return something, and a mark that moves if it does.
  [[nodiscard]] bool awaits_word() const {
    return !all_delivered() || sending_.available() < sending_.peak();
  }
  [[nodiscard]] std::uint32_t word_mark() const {
    return peer_received_ + peer_delivered_ + sending_.granted();
  }

  /// The lane has no room.
  void note_stall(Path& path);
  /// Whether a lane has lacked room since this was last asked.
  bool take_stall() { return std::exchange(stalled_, false); }
  /// A frame could not be kept for replay.
  [[nodiscard]] bool out_of_memory() const { return out_of_memory_; }
  void flush() {
    if (std::exchange(unflushed_, false)) {
      flush_paths();
    }
  }

  // Sending frames that have no number, each on a lane of the caller's choice.

  /// The body is padded with zeros to `padded_size`.
  bool signal(Path& path, wire::Kind kind, Bytes body, std::size_t padded_size = 0);
  bool send_ack(Path& path, const wire::Probe* answered = nullptr, std::size_t padded_size = 0);
  /// By the lane that the peer last used, since that is one that it trusts.
  void send_ack();

  // Receiving.

  [[nodiscard]] static bool is_intact(const Path& path, Bytes frame, std::size_t tail_size) {
    return frame.size() >= path.overhead() &&
           (path.trailer_size == 0 || (tail_size == 0 && verify(frame)));
  }
  /// Takes in an intact frame's header. Null, or what is wrong with it.
  const char* accept(const Path& path, Bytes frame, Arrival& arrival) {
    const auto header = load<wire::Header>(frame.data());
    // Field by field: a wide copy of narrow stores would wait for the whole store buffer.
    arrival.number = header.number;
    arrival.kind = header.kind;
    arrival.flags = header.flags;
    arrival.bytes = frame.data() + sizeof header;
    arrival.size = frame.size() - path.overhead();
    arrival.credits = 0;
    short_way_ = nullptr;
    return take_counts(header);
  }
  const char* take_counts(const wire::Header& header) {
    told_received_by_ = header.received;
    if (wire::before(next_number_, header.received) ||
        wire::before(header.received, header.delivered) ||
        !wire::before(header.number, expected_ + wire::max_credits + 1)) [[unlikely]] {
      return "a frame is out of sequence";
    }
    // An overtaken header tells nothing, and its 16-bit count of credits may have been lapped.
    if (wire::before(header.received, peer_received_)) [[unlikely]] {
      return nullptr;
    }
    if (!sending_.update(header.credits)) [[unlikely]] {
      return "a frame broke the credit limit";
    }
    peer_received_ = header.received;
    peer_delivered_ =
        wire::before(peer_delivered_, header.delivered) ? header.delivered : peer_delivered_;
    if (!replay_.empty()) {
      replay_.on_received(peer_received_, host_.loop().now());
    }
    return nullptr;
  }
  /// The bitmap of the frame that was accepted last.
  void on_selective_ack(Bytes bitmap) {
    replay_.on_selective(told_received_by_, bitmap, host_.loop().now());
  }
  /// Counts a numbered frame, or a piece of one.
  void on_traffic(Path& path, std::size_t bytes) {
    heard_on_ = &path;
    inbound_ = &path.counters;
    path.counters.rx_bytes.add(bytes);
  }

  [[nodiscard]] bool has(std::uint32_t number) const {
    return wire::before(number, expected_) || (!early_.empty() && early_.has(number));
  }
  [[nodiscard]] std::uint32_t expected() const { return expected_; }
  /// The expected frame is about to be dealt with.
  void advance(const Arrival& arrival) {
    ++expected_;
    feed(arrival.flags);
  }
  /// Grows the window of a hungry peer. If it cannot, the short way stops asking for this poll.
  void feed(std::uint8_t flags) {
    if ((flags & wire::flag::hungry) != 0 &&
        !receiving_.grow(host_.settings().credits, host_.credit_pool())) {
      heeded_flags_ = wire::flag::ack_now;
    }
  }
  void heed_all_flags() { heeded_flags_ = wire::flag::ack_now | wire::flag::hungry; }

  // The short way in. While a lane brings messages in order and none is held back, the next needs
  // only its number checked. Its handler runs first, and the rest of its header is read afterwards.

  /// After a frame of messages that was delivered at once.
  void open_short_way() {
    const bool plain =
        heard_on_->trailer_size == 0 && early_.empty() && fragments_.empty() && !withheld_from_;
    short_way_ = plain ? heard_on_ : nullptr;
  }
  void close_short_way() { short_way_ = nullptr; }
  /// If so, it is accepted, and must be followed by `end_short_way`.
  bool take_short_way(const Path& path, Bytes frame, wire::Header& header) {
    if (short_way_ != &path || frame.size() - sizeof header > wire::credit_size) {
      return false;
    }
    header = load<wire::Header>(frame.data());
    if (header.number != expected_ || header.kind != wire::Kind::messages ||
        !receiving_.charge(1)) {
      return false;
    }
    ++expected_;
    return true;
  }
  /// Whether the header has news, which in a one-way stream it rarely has.
  bool end_short_way(const Path& path, const wire::Header& header, std::size_t size) {
    path.counters.rx_bytes.add(size);
    receiving_.release(1);
    delivered_ = expected_;
    return ((header.received ^ peer_received_) | (header.delivered ^ peer_delivered_) |
            (unsigned{header.credits} ^ sending_.granted()) | (header.flags & heeded_flags_)) != 0;
  }

  /// The counterpart of `spend`. These two give false if the peer did not have the credits.
  [[nodiscard]] bool charge(unsigned credits) { return receiving_.charge(credits); }
  [[nodiscard]] bool take_back(unsigned credits) {
    return receiving_.shrink(credits, host_.credit_pool());
  }
  void release(unsigned credits) { receiving_.release(credits); }
  /// The most bytes that the peer may have on their way.
  [[nodiscard]] std::size_t window_bytes() const { return receiving_.window() * wire::credit_size; }

  /// Every message in a frame before `number` has been handled.
  void set_delivered(std::uint32_t number, bool tell_now) {
    ack_ = tell_now ? Ack::urgent : ack_;
    delivered_ = withheld_from_ && wire::before(*withheld_from_, number) ? *withheld_from_ : number;
  }
  /// Keeps `set_delivered` from going past this frame, which it has not passed yet.
  void withhold_from(std::optional<std::uint32_t> number) {
    withheld_from_ = number;
    short_way_ = nullptr;
  }

  /// Whether the next header would tell the peer anything, and whether that cannot wait.
  [[nodiscard]] bool owes_ack() const {
    return receiving_.owed() != 0 || told_delivered_ != delivered_ || told_expected_ != expected_;
  }
  [[nodiscard]] bool must_ack() const {
    return ack_ == Ack::urgent || owes_bitmap_ ||
           receiving_.owed() * 100 >=
               receiving_.window() * host_.settings().credit_high_water_percent;
  }
  /// The peer times its lanes by this, or an earlier acknowledgement may have been lost.
  void ack_now() {
    ack_ = Ack::urgent;
    owes_bitmap_ = !early_.empty();
  }
  /// An acknowledgement becomes urgent if no frame has left between these two calls.
  void delay_ack() { ack_ = Ack::delayed; }
  void end_ack_delay() { ack_ = ack_ == Ack::delayed ? Ack::urgent : ack_; }

 private:
  enum class Ack : std::uint8_t { none, delayed, urgent };

  std::byte* claim(Path& path, std::size_t size) {
    path_ = &path;
    frame_ = path.outlet->claim(path.overhead() + size);
    if (frame_ == nullptr) [[unlikely]] {
      note_stall(path);
      return nullptr;
    }
    return frame_ + sizeof(wire::Header);
  }

  /// Tells the peer all that it is owed. Straight into the claimed frame: a copy from the stack
  /// would wait for the whole store buffer.
  void put_header(std::byte* frame, std::uint32_t number, wire::Kind kind,
                  std::uint8_t flags) const {
    using wire::Header;
    store(frame + offsetof(Header, number), number);
    store(frame + offsetof(Header, received), std::array{expected_, delivered_});
    store(frame + offsetof(Header, credits), receiving_.announcement());
    store(frame + offsetof(Header, kind), kind);
    store(frame + offsetof(Header, flags), flags);
  }
  void note_header_sent() {
    told_expected_ = expected_;
    told_delivered_ = delivered_;
    ack_ = Ack::none;
    receiving_.announce();
  }
  void write_header(std::uint32_t number, wire::Kind kind, std::uint8_t flags) {
    put_header(frame_, number, kind, flags);
    note_header_sent();
  }
  [[nodiscard]] std::uint8_t hunger_after(unsigned credits) const {
    return sending_.runs_low_after(credits) ? wire::flag::hungry : std::uint8_t{0};
  }

  /// Credits that the congestion window leaves no use for would be missed by other senders. Each
  /// hungry frame doubles them, so there is one at a time.
  std::uint8_t flags_under(const Congestion& congestion, std::uint32_t number, unsigned credits) {
    std::uint8_t flags = congestion.wants_ack() ? wire::flag::ack_now : std::uint8_t{0};
    if (hunger_after(credits) != 0 && sending_.peak() < 3 * paths_.size() * congestion.window() &&
        number - hungry_frame_ > number - peer_received_) {
      hungry_frame_ = number;
      flags |= wire::flag::hungry;
    }
    return flags;
  }

  /// Numbers a new frame with `size` bytes of body and tail, and pays for it. Gives all its flags.
  std::uint8_t number_frame(wire::Kind kind, std::size_t size, std::uint8_t flags) {
    const std::uint32_t number = next_number_++;
    after_last_message_ = kind == wire::Kind::messages ? next_number_ : after_last_message_;
    flags |= path_->congestion ? flags_under(*path_->congestion, number, credits_for(size))
                               : hunger_after(credits_for(size));
    sending_.spend(credits_for(size));
    write_header(number, kind, flags);
    return flags;
  }

  void send_claimed(std::size_t size, pmd::Flush flush = pmd::Flush::later) {
    Path& path = *path_;
    if (path.trailer_size != 0) [[unlikely]] {
      add_trailer(sizeof(wire::Header) + size);
    }
    path.outlet->commit(path.overhead() + size, flush);
    if (flush == pmd::Flush::later) {
      path.unflushed = unflushed_ = true;
    }
  }

  /// `send_message`, for a lane that is not plain.
  bool send_any_message(wire::Record record, Bytes payload, pmd::Flush flush);
  void count_credit_stall();
  void keep(std::size_t size, const Source* source = nullptr);
  /// Of `send_message`, before it is accounted for.
  void keep_message(wire::Record record, const std::byte* payload);
  void send_claimed(Bytes head, Bytes data, bool as_tail);
  [[nodiscard]] static bool goes_as_tail(const Path& path, std::size_t size);
  bool resend(Replay::Frame& frame, Path& path);
  bool resend_whole(const Replay::Frame& frame, Path& path, Bytes data, std::uint8_t flags);
  bool resend_in_fragments(const Replay::Frame& frame, Path& path);
  void flush_paths();
  void add_trailer(std::size_t covered_size);
  static bool verify(Bytes frame);

  Paths paths_;
  Path* path_ = nullptr;  ///< of the last claim
  std::byte* frame_ = nullptr;
  Path* heard_on_ = nullptr;
  Path* short_way_ = nullptr;
  LaneCounters* inbound_ = nullptr;
  SendCredits sending_;
  ReceiveCredits receiving_;
  std::uint32_t next_number_ = 0;
  std::uint32_t after_last_message_ = 0;
  std::uint32_t peer_received_ = 0;
  std::uint32_t peer_delivered_ = 0;
  std::uint32_t told_received_by_ = 0;  ///< the last header, which may have been overtaken
  std::uint32_t expected_ = 0;
  std::uint32_t delivered_ = 0;
  std::optional<std::uint32_t> withheld_from_;
  std::uint32_t told_expected_ = 0;
  std::uint32_t told_delivered_ = 0;
  std::uint32_t hungry_frame_ = 0;
  unsigned reserve_;
  unsigned heeded_flags_ = wire::flag::ack_now | wire::flag::hungry;
  Ack ack_ = Ack::none;
  bool owes_bitmap_ = false;

  bool unflushed_ = false;
  bool stalled_ = false;
  bool out_of_memory_ = false;
  SessionHost& host_;
  Replay replay_;
  EarlyFrames early_;
  Fragments fragments_;
  std::shared_ptr<LaneCounters> closed_inbound_;  ///< keeps `inbound_` after its lane has gone
  std::optional<std::uint32_t> starved_at_;       ///< the frame that last waited for credits

  /// How far a replay in fragments got before its lane ran out of room.
  struct Cut {
    std::uint32_t number = 0;
    LaneId lane = 0;
    std::uint16_t next_index = 0;
  } cut_;
};

}  // namespace railyard
