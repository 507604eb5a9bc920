#include "shm_pmd/payload_writer.hpp"

#include <cstring>

namespace railyard::shm {
namespace {

// A waiting reader is told of a payload's progress in steps of this size. Each step costs the
// writer a cache miss.
constexpr std::size_t announced_step = 8 * kib;
constexpr std::size_t page_size = 4 * kib;

std::size_t distance_to_line(const std::byte* place) {
  return (0 - reinterpret_cast<std::uintptr_t>(place)) % cache_line;
}

void copy_with(Stores stores, std::byte* to, Bytes from) {
  std::size_t done = 0;
  if (stores == Stores::streaming) {
    done = std::min(from.size(), distance_to_line(to));
    std::memcpy(to, from.data(), done);
    for (; from.size() - done >= cache_line; done += cache_line) {
      stream_line(to + done, from.data() + done);
    }
  } else if ((SharedRing::address_of(to) - SharedRing::address_of(from.data())) % page_size <
             cache_line) {
    // The string instruction behind a long memcpy can be ten times slower when its destination is
    // just ahead of its source within a page. Frames pass through every such distance.
    for (; from.size() - done >= cache_line; done += cache_line) {
      std::memcpy(to + done, from.data() + done, cache_line);
    }
  }
  std::memcpy(to + done, from.data() + done, from.size() - done);
}

}  // namespace

void PayloadWriter::write(RingWriter& ring, std::byte* frame, std::byte* to, Bytes payload) {
  if (sample_ && ring.fetch_cost() != 0) {
    choosers_[sample_->payload_size].record(sample_->write_cost + ring.fetch_cost());
    sample_.reset();
  }
  Chooser<Stores>& chooser = choosers_[payload.size()];
  const Stores stores = chooser.current();
  std::size_t done = 0;
  if (const auto timed = chooser.due(); timed && !sample_) [[unlikely]] {
    done = std::min(payload.size(), max_timed_size);
    // Stores take their time after they have been issued, so the timing waits for them.
    full_barrier();
    const Clock::time_point start = Clock::now();
    copy_with(*timed, to, payload.first(done));
    full_barrier();
    sample_ = {payload.size(), cost_of(Clock::now() - start, done)};
    ring.time_next_frame();
  } else if (ring.starts_burst()) {
    // The reader is probably waiting, and can fetch each step while the next is copied.
    for (std::size_t end = announced_step + distance_to_line(to);
         end + announced_step / 2 < payload.size(); done = end, end += announced_step) {
      copy_with(stores, to + done, payload.subspan(done, end - done));
      ring.announce(frame, static_cast<std::size_t>(to - frame) + end);
    }
  }
  copy_with(stores, to + done, payload.subspan(done));
  if (stores == Stores::streaming) {
    full_barrier();
  }
  chooser.count(1 + payload.size() / max_timed_size);
}

}  // namespace railyard::shm
