// The code that runs for each frame and each poll.

#include "shm_pmd/lane.hpp"
#include "shm_pmd/port.hpp"

namespace railyard::shm {
namespace {

// A batch ends at either bound, so that other lanes get their turn and the writer its room.
constexpr std::size_t batch_frames = 64;
constexpr std::size_t batch_bytes = 64 * kib;

}  // namespace

std::byte* Lane::make_room(std::size_t size) {
  if (failed()) [[unlikely]] {
    return nullptr;
  }
  std::byte* const room = writer_.claim(size);
  if (room == nullptr) [[unlikely]] {
    on_full();
  }
  return room;
}

/// A core on another die or socket reads from memory several times faster than from this one's
/// cache. That is worth the half that one which shares the cache loses.
void Lane::copy_in(std::byte* to, Bytes payload) {
  std::size_t done = (0 - reinterpret_cast<std::uintptr_t>(to)) % cache_line;
  std::memcpy(to, payload.data(), done);
  for (; payload.size() - done >= cache_line; done += cache_line) {
    stream_line(to + done, payload.data() + done);
  }
  std::memcpy(to + done, payload.data() + done, payload.size() - done);
  full_barrier();
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  writer_.commit(size);
  if (flush == pmd::Flush::now) {
    Lane::flush();
  }
}

void Lane::flush() {
  waker_barrier(sleeper_pays_);
  if (writer_.take_sleeper()) [[unlikely]] {
    wake_peer();
  }
}

inline std::size_t Lane::deliver() {
  std::size_t frames = 0;
  for (std::size_t bytes = 0; frames < batch_frames && bytes < batch_bytes && !failed(); ++frames) {
    const Bytes frame = reader_.next();
    if (frame.empty()) {
      break;
    }
    bytes += frame.size();
    user_->on_frame(frame, 0);
  }
  reader_.release();
  waker_barrier(sleeper_pays_);
  if (reader_.take_sleeper()) [[unlikely]] {
    wake_peer();
  }
  if (reader_.corrupt()) [[unlikely]] {
    check_rings();
  }
  busy_ = true;
  return frames;
}

inline std::size_t Lane::poll() {
  std::size_t work = reader_.ready() ? deliver() : 0;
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
    attend(now);
  }
  for (Lane* lane = active_.front(); lane != nullptr;) {
    work += lane->poll();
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

pmd::CopyState Lane::write(std::span<const pmd::Copy> copies, std::uint64_t /*cookie*/) {
  return usable() ? copier_.write(copies) : pmd::CopyState::refused;
}

}  // namespace railyard::shm
