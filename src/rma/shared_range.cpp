#include "rma/shared_range.hpp"

namespace railyard {
namespace {

// The kernel that holds an opening up may itself be waiting for the bytes.
constexpr auto time_to_open = std::chrono::seconds(1);

}  // namespace

SharedRange::~SharedRange() {
  for (std::shared_ptr<Opened>& opened : opened_) {
    const auto thread = opened->device->thread;
    thread->post([closed = std::move(opened)] {});
  }
}

Result<const std::byte*> SharedRange::open(const DevicePlace& place, Deadline now) {
  if (!place.device->can.shares) {
    return nullptr;
  }
  const Opened& opened = find_or_open(place.device, now);
  if (opened.done) {
    return opened.memory.get();
  }
  if (now < opened.patience_ends || place.use->mode == GpuMemory::direct) {
    return Error(Errc::try_again);
  }
  place.device->warn("is staged for a peer on this host",
                     Error(Errc::timed_out, "opening the peer's memory waits, as for a kernel"));
  return nullptr;
}

const SharedRange::Opened& SharedRange::find_or_open(const std::shared_ptr<Device>& device,
                                                     Deadline now) {
  for (const auto& opened : opened_) {
    if (opened->device == device) {
      return *opened;
    }
  }
  opened_.push_back(std::make_shared<Opened>(device, now + time_to_open));
  device->thread->post([opened = opened_.back(), handle = handle_, size = size_] {
    Device& opener = *opened->device;
    if (auto memory = opener.provider->open_shared(opener.ordinal, handle, size)) {
      opened->memory = std::move(*memory);
    } else {
      opener.warn("is staged for a peer on this host", memory.error());
    }
    opened->done = true;
  });
  return *opened_.back();
}

}  // namespace railyard
