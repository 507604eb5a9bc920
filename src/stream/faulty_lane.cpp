#include "stream/faulty_lane.hpp"

#include "base/units.hpp"

namespace railyard {
namespace {

// Frames that would be delayed beyond this many bytes are dropped, as by a full switch.
constexpr std::size_t most_delayed_bytes = 16 * mib;
constexpr auto wait_for_room = std::chrono::microseconds(100);

}  // namespace

FaultyLane::FaultyLane(pmd::Lane& lane, const Fault& fault, PollLoop& loop, std::uint32_t seed,
                       Counter& dropped)
    : pmd::Lane({.frame_size = lane.capabilities().frame_size,
                 .packet_size = lane.capabilities().packet_size,
                 .ordered = lane.capabilities().ordered,
                 .checked = lane.capabilities().checked}),
      lane_(lane),
      delay_(fault.delay),
      loop_(loop),
      random_(seed),
      drops_(fault.drop_share),
      dropped_(dropped) {}

std::byte* FaultyLane::make_room(std::size_t size) {
  if (delay_ == Duration{}) {
    return lane_.claim(size);
  }
  claimed_.resize(size);
  return claimed_.data();
}

void FaultyLane::commit(std::size_t size, pmd::Flush flush) {
  if (drops_(random_) || delayed_bytes_ > most_delayed_bytes) {
    dropped_.add();
    return;
  }
  if (delay_ == Duration{}) {
    lane_.commit(size, flush);
    return;
  }
  claimed_.resize(size);
  delayed_bytes_ += size;
  delayed_.push_back({loop_.now() + delay_, std::exchange(claimed_, {})});
  loop_.timers().start(timer_, delayed_.front().due);
}

void FaultyLane::release() {
  for (; !delayed_.empty() && delayed_.front().due <= loop_.now(); delayed_.pop_front()) {
    const Buffer& frame = delayed_.front().frame;
    std::byte* const room = lane_.claim(frame.size());
    if (room == nullptr) {
      break;
    }
    copy_bytes(room, frame);
    lane_.commit(frame.size(), pmd::Flush::later);
    delayed_bytes_ -= frame.size();
  }
  lane_.flush();
  if (!delayed_.empty()) {
    loop_.timers().start(timer_, std::max(delayed_.front().due, loop_.now() + wait_for_room));
  }
}

}  // namespace railyard
