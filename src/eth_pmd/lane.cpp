#include "eth_pmd/lane.hpp"

#include "eth_pmd/port.hpp"

namespace railyard::eth {
namespace {

// A full queue loses some pings, and a pause delays them all for up to a second. Neither explains
// that so many go unanswered for so long.
constexpr unsigned max_unanswered_pings = 8;
constexpr Duration longest_unanswered_time = std::chrono::seconds(2);
// The session asks more often than this for as long as one silence lasts.
constexpr Duration longest_gap_between_pings = std::chrono::seconds(1);
// If all copies are lost, the peer learns of the close when it next sends.
constexpr unsigned copies_of_close = 3;
// Each new source port has one chance in the number of queues to lead to the right one.
constexpr unsigned steerings_per_queue = 64;
constexpr unsigned packets_per_steering = 64;

pmd::Capabilities capabilities_for(std::size_t packet_size, bool encrypted) {
  packet_size -= encrypted ? seal_size : 0;
  return {.frame_size = std::max(packet_size, pmd::standard_frame_size),
          .packet_size = packet_size,
          .checked = true,
          .encrypted = encrypted};
}

}  // namespace

void LaneShared::answer_ping(Nic& nic, const Headers& headers, Bytes payload) {
  const HeaderTemplate reply = HeaderTemplate::reply_to(headers);
  if (!pong_sealer) {
    nic.post(reply, Type::pong, {}, std::min(payload.size(), nic.packet_size()));
  } else if (const auto pong = pong_sealer->answer(headers, payload, reply.headers_for(Type::pong));
             pong && pong->size() <= nic.packet_size()) {
    nic.post(reply, Type::pong, *pong);
  } else {
    nic.count_damaged();
  }
}

Lane::Lane(std::shared_ptr<Nic> nic, const HeaderTemplate& header_template, std::size_t packet_size,
           const std::optional<pmd::LaneKeys>& keys)
    : pmd::Lane(capabilities_for(packet_size, keys.has_value())),
      header_template_(header_template),
      nic_(std::move(nic)) {
  if (keys) {
    cipher_ = std::make_unique<PacketCipher>(*keys);
    shared_->pong_sealer.emplace(*keys);
  }
}

std::byte* Lane::make_room(std::size_t size) {
  const std::size_t packet_size = capabilities().packet_size;
  in_fragments_ = size > packet_size;
  if (reason_ || !port_->begin_claim(*this, in_fragments_ ? (size - 1) / packet_size + 1 : 1))
      [[unlikely]] {
    return nullptr;
  }
  return in_fragments_ ? port_->unfragmented_.data() : room_in(port_->next_mbuf());
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  port_->claimant_ = nullptr;
  if (in_fragments_) {
    commit_in_fragments(Bytes(port_->unfragmented_).first(size));
  } else {
    enqueue(size);
  }
  if (flush == pmd::Flush::now) {
    port_->flush();
  }
}

void Lane::commit_in_fragments(Bytes frame) {
  const std::size_t packet_size = capabilities().packet_size;
  const std::size_t last = (frame.size() - 1) / packet_size;
  frames_in_fragments_ = static_cast<std::uint16_t>(frames_in_fragments_ + (last != 0 ? 1 : 0));
  for (std::size_t index = 0; index <= last; ++index) {
    const Bytes fragment =
        frame.subspan(index * packet_size, index == last ? std::dynamic_extent : packet_size);
    copy_bytes(room_in(port_->next_mbuf()), fragment);
    enqueue(fragment.size(), static_cast<std::uint8_t>(16 * last + index), frames_in_fragments_);
  }
}

void Lane::enqueue(std::size_t size, std::uint8_t fragment, std::uint16_t frame) {
  if (cipher_) {
    const Headers headers = header_template_.headers_for(Type::frame, fragment, frame);
    size = cipher_->seal(headers, {room_in(port_->next_mbuf()), size}).size();
  }
  port_->enqueue(header_template_, size, fragment, frame);
}

void Lane::post(Type type, Bytes payload, std::size_t padded_size) {
  std::array<std::byte, packet_size_for(max_mtu)> room{};
  copy_bytes(room.data(), payload);
  const auto padded = MutableBytes(room).first(std::max(payload.size(), padded_size));
  nic_->post(header_template_, type,
             cipher_ ? cipher_->seal(header_template_.headers_for(type), padded) : Bytes(padded));
}

void Lane::flush() { port_->flush(); }

void Lane::on_packet(rte_mbuf& packet) {
  if (reason_) [[unlikely]] {
    return;
  }
  const Headers& headers = headers_of(packet);
  Bytes payload = payload_of(packet);
  std::optional<std::uint64_t> number;
  if (cipher_) {
    const auto opened = cipher_->open(headers, payload_of(packet));
    if (!opened) [[unlikely]] {
      on_rejected_packet(headers, payload.size());
      return;
    }
    payload = opened->payload;
    number = opened->number;
  }
  if (!heard_) [[unlikely]] {
    shared_->heard = heard_ = true;
  }
  if (arrival_queue(packet) != port_->queue_.index() && headers.type == Type::frame) [[unlikely]] {
    steer(headers);
  }
  if (headers.type == Type::frame && headers.fragment == 0 &&
      payload.size() - 1 < capabilities().packet_size) [[likely]] {
    user_->on_frame(payload);
  } else {
    on_other_packet(headers, payload, number);
  }
}

/// A peer that has given up its attempt, or lost its lane, has no key with which to say so. Its
/// bare `close` is believed only by a lane that has heard nothing else.
[[gnu::noinline]] void Lane::on_rejected_packet(const Headers& headers, std::size_t size) {
  if (!heard_ && headers.type == Type::close && size == 0) {
    on_other_packet(headers, {}, {});
  } else {
    user_->on_rejected_record();
  }
}

/// The peer's slow path answers, so a worker that is not being polled does not pass for a cut.
bool Lane::is_cut() {
  post(Type::ping, {}, capabilities().packet_size);
  const Deadline now = Clock::now();
  if (now > std::exchange(last_ping_, now) + longest_gap_between_pings || unanswered_pings_ == 0) {
    unanswered_pings_ = 0;
    first_unanswered_ping_ = now;
  }
  return unanswered_pings_++ >= max_unanswered_pings &&
         now >= first_unanswered_ping_ + longest_unanswered_time;
}

void Lane::close() {
  if (!reason_) {
    port_->flush();
    send_close();
    end(Errc::closed);
  }
}

void Lane::end(Error reason) {
  reason_ = std::move(reason);
  port_->closing_.push_back(*this);
}

void Lane::send_close() {
  for (unsigned copy = 0; !peer_knows_end_ && copy < copies_of_close; ++copy) {
    post(Type::close);
  }
  peer_knows_end_ = true;
}

[[gnu::noinline]] void Lane::on_other_packet(const Headers& headers, Bytes payload,
                                             std::optional<std::uint64_t> number) {
  const std::size_t packet_size = capabilities().packet_size;
  if (headers.type == Type::close) {
    peer_knows_end_ = true;
    end({Errc::peer_lost, "the peer closed the lane"});
  } else if (headers.type == Type::pong) {
    unanswered_pings_ = 0;
  } else if (headers.type == Type::steer && payload.size() >= sizeof(rte_be16_t)) {
    if (load<rte_be16_t>(payload.data()) == header_template_.headers().udp.src_port) {
      header_template_.try_another_source_port();
    }
  } else if (headers.type == Type::frame && headers.fragment != 0 &&
             Reassembly::is_plausible(headers, payload.size(), packet_size)) {
    if (const Bytes frame = port_->reassembly_.add(headers, payload, packet_size, number);
        !frame.empty()) {
      user_->on_frame(frame);
    }
  } else {
    nic_->count_damaged();
  }
}

/// Asks for other source ports until the NIC's hash leads to this worker's queue. That needs no
/// knowledge of the hash or its key, which some NICs keep to themselves.
[[gnu::noinline]] void Lane::steer(const Headers& headers) {
  const rte_be16_t port = headers.udp.src_port;
  misdirected_ = std::exchange(wrong_port_, port) == port ? misdirected_ + 1 : 0;
  if (!header_template_.is_local() && misdirected_ % packets_per_steering == 0 &&
      steerings_ < steerings_per_queue * nic_->ethdev().queues) {
    ++steerings_;
    post(Type::steer, bytes_of(port));
  }
}

}  // namespace railyard::eth
