// The code that runs for each frame and each poll.

#include "shm_pmd/lane.hpp"
#include "shm_pmd/port.hpp"

namespace railyard::shm {
namespace {

// A batch is bounded, so that other lanes get their turn and the writer its room. Each frame counts
// as its size plus `frame_weight`.
constexpr std::size_t batch_weight = 64 * kib;
constexpr std::size_t frame_weight = 512;

// A reader that polls right behind a stream of frames takes each line away from the writer several
// times. So once it has caught up with one, it leaves the ring alone for this long.
constexpr auto backoff_time = std::chrono::nanoseconds(2500);
// A send ends that pause, unless it follows so many frames that it is likely to be just their ack.
constexpr std::size_t frames_per_ack = 64;

}  // namespace

std::byte* Lane::make_room(std::size_t size) {
  if (failed()) [[unlikely]] {
    return nullptr;
  }
  const MutableBytes room = writer_.make_room(ready_, size);
  ready_ = room.data();
  ready_end_ = ready_ + room.size();
  if (room.empty()) [[unlikely]] {
    on_full();
    return nullptr;
  }
  return ready_;
}

Lane::Bulk& Lane::bulk() {
  if (!bulk_) [[unlikely]] {
    bulk_ = std::make_unique<Bulk>();
  }
  return *bulk_;
}

void Lane::copy_in(std::byte* to, Bytes payload) {
  bulk().payloads.write(writer_, ready_, to, payload);
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  ready_ = writer_.commit(ready_, size);
  if (flush == pmd::Flush::now) {
    Lane::flush();
  }
}

void Lane::flush() {
  waker_barrier(sleeper_pays_);
  if (writer_.reader_parked()) [[unlikely]] {
    wake_reader();
  }
}

[[gnu::noinline]] void Lane::wake_reader() {
  if (writer_.take_sleeper(ready_)) {
    wake_peer();
  }
}

[[gnu::noinline]] std::size_t Lane::deliver(Deadline now) {
  std::size_t frames = 0;
  for (std::size_t weight = 0; weight < batch_weight && !failed(); ++frames) {
    const Bytes frame = reader_.next();
    if (frame.empty()) {
      if (frames > 1 || (frames == 1 && reader_.in_burst())) {
        backoff_ends_ = now + backoff_time;
      }
      break;
    }
    weight += frame.size() + frame_weight;
    user_->on_frame(frame);
  }
  reader_.release();
  waker_barrier(sleeper_pays_);
  if (reader_.take_sleeper()) [[unlikely]] {
    wake_peer();
  }
  if (reader_.corrupt()) [[unlikely]] {
    check_rings();
  }
  frames_since_send_ += frames;
  busy_ = true;
  return frames;
}

inline std::size_t Lane::poll(Deadline now) {
  if (writer_.end_burst() && std::exchange(frames_since_send_, 0) < frames_per_ack) {
    backoff_ends_ = {};  // An answer may be on its way.
  }
  std::size_t work = 0;
  if (now < backoff_ends_) {
    work = 1;  // A poll that reports no work has found the ring empty.
  } else if (reader_.ready()) {
    work = deliver(now);
  } else if (reader_.filling()) [[unlikely]] {
    reader_.fetch_announced();
  } else {
    writer_.prepare(ready_, ready_end_);
  }
  if (writer_.can_resume()) [[unlikely]] {
    writer_.resume();
    busy_ = true;
    ++work;
  }
  if (hung_up_) [[unlikely]] {
    on_hung_up();
  }
  return work;
}

std::size_t Port::poll(Deadline now) {
  std::size_t work = 0;
  if (doorbell_->rung() || waited_ || now >= next_sweep_) [[unlikely]] {
    handle_events(now);
  }
  for (Lane* lane = active_.front(); lane != nullptr;) {
    work += lane->poll(now);
    Lane& polled = *std::exchange(lane, active_.next(*lane));
    if (polled.failed()) [[unlikely]] {
      retire(polled);
      ++work;
    }
  }
  return work;
}

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  return copier_.expose(memory);
}

std::optional<pmd::Import> Lane::import(const pmd::RemoteMemory& memory, std::size_t size) {
  if (Copier::needs_file(memory)) {
    drain_socket();
  }
  return copier_.import(memory, size);
}

pmd::CopyState Lane::read(std::span<const pmd::Copy> copies, std::uint64_t /*cookie*/) {
  return usable() ? copier_.read(copies) : pmd::CopyState::refused;
}

bool Lane::prefers_read(std::size_t size) const {
  if (size <= SharedRing::max_frame_size) {
    return true;  // It was offered for want of credits, which its chunks would need too.
  }
  const Chooser<Fetch> chooser = bulk_ ? bulk_->fetches[size] : Chooser<Fetch>();
  return chooser.due().value_or(chooser.current()) == Fetch::read;
}

void Lane::note_fetch(std::size_t size, bool by_read, Duration time) {
  if (size <= SharedRing::max_frame_size) {
    return;
  }
  Chooser<Fetch>& chooser = bulk().fetches[size];
  if (chooser.due() == (by_read ? Fetch::read : Fetch::frames)) {
    chooser.record(cost_of(time, size));
  } else {
    chooser.count(1);
  }
}

pmd::CopyState Lane::write(std::span<const pmd::Copy> copies, std::uint64_t /*cookie*/) {
  return usable() ? copier_.write(copies) : pmd::CopyState::refused;
}

}  // namespace railyard::shm
