// Where a device has no RDMA write, a lane asks the target to read instead.

#include <algorithm>
#include <bit>

#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

constexpr std::size_t max_writable_ranges = 4096;

}  // namespace

void Lane::allow_reads_into(const pmd::LocalMemory& memory) {
  const auto start = reinterpret_cast<std::uintptr_t>(memory.bytes.data());
  const std::uint32_t lkey = lkey_of(memory.handle->local);
  if (writable_.size() == max_writable_ranges && !writable_.contains(lkey)) {
    writable_.clear();  // A write to a forgotten range closes the lane, and is replayed.
  }
  auto& [low, high] = writable_.try_emplace(lkey, start, start).first->second;
  low = std::min<std::uint64_t>(low, start);
  high = std::max<std::uint64_t>(high, start + memory.bytes.size());
}

pmd::CopyState Lane::send_read_request(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  SendBuffer* const frame = posting_ ? take_buffer() : nullptr;
  if (frame == nullptr) {
    on_blocked();
    return pmd::CopyState::busy;
  }
  const unsigned batch = begin_batch(copies.size(), cookie);
  copying_->sent_as_requests |= bit_of(batch);
  std::byte* place = frame->data + sizeof(ReadRequest);
  for (const pmd::Copy& one : copies) {
    store(place, ReadSegment{reinterpret_cast<std::uintptr_t>(one.local), one.remote,
                             rkey_of(one.local_key), lkey_of(one.remote_key), one.size});
    place += sizeof(ReadSegment);
  }
  queue_read_request(*frame, {ReadRequest::Kind::read, batch}, copies.size() * sizeof(ReadSegment));
  flush();
  return pmd::CopyState::posted;
}

void Lane::queue_read_request(SendBuffer& frame, ReadRequest read_request, std::size_t body_size) {
  store(frame.data, read_request);
  frame.size = static_cast<std::uint32_t>(sizeof read_request + body_size);
  frame.token = peer_token_ | read_request_flag;
  unposted_.push_back(frame);
}

void Lane::on_read_request(Bytes packet) {
  Decoder decoder(packet);
  const auto read_request = decoder.get<ReadRequest>();
  const std::uint64_t bit = read_request.batch < max_batches ? bit_of(read_request.batch) : 0;
  if (read_request.kind == ReadRequest::Kind::done && (copying().sent_as_requests & bit) != 0) {
    copying_->sent_as_requests &= ~bit;
    end_batch(read_request.batch);
  } else if (read_request.kind == ReadRequest::Kind::read &&
             (~copying().for_peer.busy & bit) != 0) {
    read_for_peer(read_request.batch, decoder);
  } else {
    fail({Errc::protocol, "the peer sent something that is not a frame"});
  }
}

void Lane::read_for_peer(unsigned batch, Decoder segments) {
  const std::size_t count = segments.rest().size() / sizeof(ReadSegment);
  if (count == 0 || count > pmd::max_copies) {
    fail({Errc::protocol, "the peer asked for a malformed pull"});
  }
  for (std::size_t index = 0; index < count && is_open(); ++index) {
    const auto segment = segments.get<ReadSegment>();
    // The device would write wherever the lkey reaches.
    const auto range = writable_.find(segment.destination_lkey);
    if (range == writable_.end() || segment.size == 0 || segment.size > pmd::max_copy_size ||
        segment.destination < range->second.first || segment.destination > range->second.second ||
        segment.size > range->second.second - segment.destination) {
      fail({Errc::closed, "the peer tried to write to memory that it has not been shown"},
           {Errc::bad_key});
    } else {
      queue_copy({this, reinterpret_cast<std::byte*>(segment.destination), segment.source,
                  segment.destination_lkey, segment.source_rkey,
                  static_cast<std::uint32_t>(segment.size), static_cast<std::uint8_t>(batch),
                  CopyOrder::Kind::read_for_peer});
    }
  }
  copying_->for_peer.busy |= bit_of(batch);
  copying_->for_peer.copies_left[batch] = static_cast<std::uint8_t>(count);
  port_->schedule(*this);
}

void Lane::confirm_reads() {
  while (posting_ && copying_ && copying_->to_confirm != 0) {
    SendBuffer* const frame = take_buffer();
    if (frame == nullptr) {
      return;
    }
    const auto batch = static_cast<unsigned>(std::countr_zero(copying_->to_confirm));
    copying_->to_confirm &= ~bit_of(batch);
    copying_->for_peer.busy &= ~bit_of(batch);
    queue_read_request(*frame, {ReadRequest::Kind::done, batch}, 0);
  }
}

}  // namespace railyard::efa
