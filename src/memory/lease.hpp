#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "memory/page_list.hpp"
#include "memory/region.hpp"

namespace railyard {

/// A `Lease`'s state. Its regions share it while its key is live, and each ends the key before it
/// goes. Any thread may use it.
class LeaseCore : public std::enable_shared_from_this<LeaseCore>, Immovable {
 public:
  static constexpr std::size_t max_pages = std::size_t{1} << 20U;

  static Result<Lease> create(const LocalPages& pages, std::span<const PageIndex> indices,
                              Rights rights);

  [[nodiscard]] const Key& key() const { return key_; }
  [[nodiscard]] const MemoryDomain& domain() const { return *domain_; }

  /// `on_done` runs on any thread, and inside the call if there is no peer to wait for.
  void revoke(Function<void()> on_done);
  /// On return no worker or device uses the key. A peer's NIC may go on with the other regions.
  void on_region_lost();
  /// Drops the `Lease`'s reference, and so may destroy the core.
  void release();

 private:
  Status publish(std::span<const std::shared_ptr<RegionCore>> regions);
  bool unpublish();

  std::shared_ptr<const MemoryDomain> domain_;
  Key key_;
  std::shared_ptr<LeaseCore> self_;  ///< the reference that the `Lease` holds

  std::mutex mutex_;
  const std::unique_ptr<KeyEntry> entry_ = std::make_unique<KeyEntry>();
  std::vector<RegionCore*> regions_;  ///< empty unless the key is live
  bool revoked_ = false;
};

}  // namespace railyard
