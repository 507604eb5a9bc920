#include "control.hpp"

#include <algorithm>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

template <class Action>
auto locked(Action action) {
  const std::scoped_lock lock(Driver::get().mutex);
  return action(Driver::get());
}

/// So that a misspelt name cannot pass for a function that was never called.
void check_function(const std::string& name) {
  void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const auto has = [self](const std::string& symbol) {
    return dlsym(self, symbol.c_str()) != nullptr;
  };
  const bool bare = name.find('_') == std::string::npos;
  if (name != "nic_map" && !(bare && (has(name) || has(name + "_v2")))) {
    die("there is no function or counter '" + name + "'; see tests/rigs/cuda/README.md");
  }
}

std::map<std::string, std::uint64_t> figures(Driver& driver) {
  const auto live = [&](Kind kind) {
    return static_cast<std::uint64_t>(std::ranges::count_if(
        driver.memory.allocations(), [&](const auto& each) { return each.second->kind == kind; }));
  };
  driver.bus.forget_closed_dma_bufs();
  std::map<std::string, std::uint64_t> all{
      {"allocations", live(Kind::plain) + live(Kind::managed) + live(Kind::chunk)},
      {"host_allocations", live(Kind::pinned)},
      {"ipc_mappings", live(Kind::imported)},
      {"calls_behind_kernels", driver.scheduler.calls_behind_kernels()},
      {"streams", driver.streams.size()},
      {"events", driver.events.size()},
      {"nic_mappings", driver.bus.mappings.size()},
      {"dma_bufs", driver.bus.dma_bufs.size()}};
  for (const Context& context : driver.contexts) {
    all["retains"] += context.retains;
  }
  for (const char* name :
       {"misuse", "frees_under_copy", "frees_while_imported", "pageable_async_copies", "bytes_set",
        "bytes_from_nic", "flushes_by_nic", "bytes_host_to_host", "bytes_host_to_device",
        "bytes_device_to_host", "bytes_device_to_device"}) {
    all[name] = 0;
  }
  for (const auto& [name, value] : driver.counters) {
    all[name] = value;
  }
  return all;
}

}  // namespace

extern "C" {

void cuda_stand_in_set(const char* name, const char* value) {
  locked([&](Driver& driver) { driver.settings.set(name, value); });
}

void cuda_stand_in_fail(const char* name, std::uint64_t after, std::uint64_t count, int error) {
  if (std::string_view(name) != "completion") {
    check_function(name);
  }
  locked([&](Driver& driver) { driver.settings.failures[name] = {after, count, error}; });
}

void cuda_stand_in_heal() {
  locked([](Driver& driver) {
    driver.settings.failures.clear();
    for (Context& context : driver.contexts) {
      if (context.fault != CUDA_SUCCESS) {
        driver.scheduler.drop(context);
        context.fault = CUDA_SUCCESS;
      }
    }
  });
}

void cuda_stand_in_hold(bool held) {
  locked([&](Driver& driver) { driver.held = held; });
}

void cuda_stand_in_break_mappings(std::uint64_t address) {
  locked([&](Driver& driver) { driver.bus.break_mappings(address); });
}

std::uint64_t cuda_stand_in_count(const char* name) {
  const auto all = locked(figures);
  if (all.contains(name)) {
    return all.at(name);
  }
  check_function(name);
  return 0;
}

}  // extern "C"
}  // namespace cuda_stand_in
