#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>

namespace railyard {

class RegionCore;
struct NodeStatus;

/// The regions and leases of a node's application, for its status. Any thread may use it.
class Census {
 public:
  /// Gives the region its id. It must be removed before it is destroyed.
  std::uint64_t add(const RegionCore& region);
  void remove(std::uint64_t id);
  void read(NodeStatus& status) const;

  std::atomic<std::uint64_t> leases = 0;

 private:
  mutable std::mutex mutex_;
  std::map<std::uint64_t, const RegionCore*> regions_;
  std::uint64_t last_id_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace railyard
