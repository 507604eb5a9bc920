#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "base/access.hpp"
#include "memory/access_token.hpp"
#include "memory/census.hpp"
#include "memory/key_table.hpp"
#include "memory/registry.hpp"
#include "memory/revoker.hpp"
#include "memory/shared_pages.hpp"
#include "rails/position.hpp"

namespace railyard {

class LeaseCore;
class WorkerCore;

/// What all of a node's regions share. It lives as long as any of them, and any thread may use it.
struct MemoryDomain {
  std::uint64_t incarnation = 0;
  std::unique_ptr<KeyTable> keys;
  /// Hands a revocation to the slow path.
  Function<void(std::unique_ptr<Revocation>)> await;
  std::shared_ptr<Registry> registry = std::make_shared<Registry>();
  Duration fence_timeout{};
  /// Makes every worker fail the transfers whose local region has been destroyed.
  Function<void()> on_region_lost{};
  /// Whether the calling thread is inside a poll.
  bool (*is_in_poll)() = [] { return false; };
  /// Counts the access tokens that have ended, so that a page list need not look at each of its
  /// regions before each slice.
  mutable std::atomic<std::uint64_t> ended_tokens = 0;
  mutable Census census{};
  /// The node's workers, which carry a revocation to their peers.
  std::vector<std::weak_ptr<WorkerCore>> workers{};
};

/// A `Region`'s state. Operations share it, so that allocated memory outlives them. Any thread may
/// use it.
class RegionCore : public std::enable_shared_from_this<RegionCore>, Immovable {
 public:
  static Result<Region> register_memory(const std::shared_ptr<const MemoryDomain>& domain,
                                        MutableBytes memory, Rights rights);
  static Result<Region> allocate(const std::shared_ptr<const MemoryDomain>& domain,
                                 std::size_t size, Rights rights);
  static Result<Region> allocate_on(const std::shared_ptr<const MemoryDomain>& domain,
                                    std::string_view device, std::size_t size, Rights rights);
  /// Makes a region that NICs register only when they need it, for a worker, which must not wait.
  static Result<Region> on_demand(const std::shared_ptr<const MemoryDomain>& domain,
                                  MutableBytes memory, Rights rights,
                                  const DevicePlace& place = {});
  /// The same for a message's payload on a device. It shares the mapping cache's registrations.
  static Result<Region> borrow(const std::shared_ptr<const MemoryDomain>& domain, Bytes payload,
                               const DevicePlace& place);

  RegionCore(std::shared_ptr<const MemoryDomain> domain, MutableBytes bytes, Rights rights)
      : domain_(std::move(domain)), bytes_(bytes), rights_(rights) {}
  ~RegionCore();

  [[nodiscard]] const MemoryDomain& domain() const { return *domain_; }
  [[nodiscard]] MutableBytes bytes() const { return bytes_; }
  [[nodiscard]] const std::shared_ptr<const MemoryDomain>& shared_domain() const { return domain_; }
  [[nodiscard]] Rights rights() const { return rights_; }
  [[nodiscard]] const Key& own_key() const { return own_key_; }
  /// Whether this process itself cannot write it.
  [[nodiscard]] bool read_only() const { return read_only_; }
  /// The NUMA node of its first page, which is unknown until that has been written.
  [[nodiscard]] int numa_node() const {
    const int known = numa_node_.load(std::memory_order_relaxed);
    return known != unknown_numa_node ? known : look_for_numa_node();
  }
  /// The device that the memory lies on. It converts to false for host memory.
  [[nodiscard]] const DevicePlace& place() const { return registrations_->spec.place; }
  [[nodiscard]] Registrations& registrations() const { return *registrations_; }
  /// The token of the puts and gets whose local region this is.
  [[nodiscard]] AccessToken& token() const { return token_; }

  [[nodiscard]] std::size_t key_count() const { return key_count_; }
  [[nodiscard]] std::size_t lease_count() const;

  /// Gives a page list its reference. Whoever locks it must then check the token.
  std::weak_ptr<RegionCore> enter_page_list() {
    in_page_list_ = true;
    return weak_from_this();
  }
  /// Has the lease told when the region is destroyed. False if it has been already.
  [[nodiscard]] bool add_lease(const std::shared_ptr<LeaseCore>& lease);
  void remove_lease(const std::shared_ptr<LeaseCore>& lease);
  /// The key of a live entry whose memory begins in this region.
  [[nodiscard]] Key key_for(const KeyEntry& entry) const;
  Result<Key> issue_key(std::size_t offset, std::size_t size, Rights rights);
  Status revoke(const Key& key, Function<void()> on_done);
  /// On return no peer can reach the memory, and no put or get uses it.
  /// This drops the `Region`'s reference, and so may destroy the core.
  void deregister();

 private:
  int look_for_numa_node() const;
  void end_device_copies() const;
  [[nodiscard]] std::set<std::shared_ptr<LeaseCore>> leases() const;
  static Result<Region> open(const std::shared_ptr<RegionCore>& core, DevicePlace place = {},
                             bool on_demand = false);
  Result<Key> publish(MutableBytes bytes, Rights rights, int shared_file);

  std::shared_ptr<const MemoryDomain> domain_;
  MutableBytes bytes_;
  Rights rights_;
  bool read_only_ = false;
  std::unique_ptr<SharedPages> pages_;  ///< null unless `allocate` made the region
  mutable std::atomic<int> numa_node_ = unknown_numa_node;
  mutable std::atomic<std::uint64_t> numa_questions_ = 0;
  std::shared_ptr<Device> allocated_on_;
  DeviceLease allocation_;
  std::shared_ptr<Registrations> registrations_;
  bool shares_registrations_ = false;  ///< so they are not its own to release
  bool cache_registrations_ = false;   ///< whether they go to the mapping cache
  Key own_key_;
  std::shared_ptr<RegionCore> self_;  ///< the reference that the `Region` holds
  std::optional<HostRegionEntry> known_as_host_;
  mutable AccessToken token_;
  std::uint64_t census_id_ = 0;
  std::atomic<bool> in_page_list_ = false;

  std::mutex keys_mutex_;
  std::map<std::uint64_t, std::unique_ptr<KeyEntry>> keys_;
  std::atomic<std::size_t> key_count_ = 0;  ///< for a status, which must not wait for a revocation
  mutable std::mutex leases_mutex_;         ///< taken inside a lease's own
  std::set<std::shared_ptr<LeaseCore>> leases_;
};

}  // namespace railyard
