#pragma once

#include "memory/device.hpp"

namespace railyard {

/// Device memory of a peer on this host. It is opened when first used, once for each device that
/// copies from it, and a failure is remembered too.
class SharedRange : Immovable {
 public:
  SharedRange(const DeviceHandle& handle, std::size_t size) : handle_(handle), size_(size) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  /// Returns the range's address, or null if this device cannot reach it.
  const std::byte* open(const std::shared_ptr<Device>& device) {
    for (const Opened& opened : opened_) {
      if (opened.device == device) {
        return opened.memory.get();
      }
    }
    auto memory = device->can.shares
                      ? device->provider->open_shared(device->ordinal, handle_, size_)
                      : DeviceLease();
    return opened_.emplace_back(device, memory.value_or(nullptr)).memory.get();
  }

 private:
  struct Opened {
    std::shared_ptr<Device> device;
    DeviceLease memory;
  };

  DeviceHandle handle_;
  std::size_t size_;
  std::vector<Opened> opened_;
};

}  // namespace railyard
