#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include <railyard/device.hpp>

#include "base/immovable.hpp"
#include "base/units.hpp"
#include "memory/device_thread.hpp"

namespace railyard {

/// One accelerator, with the queues and pinned buffers that all the process's nodes share. It keeps
/// its provider alive. Any thread may use it.
class Device : public std::enable_shared_from_this<Device>, Immovable {
 public:
  static constexpr std::size_t bounce_size = mib;

  /// Whoever lets go of it last, it is destroyed on its own thread.
  static std::shared_ptr<Device> create(std::shared_ptr<DeviceProvider> owner, unsigned number,
                                        std::string pci_address);

  /// Takes a host buffer of `bounce_size`, or null if the system is out of memory. While no pinned
  /// one is free it is ordinary memory, which is only slower, so no session waits for another.
  DeviceLease take_bounce();
  /// Allocates device memory, which may wait for running kernels.
  [[nodiscard]] Result<DeviceLease> allocate(std::size_t size) const;
  /// Frees memory without waiting for that.
  void release_later(DeviceLease lease);
  /// Logs why a slower way is taken, once for each cause.
  void warn(std::string_view consequence, const Error& cause);
  /// Returns when every copy that the library has started on it has ended.
  void drain();

  const std::shared_ptr<DeviceProvider> provider;
  const DeviceProvider::Capabilities can;
  const unsigned ordinal;
  const std::string name;  ///< `cuda:0`
  const std::string pci;
  const bool needs_flush;
  const std::shared_ptr<DeviceThread> thread = std::make_shared<DeviceThread>();
  std::atomic<bool> retired = false;  ///< its provider is being unregistered

 private:
  friend class CopyQueue;

  struct Slot {
    std::mutex mutex;  ///< against `drain`
    std::unique_ptr<DeviceQueue> queue;
    bool taken = true;
  };

  Device(std::shared_ptr<DeviceProvider> owner, unsigned number, std::string pci_address);

  Result<Slot*> take_slot();
  void pin_bounces();

  std::mutex mutex_;
  std::vector<std::unique_ptr<Slot>> slots_;
  DeviceLease pinned_;
  std::vector<std::byte*> spare_bounces_;
  Deadline may_pin_at_{};
  std::set<std::string> warnings_;
};

/// One user's hold on one of a device's queues. It takes the queue at its first batch, and can move
/// to another device whenever it is idle.
class CopyQueue : Immovable {
 public:
  ~CopyQueue() { reset(); }

  [[nodiscard]] unsigned batches() const { return batches_; }
  [[nodiscard]] bool accepts(const Device& device) const {
    return batches_ == 0 || device_.get() == &device;
  }
  /// Starts a batch. After an error, none of it is under way, and it is not counted.
  Status start(const std::shared_ptr<Device>& device, std::span<const DeviceCopy> batch);
  /// Says how the oldest batch ended, or "try again" while it is under way.
  Status take_oldest();
  void wait();
  /// Waits, forgets its batches, and gives the queue back.
  void reset();

 private:
  std::shared_ptr<Device> device_;
  Device::Slot* slot_ = nullptr;
  unsigned batches_ = 0;
};

/// Cuts a device's bounce buffers into pieces, which lie side by side so that their copies merge.
class BounceAllocator {
 public:
  [[nodiscard]] std::size_t room() const { return room_ != 0 ? room_ : Device::bounce_size; }
  /// Takes a piece, which is null if the system is out of memory.
  DeviceLease take(Device& device, std::size_t size);
  void reset() { *this = {}; }

 private:
  DeviceLease buffer_;
  std::size_t room_ = 0;
};

/// Copies that are to start together. Neighbours merge, but never across two allocations.
class CopyBatch {
 public:
  /// `region` and `other` stand for what holds its two ends.
  void add(const DeviceCopy& copy, const void* region, const std::shared_ptr<const void>& other);
  [[nodiscard]] std::span<const DeviceCopy> copies() const { return copies_; }
  void clear() { copies_.clear(); }

 private:
  std::vector<DeviceCopy> copies_;
  const void* region_ = nullptr;
  std::weak_ptr<const void> other_;
};

}  // namespace railyard
