#pragma once

#include "memory/gpu_use.hpp"

namespace railyard {

/// Device memory of a peer on this host. It is opened when first used, once for each device that
/// copies from it, and a failure is remembered too. That device's thread opens and closes it.
class SharedRange : Immovable {
 public:
  SharedRange(const DeviceHandle& handle, std::size_t size) : handle_(handle), size_(size) {}
  ~SharedRange();

  [[nodiscard]] std::size_t size() const { return size_; }
  /// Gives the range's address, or null if the bytes must be staged. It says "try again" while the
  /// range is being opened.
  Result<const std::byte*> open(const DevicePlace& place, Deadline now);

 private:
  struct Opened {
    const std::shared_ptr<Device> device;
    const Deadline patience_ends;
    DeviceLease memory{};
    std::atomic<bool> done = false;  ///< so `memory` may be read
  };

  const Opened& find_or_open(const std::shared_ptr<Device>& device, Deadline now);

  DeviceHandle handle_;
  std::size_t size_;
  std::vector<std::shared_ptr<Opened>> opened_;
};

}  // namespace railyard
