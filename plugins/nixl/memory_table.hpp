#pragma once

#include <cstdint>
#include <shared_mutex>
#include <span>
#include <string>
#include <unordered_map>

#include <railyard/pages.hpp>

namespace railyard::nixl_plugin {

/// Names a registration, ours or a peer's. NIXL keeps these in prepared lists after their memory
/// has gone, so they are numbers that are never used again, and not pointers.
enum class MemoryId : std::uintptr_t { none = 0 };  // NOLINT(performance-enum-size)

/// A range of one side's memory, by its address there.
struct Descriptor {
  std::uintptr_t address = 0;
  std::size_t size = 0;
  MemoryId memory = MemoryId::none;
};

/// Two lists of the same length, whose pages are paired in order.
struct PairedLists {
  PageList local;
  RemotePageList remote;
};

/// An agent's regions, and the keys that it has loaded. Any thread may use it.
class MemoryTable {
 public:
  MemoryId add(Region region);
  /// Once this returns, no transfer of ours or of a peer's touches the region.
  Status deregister(MemoryId id);
  /// The bytes that let a peer `load` one of our regions.
  [[nodiscard]] Result<std::string> describe(MemoryId id) const;

  Result<MemoryId> load(std::string_view description);
  void unload(MemoryId id);

  /// Leaves out the pairs that are empty.
  [[nodiscard]] Result<PairedLists> pair(std::span<const Descriptor> local,
                                         std::span<const Descriptor> remote) const;

 private:
  struct RemoteMemory {
    std::uint64_t address = 0;
    Key key;
  };

  mutable std::shared_mutex mutex_;
  std::uintptr_t last_id_ = 0;
  std::unordered_map<MemoryId, Region> regions_;
  std::unordered_map<MemoryId, RemoteMemory> loaded_;
};

}  // namespace railyard::nixl_plugin
