// How a test steers the stand-in libcuda of its own process. tests/rigs/cuda/README.md has the
// names.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <optional>

extern "C" {
/// Changes a setting, such as ("dma_buf", "0"). An unknown name or a bad value aborts.
void cuda_stand_in_set(const char* name, const char* value);
/// Lets `after` more calls of this name succeed, and fails the next `count` with the CUresult
/// `error`. The name has no version suffix. "completion" fails an asynchronous copy half way, and
/// its context with it; "nic_map" fails a registration, and takes an errno.
void cuda_stand_in_fail(const char* name, std::uint64_t after, std::uint64_t count, int error);
/// Ends all failures that were asked for, and revives failed contexts.
void cuda_stand_in_heal();
/// While held, no copy of an ...Async call completes, and whatever waits for one blocks.
void cuda_stand_in_hold(bool held);
/// The NIC mappings that now cover this address fault from here on.
void cuda_stand_in_break_mappings(std::uint64_t address);
/// A counter, or the calls of a function so far. An unknown name aborts.
std::uint64_t cuda_stand_in_count(const char* name);
}

namespace cuda_stand_in {

inline constexpr std::uint64_t forever = ~std::uint64_t{0};

struct Control {
  /// Loads libcuda for good. Nothing if it is absent, or the real one.
  static std::optional<Control> find() {
    void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library || !dlsym(library, "cuda_stand_in_set")) {
      return std::nullopt;
    }
    const auto bind = [library]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
    };
    Control control{};
    bind(control.set, "cuda_stand_in_set");
    bind(control.fail, "cuda_stand_in_fail");
    bind(control.heal, "cuda_stand_in_heal");
    bind(control.hold, "cuda_stand_in_hold");
    bind(control.break_mappings, "cuda_stand_in_break_mappings");
    bind(control.count, "cuda_stand_in_count");
    return control;
  }

  decltype(cuda_stand_in_set)* set;
  decltype(cuda_stand_in_fail)* fail;
  decltype(cuda_stand_in_heal)* heal;
  decltype(cuda_stand_in_hold)* hold;
  decltype(cuda_stand_in_break_mappings)* break_mappings;
  decltype(cuda_stand_in_count)* count;
};

}  // namespace cuda_stand_in
