#pragma once

// The process's device providers, and the question that they answer: where does a buffer lie?

#include "memory/device.hpp"

namespace railyard {

/// Points at a word that is null while all memory is sure to be the host's.
[[gnu::visibility("hidden")]] extern std::atomic<void* const*> device_alarm;

/// All that a program without devices pays.
inline bool may_have_devices() {
  void* const* const word = device_alarm.load(std::memory_order_relaxed);
  return __builtin_expect(reinterpret_cast<long>(__atomic_load_n(word, __ATOMIC_RELAXED)), 0) != 0;
}
/// Lowers the alarm, unless there is a provider or the program has loaded libcuda.
void look_for_devices();

struct DeviceMemory {
  std::shared_ptr<Device> device{};  ///< null for host memory
  DeviceAllocation allocation{};
};

/// An error if it begins on a device and does not end there.
Result<DeviceMemory> find_device_memory(Bytes bytes);
/// By a name such as `cuda:0`.
Result<std::shared_ptr<Device>> find_device(std::string_view name);

Status copy_and_wait(const std::shared_ptr<Device>& device, const DeviceCopy& copy);

}  // namespace railyard
