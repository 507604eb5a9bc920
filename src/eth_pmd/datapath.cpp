// What each frame passes through.

#include <algorithm>

#include "eth_pmd/port.hpp"

namespace railyard::eth {

std::byte* Lane::make_room(std::size_t size) {
  const std::size_t packet_size = capabilities().packet_size;
  in_fragments_ = size > packet_size;
  if (reason_ || !port_->reserve(in_fragments_ ? (size - 1) / packet_size + 1 : 1)) [[unlikely]] {
    return nullptr;
  }
  return in_fragments_ ? port_->unfragmented_.data() : room_in(port_->next_mbuf());
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  if (in_fragments_) {
    commit_in_fragments(Bytes(port_->unfragmented_).first(size));
  } else {
    port_->enqueue(header_template_, size);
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
    port_->enqueue(header_template_, fragment.size(), static_cast<std::uint8_t>(16 * last + index),
                   frames_in_fragments_);
  }
}

void Lane::flush() { port_->flush(); }

inline void Port::enqueue(const HeaderTemplate& header_template, std::size_t size,
                          std::uint8_t fragment, std::uint16_t frame) {
  rte_mbuf* const packet = spare_mbufs_[--spare_count_];
  header_template.write_headers(*packet, offloads_checksums_, Type::frame, size, fragment, frame);
  if (header_template.is_local()) [[unlikely]] {
    nic_->pass_on(Packet(packet));  // A NIC does not hand back what it sends.
  } else {
    tx_buffer_[tx_count_++] = packet;
  }
}

bool Port::make_room(std::size_t count) {
  if (tx_count_ + count > tx_buffer_.size()) {
    flush();
  }
  if (spare_count_ < count &&
      rte_pktmbuf_alloc_bulk(nic_->ethdev().pool, &spare_mbufs_[spare_count_],
                             static_cast<unsigned>(count - spare_count_)) == 0) {
    spare_count_ = count;
  }
  const bool has_room = spare_count_ >= count && tx_count_ + count <= tx_buffer_.size();
  wanted_ = has_room ? wanted_ : count;
  return has_room;
}

void Port::flush() {
  if (tx_count_ == 0) {
    return;
  }
  const Packets tx_buffer = Packets(tx_buffer_).first(tx_count_);
  const std::size_t sent = queue_.send(tx_buffer, role_);
  tx_count_ -= sent;
  if (tx_count_ != 0 && sent != 0) [[unlikely]] {
    std::ranges::copy(tx_buffer.subspan(sent), tx_buffer.begin());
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
    shared_->heard = heard_ = true;
  }
  const Headers& headers = headers_of(packet);
  const Bytes payload = payload_of(packet);
  if (arrival_queue(packet) != port_->queue_.index() && headers.type == Type::frame) [[unlikely]] {
    steer(headers);
  }
  if (headers.type == Type::frame && headers.fragment == 0 &&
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
    packets = nic_->receive(queue_, role_, slot_, burst);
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
