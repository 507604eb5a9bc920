// The state of the stand-in, and what every call goes through.
#pragma once

#include <array>
#include <thread>
#include <type_traits>

#include "memory.hpp"
#include "nic.hpp"
#include "scheduler.hpp"

namespace cuda_stand_in {

inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/// A device's primary context. There are no others.
struct Context {
  /// Refuses new work after a fault.
  void check() const { require(fault == CUDA_SUCCESS, fault); }

  int device = 0;
  unsigned retains = 0;
  unsigned flags = 0;
  CUresult fault = CUDA_SUCCESS;
  std::shared_ptr<Stream> legacy;
  std::map<std::thread::id, std::shared_ptr<Stream>> per_thread;
};

struct Event {
  Context* context;
  Mark mark{};
};

/// Of cuMemCreate.
struct Chunk {
  std::shared_ptr<Block> block;
  bool rdma_capable;
};

/// Everything is under the mutex.
struct Driver {
  /// Never destroyed, since programs call from their own destructors.
  static Driver& get();
  /// The calling thread's.
  static std::vector<Context*>& context_stack();

  Driver();

  /// Counts the call, and refuses it if it is to fail.
  void enter(std::string_view function);
  /// Counts and prints what a correct program never does.
  void note_misuse(const char* what);
  /// Like require(), for a condition that only such a program breaks.
  void insist(bool condition, CUresult error, const char* what);

  Context& context_of(CUdevice device);
  Context& current();
  std::shared_ptr<Stream> stream(CUstream handle);
  Event& event(CUevent handle);
  /// Handles are never reused, so a stale one is always noticed.
  std::uintptr_t new_handle() { return last_handle += 16; }

  std::mutex mutex;
  Settings settings;
  std::map<std::string, std::uint64_t, std::less<>> counters;
  std::string_view running;
  bool initialised = false;
  bool forked = false;
  bool held = false;
  std::uintptr_t last_handle = 0x1000;
  std::array<Context, max_gpus> contexts;
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<CUevent, Event> events;
  std::map<CUmemGenericAllocationHandle, Chunk> chunks;
  AddressSpace memory;
  Bus bus;
  Scheduler scheduler{mutex, settings.chance};
};

/// Runs the body of an API function. It refuses by throwing, or returns a result, or nothing.
template <class Body>
CUresult call(std::string_view function, Body body) try {
  Driver& driver = Driver::get();
  require(!driver.forked, CUDA_ERROR_NOT_INITIALIZED);
  const std::scoped_lock lock(driver.mutex);
  driver.enter(function);
  if constexpr (std::is_void_v<decltype(body(driver))>) {
    body(driver);
    return CUDA_SUCCESS;
  } else {
    return body(driver);
  }
} catch (const Refusal& refusal) {
  return refusal.error;
}

}  // namespace cuda_stand_in
