#pragma once

// The process's device providers, and the question that they answer: where does a buffer lie?

#include "memory/device.hpp"
#include "memory/host_ranges.hpp"

namespace railyard {

/// Points at a word that is null while all memory is sure to be the host's.
[[gnu::visibility("hidden")]] extern std::atomic<void* const*> device_flag;

/// This test is all that a program without devices pays.
inline bool may_have_devices() {
  void* const* const word = device_flag.load(std::memory_order_relaxed);
  return __builtin_expect(reinterpret_cast<long>(__atomic_load_n(word, __ATOMIC_RELAXED)), 0) != 0;
}
/// Whether a payload that begins at `address` is sure to be the host's. It makes no store and no
/// call. If it is false, `Registry::locate` has the answer, and fills the cache.
inline bool is_known_host(const KnownHost& cache, const std::byte* address) {
  return !may_have_devices() || cache.holds(address);
}
/// Clears `device_flag`, unless there is a provider or the program has loaded libcuda.
void look_for_devices();

struct DeviceMemory {
  std::shared_ptr<Device> device{};  ///< null for host memory
  DeviceAllocation allocation{};
};

/// Fails if `bytes` begins on a device and does not end there. Memory that is known to be the
/// host's costs no lock and no question, and its range goes into `cache`.
Result<DeviceMemory> find_device_memory(Bytes bytes, KnownHost* cache = nullptr);
/// Finds a device by a name such as `cuda:0`.
Result<std::shared_ptr<Device>> find_device(std::string_view name);

Status copy_and_wait(const std::shared_ptr<Device>& device, const DeviceCopy& copy);

}  // namespace railyard
