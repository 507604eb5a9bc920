#include "stream/stream.hpp"

#include <bit>

#include "base/errors.hpp"

namespace railyard {
namespace {

// An acknowledgement waits for at most two of these, and it paces the wait for a budget.
constexpr auto short_wait = std::chrono::microseconds(500);

constexpr const char* malformed = "a frame is malformed, or of a kind that is not expected now";
constexpr const char* over_credit = "a frame broke the credit limit";

}  // namespace

void Stream::set_phase(Phase phase) {
  phase_ = phase;
  if (is_closed()) {
    monitor_.stop();
  }
}

void Stream::add(LaneBinding binding) {
  if (inbound_ == nullptr) {
    peer_incarnation_ = binding.info.peer_incarnation;
    peer_max_message_size_ = binding.peer_max_message_size;
    inbound_ = binding.counters.get();
  }
  LaneConfig config = std::move(binding.config);
  const std::uint32_t turn = binding.turn;
  LaneState& lane = lanes_.add(std::make_unique<LaneState>(*this, std::move(binding)), turn);
  worker_.counters().lanes.add();
  lane.driver->expect_frames(window_ - wire::base_credits);
  monitor_.on_attached(lane, connector_);
  monitor_.configure(lane, std::move(config));
}

void Stream::remove(LaneState& lane) {
  read_unread_header();
  close_window();
  update_counters();
  if (inbound_ == &lane.counters) {
    closed_inbound_ = lane.shared_counters;
  }
  ring_.write_off(lane);
  heard_on_ = heard_on_ == &lane ? nullptr : heard_on_;
  worker_.counters().lanes.subtract();
  lanes_.remove(lane);
}

void Stream::elect_primary() {
  close_window();
  lanes_.elect();
  schedule();
  listener_.on_lanes_changed();
}

void Stream::clear() {
  ring_.clear();
  early_.clear();
  fragments_.clear();
  timer_.stop();
  worker_.credit_pool() += std::exchange(window_, wire::base_credits) - wire::base_credits;
}

/// A frame of messages that comes in order goes straight to its handlers. Counts are cumulative, so
/// only the last such header of a poll is read, once the replies have left.
void Stream::on_frame(LaneState& lane, Bytes frame, std::size_t tail_size) {
  const std::size_t size = frame.size() - sizeof(wire::Header);
  if (size > wire::credit_size || (tail_size | lane.trailer_size) != 0) [[unlikely]] {
    on_other_frame(lane, frame, tail_size);
    return;
  }
  const auto low = load<std::uint64_t>(frame.data());
  const auto high = load<std::uint64_t>(frame.data() + sizeof low);
  const auto header = std::bit_cast<wire::Header>(std::array{low, high});
  if (header.kind != wire::Kind::messages || header.number != expected_ ||
      (&lane != unread_lane_ && !may_defer_header(lane, low, high)) || !charge(1)) [[unlikely]] {
    on_other_frame(lane, frame, tail_size);
    return;
  }
  unread_header_ = {low, high};
  unread_flags_ |= header.flags;
  ++expected_;
  lane.counters.rx_bytes.add(frame.size());
  listener_.on_messages({frame.data() + sizeof header, size});
}

/// Calls no function, so that its caller can still fall back with its registers intact.
inline bool Stream::may_defer_header(LaneState& lane, std::uint64_t low, std::uint64_t high) {
  if (unread_lane_ != nullptr || !early_.empty() || !fragments_.empty() || !has_credit()) {
    return false;
  }
  // A poll's only frame needs no service if its header repeats the last one, has no flags, and its
  // acknowledgement can wait for the timer.
  const bool is_routine = high == unread_header_[1] && (low ^ unread_header_[0]) >> 32U == 0 &&
                          high >> 56U == 0 && &lane == heard_on_ && timer_.running() &&
                          !is_high_water(owed_credits() + 1) &&
                          std::exchange(routine_at_, worker_.loop().now()) != worker_.loop().now();
  note_traffic(lane);
  if (!is_routine) {
    unread_lane_ = &lane;
    schedule();
  }
  return true;
}

void Stream::read_unread_header() {
  if (LaneState* const lane = std::exchange(unread_lane_, nullptr)) {
    read_header(*lane, std::bit_cast<wire::Header>(unread_header_));
    heed(std::exchange(unread_flags_, 0));
  }
}

/// Damage on the way costs a lane. Damage that no replay can mend costs the session.
[[gnu::noinline]] bool Stream::is_intact(LaneState& lane, Bytes frame, std::size_t tail_size) {
  const bool whole = frame.size() >= lane.overhead();
  if (whole && tail_size == 0 &&
      checksum(frame.first(frame.size() - sizeof(wire::Trailer))) ==
          load<wire::Trailer>(frame.last(sizeof(wire::Trailer)).data())) {
    return true;
  }
  const char* const what = whole ? "a frame failed its checksum" : "a frame is cut short";
  if (lane.durable()) {
    listener_.protocol_error(what);
    return false;
  }
  lane.counters.damaged_frames.add();
  monitor_.close(lane, fail(Errc::protocol, "{} on the way from {}; suspect the link", what,
                            lane.info->peer_nid));
  return false;
}

/// Returns false if the header breaks the protocol.
inline bool Stream::read_header(LaneState& lane, const wire::Header& header) {
  last_received_ = header.received;
  const std::uint32_t delivered = peer_delivered_;
  if (const char* const fault = read_counts(header)) [[unlikely]] {
    listener_.protocol_error(fault);
    return false;
  }
  if (!ring_.empty()) {
    ring_.on_received(peer_received_, worker_.loop().now());
  }
  extend_window();
  if (peer_delivered_ != delivered) {
    listener_.on_delivered();
  }
  monitor_.on_heard(lane, worker_.loop().now());
  return true;
}

void Stream::note_traffic(LaneState& lane) {
  worker_.note_activity();
  heard_on_ = &lane;
  inbound_ = &lane.counters;
}

bool Stream::on_give_back(unsigned credits) {
  const bool covered = shrink_window(credits, worker_.credit_pool());
  tell_lanes_of_window();
  return covered;
}

/// The peer may spend all its credits on any one lane.
void Stream::tell_lanes_of_window() const {
  for (const auto& lane : lanes_) {
    lane->driver->expect_frames(window_ - wire::base_credits);
  }
}

/// Acts on the flags of a frame that has had its turn.
void Stream::heed(std::uint8_t flags) {
  if ((flags & wire::flag::credit_request) != 0 && !is_closed()) {
    const unsigned before = window_;
    grow_window(worker_.settings().credits, worker_.credit_pool());
    if (window_ != before) {
      tell_lanes_of_window();
    }
  }
  if ((flags & wire::flag::ack_now) != 0) {
    hasten_ack();
  }
}

[[gnu::noinline]] void Stream::on_other_frame(LaneState& lane, Bytes frame, std::size_t tail_size) {
  read_unread_header();
  schedule();
  if ((lane.trailer_size != 0 || frame.size() < sizeof(wire::Header)) &&
      !is_intact(lane, frame, tail_size)) [[unlikely]] {
    return;
  }
  frame = frame.first(frame.size() - lane.trailer_size);
  const auto header = load<wire::Header>(frame.data());
  if (!read_header(lane, header)) {
    return;
  }
  const Arrival arrival{frame.subspan(sizeof header), header.number, 0, header.kind, header.flags};
  if (arrival.kind < wire::Kind::fragment) {
    on_signal(lane, arrival, tail_size);
    return;
  }
  note_traffic(lane);
  lane.counters.rx_bytes.add(frame.size() + lane.trailer_size + tail_size);
  if (has(arrival.number)) [[unlikely]] {
    lane.counters.duplicate_frames.add();
    ack_now();
  } else if (arrival.kind == wire::Kind::fragment && tail_size == 0) [[unlikely]] {
    on_fragment(lane, arrival);
  } else {
    on_new_frame(lane, arrival, tail_size);
  }
}

void Stream::on_signal(LaneState& lane, const Arrival& arrival, std::size_t tail_size) {
  using enum wire::Kind;
  if (tail_size == 0 && arrival.kind == close) {
    listener_.on_frame(arrival);
  } else if (tail_size == 0 && arrival.kind == ack && arrival.body.empty()) {
    worker_.note_activity();  // Probes and their answers must not keep a worker awake.
  } else if (tail_size != 0 || !(arrival.kind == ack ? monitor_.on_ack(lane, arrival.body)
                                                     : arrival.kind == probe &&
                                                           monitor_.on_probe(lane, arrival.body))) {
    listener_.protocol_error(malformed);
  }
}

void Stream::on_fragment(LaneState& lane, const Arrival& piece) {
  Decoder decoder(piece.body);
  const auto fragment = decoder.get<wire::Fragment>();
  Fragments::Frame* const frame = decoder.ok() && wire::is_numbered(fragment.kind)
                                      ? fragments_.add(*worker_.blocks(), piece.number, fragment,
                                                       decoder.rest(), window_ * wire::credit_size)
                                      : nullptr;
  if (frame == nullptr) {
    listener_.protocol_error("a fragment is malformed, or broke the credit limit");
  } else if (frame->whole()) {
    List<Fragments::Frame>::remove(*frame);
    on_new_frame(lane, {frame->bytes, piece.number, 0, fragment.kind, piece.flags}, 0);
    FrameList<Fragments::Frame>::erase(*frame);
  }
}

void Stream::on_new_frame(LaneState& lane, Arrival arrival, std::size_t tail_size) {
  if (wire::is_data(arrival.kind)) {
    begin_data(lane, arrival, tail_size);
  } else if (tail_size == 0) [[likely]] {
    arrival.credits = credits_for(arrival.body.size());
    sequence(arrival);
  } else {
    listener_.protocol_error(malformed);
  }
}

/// Lets `move` fill as much of the incoming frame's place as it can. The place is looked up each
/// time, since its operation may have ended or its key been revoked.
template <class Mover>
void Stream::land(LaneState& lane, const Mover& move) {
  DataFrame& frame = *lane.incoming;
  {
    const KeyTable::Reader keys = worker_.read_keys();
    for (bool more = true; more;) {
      const MutableBytes place = listener_.place(frame, keys);
      const std::size_t moved = place.empty() ? 0 : move(place);
      frame.moved += moved;
      more = moved != 0 && moved == place.size() && frame.moved < frame.size;
    }
  }
  if (!is_closed() && (frame.refusal || frame.moved == frame.size)) {
    end_data(lane);
  }
}

/// Bulk bytes land as they come, by any lane and in any order. Their frame counts as received once
/// its last byte has.
void Stream::begin_data(LaneState& lane, const Arrival& arrival, std::size_t tail_size) {
  Decoder decoder(arrival.body);
  const auto where = decoder.get<wire::Data>();
  const bool tombstone = (arrival.flags & wire::flag::tombstone) != 0;
  const std::uint64_t size = tombstone ? decoder.get<std::uint64_t>() : decoder.rest().size();
  const Bytes bytes = decoder.rest();
  if (!decoder.ok() || (tail_size != 0 && (tombstone || size != 0)) || size > slice_size ||
      tail_size > slice_size) {
    listener_.protocol_error("a data frame is malformed");
    return;
  }
  if (!accepts_data()) {
    return;
  }
  const unsigned credits = credits_for(sizeof where + size + tail_size);
  lane.incoming = {
      {{}, arrival.number, credits, arrival.kind, arrival.flags}, where, size + tail_size};
  if (tombstone) {
    lane.incoming->refusal = Errc::cancelled;
    end_data(lane);
  } else if (tail_size == 0) {
    land(lane, [bytes, &lane](MutableBytes place) {
      copy_bytes(place.data(), bytes.subspan(lane.incoming->moved, place.size()));
      return place.size();
    });
  }
}

void Stream::on_tail(LaneState& lane) {
  worker_.note_activity();
  // Once a replay of the frame has come by another lane, its place may have a new owner.
  if (lane.incoming && accepts_data() && !has(lane.incoming->number)) {
    land(lane, [&lane](MutableBytes place) { return lane.tails()->receive_tail(place); });
  } else {
    lane.incoming.reset();
    lane.tails()->skip_tail();
  }
}

void Stream::end_data(LaneState& lane) {
  const DataFrame frame = *std::exchange(lane.incoming, std::nullopt);
  read_unread_header();
  schedule();
  note_traffic(lane);
  sequence(frame);
}

/// Delivers the frame if it is the next, and then those that it held up.
void Stream::sequence(const Arrival& arrival) {
  if (!charge(arrival.credits)) [[unlikely]] {
    listener_.protocol_error(over_credit);
    return;
  }
  fragments_.erase(arrival.number);
  if (arrival.number == expected_) [[likely]] {
    deliver(arrival);
    catch_up();
  } else if (early_.add(*worker_.blocks(), arrival)) {
    ack_now();
  } else {
    listener_.abort(Errc::no_memory);
  }
}

void Stream::deliver(const Arrival& arrival) {
  ++expected_;
  if (arrival.kind == wire::Kind::messages) {
    listener_.on_messages(arrival.body);
  } else if (!is_closed()) {
    listener_.on_frame(arrival);
  }
  heed(arrival.flags);
}

void Stream::catch_up() {
  if (early_.empty()) [[likely]] {
    return;
  }
  while (EarlyFrames::Frame* const frame = early_.first_if(expected_)) {
    // Out of the list first: a handler that closes the session sends an acknowledgement.
    List<EarlyFrames::Frame>::remove(*frame);
    deliver(frame->arrival);
    FrameList<EarlyFrames::Frame>::erase(*frame);
  }
  ack_now();
}

bool Stream::send_ack(LaneState& lane, const wire::Probe* answered, std::size_t padded_size) {
  const std::size_t bitmap_size = early_.bitmap_size(expected_);
  const bool bare = answered == nullptr && bitmap_size == 0;
  const std::size_t used = bare ? 0 : sizeof(wire::Ack) + bitmap_size;
  const std::size_t size = std::max(used, padded_size);
  std::byte* const room = claim(lane, size);
  if (room == nullptr) {
    return false;
  }
  if (!bare) {
    const auto bytes = static_cast<std::uint32_t>(bitmap_size);
    store(room,
          answered != nullptr ? wire::Ack{1, answered->serial, bytes} : wire::Ack{0, 0, bytes});
    early_.write_bitmap(expected_, room + sizeof(wire::Ack));
    std::fill(room + used, room + size, std::byte{0});
  }
  owes_bitmap_ = false;
  send_again(lane, room, size, next_number(), wire::Kind::ack, 0);
  return true;
}

inline bool Stream::must_ack() const {
  return ack() == Ack::urgent || owes_bitmap_ || is_high_water(owed_credits());
}

void Stream::acknowledge() {
  flush();
  if (is_closed()) [[unlikely]] {
    return;
  }
  monitor_.watch(worker_.loop().now());
  if (must_ack()) {
    // The lane that the peer last used is one that it trusts.
    LaneState* const trusted =
        heard_on_ != nullptr && heard_on_->state < LaneState::State::suspect ? heard_on_ : nullptr;
    LaneState* const primary = lanes_.primary();
    if ((trusted == nullptr || !send_ack(*trusted)) && primary != nullptr && primary != trusted) {
      send_ack(*primary);
    }
  } else if (!timer_.running() && owes_ack()) {
    set_ack(Ack::delayed);
    serve_soon();
  }
  flush();
}

void Stream::serve_soon() {
  if (!timer_.running()) {
    worker_.loop().timers().start(timer_, worker_.loop().now() + short_wait);
  }
}

/// An acknowledgement becomes urgent if no frame has carried it since the timer was started.
void Stream::on_timer() {
  if (ack() == Ack::delayed) {
    hasten_ack();
  }
  schedule();
}

}  // namespace railyard
