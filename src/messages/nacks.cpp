#include "messages/nacks.hpp"

#include <algorithm>

namespace railyard {

void Nacks::add(const wire::Nack& nack) {
  entries_.push_back({nack});
  stream_.withhold_from(entries_.front().nack.frame);
}

bool Nacks::review() {
  std::size_t arrived = 0;
  while (arrived < sent_ && stream_.received_up_to(entries_[arrived].carrier + 1)) {
    ++arrived;
  }
  if (arrived == 0) {
    return false;
  }
  entries_.erase(entries_.begin(), entries_.begin() + static_cast<std::ptrdiff_t>(arrived));
  sent_ -= arrived;
  stream_.withhold_from(idle() ? std::nullopt : std::optional(entries_.front().nack.frame));
  return true;
}

void Nacks::pump() {
  while (has_unsent()) {
    const std::size_t count =
        std::min(entries_.size() - sent_, stream_.longest_batch() / sizeof(wire::Nack));
    const Stream::Room room = stream_.begin(wire::Kind::nack, count * sizeof(wire::Nack));
    if (!room) {
      return;
    }
    for (std::size_t place = 0; place < count; ++place) {
      Entry& entry = entries_[sent_++];
      entry.carrier = stream_.next_number();
      store(room.body + place * sizeof(wire::Nack), entry.nack);
    }
    stream_.commit(room, wire::Kind::nack, count * sizeof(wire::Nack));
  }
}

}  // namespace railyard
