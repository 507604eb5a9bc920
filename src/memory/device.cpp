#include "memory/device.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"

namespace railyard {
namespace {

constexpr std::size_t pinned_bounces = 64;
constexpr auto pause_after_failed_pinning = std::chrono::seconds(10);

}  // namespace

Device::Device(std::shared_ptr<DeviceProvider> owner, unsigned number, std::string pci_address)
    : provider(std::move(owner)),
      can(provider->capabilities()),
      ordinal(number),
      name(fmt::format("{}:{}", provider->name(), number)),
      pci(std::move(pci_address)),
      needs_flush(can.flushes && provider->needs_flush(number)) {}

std::shared_ptr<Device> Device::create(std::shared_ptr<DeviceProvider> owner, unsigned number,
                                       std::string pci_address) {
  return {new Device(std::move(owner), number, std::move(pci_address)), [](Device* device) {
            const auto own_thread = device->thread;
            own_thread->post([doomed = std::unique_ptr<Device>(device)] {});
          }};
}

DeviceLease Device::take_bounce() {
  const std::lock_guard lock(mutex_);
  if (!pinned_ && Clock::now() >= may_pin_at_) {
    may_pin_at_ = no_deadline;
    thread->post([self = shared_from_this()] { self->pin_bounces(); });
  }
  if (spare_bounces_.empty()) {
    return {static_cast<std::byte*>(::operator new(bounce_size, std::nothrow)),
            [](std::byte* memory) { ::operator delete(memory); }};
  }
  std::byte* const spare = spare_bounces_.back();
  spare_bounces_.pop_back();
  return {spare, [self = shared_from_this()](std::byte* memory) mutable {
            const auto device = std::move(self);  // A weak pointer would keep this closure.
            const std::lock_guard returning(device->mutex_);
            device->spare_bounces_.push_back(memory);
          }};
}

/// Pins all in one call, since a driver may hold other threads' calls up while this one waits.
void Device::pin_bounces() {
  auto pinned = provider->allocate_pinned(ordinal, pinned_bounces * bounce_size);
  if (!pinned) {
    warn("is staged through pageable memory", pinned.error());
  }
  const std::lock_guard lock(mutex_);
  may_pin_at_ = after(pause_after_failed_pinning);
  pinned_ = pinned.value_or(nullptr);
  for (std::size_t index = 0; pinned_ && index < pinned_bounces; ++index) {
    spare_bounces_.push_back(pinned_.get() + index * bounce_size);
  }
}

Result<DeviceLease> Device::allocate(std::size_t size) const {
  if (auto memory = provider->allocate(ordinal, size)) {
    return memory;
  }
  thread->wait();  // What is still to be freed may make the room.
  return provider->allocate(ordinal, size);
}

void Device::release_later(DeviceLease lease) {
  // A pair's members go in reverse, so the provider outlives its lease.
  thread->post([held = std::pair(shared_from_this(), std::move(lease))] {});
}

void Device::warn(std::string_view consequence, const Error& cause) {
  const std::lock_guard lock(mutex_);
  if (warnings_.emplace(cause.detail()).second) {
    log(LogLevel::warning, "memory of {} {}: {}", name, consequence, cause.detail());
  }
}

void Device::drain() {
  std::vector<Slot*> taken;
  std::unique_lock lock(mutex_);
  for (const auto& slot : slots_) {
    if (slot->taken) {
      taken.push_back(slot.get());
    }
  }
  lock.unlock();
  for (Slot* const slot : taken) {
    const std::lock_guard turn(slot->mutex);
    slot->queue->wait();
  }
}

Result<Device::Slot*> Device::take_slot() {
  const std::lock_guard lock(mutex_);
  for (const auto& slot : slots_) {
    if (!std::exchange(slot->taken, true)) {
      return slot.get();
    }
  }
  auto queue = provider->open_queue(ordinal);
  if (!queue) {
    return queue.error();
  }
  slots_.push_back(std::make_unique<Slot>());
  slots_.back()->queue = std::move(*queue);
  return slots_.back().get();
}

Status CopyQueue::start(const std::shared_ptr<Device>& device, std::span<const DeviceCopy> batch) {
  if (device_ != device) {
    reset();
    const auto slot = device->take_slot();
    if (!slot) {
      return slot.error();
    }
    device_ = device;
    slot_ = *slot;
  }
  const std::lock_guard turn(slot_->mutex);
  Status started = slot_->queue->start(batch);
  if (started) {
    ++batches_;
  } else {
    slot_->queue->wait();
  }
  return started;
}

Status CopyQueue::take_oldest() {
  const std::lock_guard turn(slot_->mutex);
  Status ended = slot_->queue->take_oldest();
  if (ended.failed()) {
    slot_->queue->wait();  // It may be only the question that failed.
  }
  batches_ -= ended.try_again() ? 0 : 1;
  return ended;
}

void CopyQueue::wait() {
  if (batches_ != 0) {
    const std::lock_guard turn(slot_->mutex);
    slot_->queue->wait();
  }
}

void CopyQueue::reset() {
  if (!device_) {
    return;
  }
  wait();
  while (batches_ != 0 && !take_oldest().try_again()) {
  }
  {
    // A queue that has not ended its batches even now is broken, and nobody else gets it.
    const std::lock_guard lock(device_->mutex_);
    slot_->taken = std::exchange(batches_, 0) != 0;
  }
  device_.reset();
}

DeviceLease BounceAllocator::take(Device& device, std::size_t size) {
  if (size > room_) {
    buffer_ = device.take_bounce();
    room_ = buffer_ ? Device::bounce_size : 0;
  }
  if (!buffer_) {
    return {};
  }
  return {buffer_, buffer_.get() + Device::bounce_size - std::exchange(room_, room_ - size)};
}

void CopyBatch::add(const DeviceCopy& copy, const void* region,
                    const std::shared_ptr<const void>& other) {
  const bool same_holders =
      region == region_ && !other_.owner_before(other) && !other.owner_before(other_);
  DeviceCopy* const last = same_holders && !copies_.empty() ? &copies_.back() : nullptr;
  if (last != nullptr && last->to + last->size == copy.to && last->from + last->size == copy.from) {
    last->size += copy.size;
  } else {
    copies_.push_back(copy);
    region_ = region;
    other_ = other;
  }
}

}  // namespace railyard
