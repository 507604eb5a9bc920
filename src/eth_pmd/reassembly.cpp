#include "eth_pmd/reassembly.hpp"

namespace railyard::eth {
namespace {

unsigned index_of(const Headers& headers) { return headers.fragment % 16U; }
unsigned last_index_of(const Headers& headers) { return headers.fragment / 16U; }

}  // namespace

bool Reassembly::is_plausible(const Headers& headers, std::size_t size, std::size_t packet_size) {
  const bool fits = index_of(headers) * packet_size + size <= pmd::standard_frame_size;
  return fits && (index_of(headers) == last_index_of(headers)
                      ? size != 0 && size <= packet_size
                      : index_of(headers) < last_index_of(headers) && size == packet_size);
}

Bytes Reassembly::add(const Headers& headers, Bytes fragment, std::size_t packet_size,
                      std::optional<std::uint64_t> packet_number) {
  const std::uint64_t number = packet_number ? *packet_number - index_of(headers) : headers.frame;
  const std::size_t place =
      place_of({headers.lane, number, static_cast<std::uint8_t>(last_index_of(headers) + 1)});
  Frame& frame = (*frames_)[place];
  const std::size_t offset = index_of(headers) * packet_size;
  copy_bytes(frame.bytes.data() + offset, fragment);
  if (index_of(headers) == last_index_of(headers)) {
    frame.size = offset + fragment.size();
  }
  frame.missing &= ~(1U << index_of(headers));
  if (frame.missing != 0) {
    return {};
  }
  names_[place] = {};
  return Bytes(frame.bytes).first(frame.size);
}

void Reassembly::forget(LaneKey lane) {
  for (Key& name : names_) {
    name = name.lane == lane ? Key() : name;
  }
}

std::size_t Reassembly::place_of(const Key& name) {
  for (std::size_t age = 0; age < capacity; ++age) {
    if (const std::size_t place = (newest_ + capacity - age) % capacity; names_[place] == name) {
      return place;
    }
  }
  // Places are reused in turn, so that no fragment lasts until its frame's number comes round
  // again.
  newest_ = (newest_ + 1) % capacity;
  names_[newest_] = name;
  (*frames_)[newest_].missing = (1U << name.fragments) - 1;
  return newest_;
}

}  // namespace railyard::eth
