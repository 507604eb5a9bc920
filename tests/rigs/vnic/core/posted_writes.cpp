#include "core/posted_writes.hpp"

#include <infiniband/verbs.h>

namespace vnic {
namespace {

constexpr std::size_t most_posted_bytes = std::size_t{8} << 20;

}  // namespace

PostedWrites::PostedWrites(Engine& engine, const Settings& settings, Place place,
                           DeviceState& device)
    : engine_(engine), device_(device), chance_(settings, place, most_qps) {}

void PostedWrites::post(std::uint32_t qp, Target target, Bytes payload) {
  std::uint32_t delay_us = device_.hardware.late_writes_ms * 1000;
  if (delay_us == 0 || payload.empty()) {
    store(target, payload);
    return;
  }
  if (target.pd->is_relaxed(target.key)) {
    delay_us -= chance_.below(delay_us / 2);
  }
  const std::chrono::microseconds delay(delay_us);
  writes_.emplace(
      engine_.now() + delay,
      Write{qp, target, target.pd->is_on_gpu(target.key), {payload.begin(), payload.end()}});
  bytes_ += payload.size();
  ++device_.counters.late_writes;
  while (bytes_ > most_posted_bytes) {
    land(writes_.begin());
  }
  engine_.after(delay, [this] {
    while (!writes_.empty() && writes_.begin()->first <= engine_.now()) {
      land(writes_.begin());
    }
  });
}

void PostedWrites::flush(std::uint32_t qp) {
  land_if([qp](const Write& write) { return write.qp == qp; });
}

void PostedWrites::flush_for_read(const Pd& pd, std::uint32_t key) {
  land_if([on_gpu = pd.is_on_gpu(key)](const Write& write) { return write.to_gpu == on_gpu; });
  pd.note_read(key);
}

void PostedWrites::flush_all() {
  land_if([](const Write&) { return true; });
}

// A GPU's memory may have been freed meanwhile.
void PostedWrites::store(Target target, Bytes payload) {
  if (const auto memory = target.pd->translate(target.key, target.address, payload.size(),
                                               IBV_ACCESS_REMOTE_WRITE)) {
    target.pd->store(*memory, payload);
  }
}

PostedWrites::Queue::iterator PostedWrites::land(Queue::iterator write) {
  store(write->second.target, write->second.payload);
  bytes_ -= write->second.payload.size();
  return writes_.erase(write);
}

void PostedWrites::land_if(const std::function<bool(const Write&)>& chosen) {
  for (auto write = writes_.begin(); write != writes_.end();) {
    write = chosen(write->second) ? land(write) : std::next(write);
  }
}

}  // namespace vnic
