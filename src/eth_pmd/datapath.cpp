// What each frame passes through.

#include <algorithm>

#include "eth_pmd/port.hpp"

namespace railyard::eth {

std::byte* Lane::make_room(std::size_t size) {
  const std::size_t packet_size = capabilities().packet_size;
  in_pieces_ = size > packet_size;
  if (reason_ || !port_->reserve(in_pieces_ ? (size - 1) / packet_size + 1 : 1)) [[unlikely]] {
    return nullptr;
  }
  return in_pieces_ ? port_->unsplit_.data() : room_in(port_->next_blank());
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  if (in_pieces_) {
    commit_in_pieces(Bytes(port_->unsplit_).first(size));
  } else {
    port_->hold(envelope_, size);
  }
  if (flush == pmd::Flush::now) {
    port_->flush();
  }
}

void Lane::commit_in_pieces(Bytes frame) {
  const std::size_t packet_size = capabilities().packet_size;
  const std::size_t last = (frame.size() - 1) / packet_size;
  frames_in_pieces_ = static_cast<std::uint16_t>(frames_in_pieces_ + (last != 0 ? 1 : 0));
  for (std::size_t index = 0; index <= last; ++index) {
    const Bytes piece =
        frame.subspan(index * packet_size, index == last ? std::dynamic_extent : packet_size);
    copy_bytes(room_in(port_->next_blank()), piece);
    port_->hold(envelope_, piece.size(), static_cast<std::uint8_t>(16 * last + index),
                frames_in_pieces_);
  }
}

void Lane::flush() { port_->flush(); }

inline void Port::hold(const Envelope& envelope, std::size_t size, std::uint8_t piece,
                       std::uint16_t frame) {
  rte_mbuf* const packet = blanks_[--blank_count_];
  envelope.seal(*packet, offloads_checksums_, Type::frame, size, piece, frame);
  if (envelope.is_local()) [[unlikely]] {
    nic_->pass_on(Packet(packet));  // A NIC does not hand back what it sends.
  } else {
    held_[held_count_++] = packet;
  }
}

bool Port::make_room(std::size_t count) {
  if (held_count_ + count > held_.size()) {
    flush();
  }
  if (blank_count_ < count &&
      rte_pktmbuf_alloc_bulk(nic_->ethdev().pool, &blanks_[blank_count_],
                             static_cast<unsigned>(count - blank_count_)) == 0) {
    blank_count_ = count;
  }
  const bool has_room = blank_count_ >= count && held_count_ + count <= held_.size();
  wanted_ = has_room ? wanted_ : count;
  return has_room;
}

void Port::flush() {
  if (held_count_ == 0) {
    return;
  }
  const Packets held = Packets(held_).first(held_count_);
  const std::size_t sent = queue_.send(held, role_);
  held_count_ -= sent;
  if (held_count_ != 0 && sent != 0) [[unlikely]] {
    std::ranges::copy(held.subspan(sent), held.begin());
  }
}

inline Lane* Port::find(LaneKey key) {
  if (latest_ == nullptr || latest_->key() != key) {
    const auto found = lanes_.find(key);
    latest_ = found == lanes_.end() ? nullptr : found->second.get();
  }
  return latest_;
}

inline void Lane::on_packet(rte_mbuf& packet) {
  if (reason_) [[unlikely]] {
    return;
  }
  if (!heard_) [[unlikely]] {
    life_->heard = heard_ = true;
  }
  const Headers& headers = headers_of(packet);
  const Bytes payload = payload_of(packet);
  if (arrival_queue(packet) != port_->queue_.index() && headers.type == Type::frame) [[unlikely]] {
    steer(headers);
  }
  if (headers.type == Type::frame && headers.piece == 0 &&
      payload.size() - 1 < capabilities().packet_size) [[likely]] {
    user_->on_frame(payload, 0);
  } else {
    on_other_packet(headers, payload);
  }
}

std::size_t Port::poll(Deadline /*now*/) {
  Burst burst;
  Packets packets;
  if (!lanes_.empty()) {
    flush();
    packets = nic_->receive(queue_, role_, seat_, burst);
  }
  if (packets.empty() && !inbox_.empty()) {
    packets = inbox_.pop(burst);
  }
  for (rte_mbuf* const received : packets) {
    Packet packet(received);
    if (Lane* const lane = find(headers_of(*packet).lane)) [[likely]] {
      lane->on_packet(*packet);
    } else {
      on_stray(std::move(packet));
    }
  }
  std::size_t work = packets.size();
  if (!closing_.empty()) [[unlikely]] {
    work += end_lanes();
  }
  if (wanted_ != 0 && reserve(wanted_)) [[unlikely]] {
    wanted_ = 0;
    ++work;
  }
  return work;
}

}  // namespace railyard::eth
