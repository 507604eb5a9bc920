#pragma once

#include <list>

#include "memory/registrations.hpp"

namespace railyard {

/// Registrations of device memory that no region uses now, and that no peer was ever told of. One
/// for the process, like the device's window on the bus. Any thread may use it.
class MappingCache : Immovable {
 public:
  static constexpr std::size_t most_ranges = 64;
  /// A mapping keeps memory that has been freed from being reused.
  static constexpr std::size_t most_bytes = gib;

  void keep(std::shared_ptr<Registrations> registrations);
  /// Takes out registrations that cover the range and are of the very same allocation, or gives
  /// null.
  std::shared_ptr<Registrations> take(const Registry& owner, const Registrations::Spec& wanted);

  /// Drops the registrations of memory that has been freed, and of a node or a provider that has
  /// gone.
  void drop_stale();
  /// Drops a device's registrations, and says whether there were any.
  bool drop_all_of(const Device& device);

 private:
  using Ranges = std::list<std::shared_ptr<Registrations>>;

  /// Takes out the ranges that match, so that the caller can destroy them, which may block, with no
  /// lock held.
  template <class Predicate>
  Ranges extract(const Predicate& matches);

  std::mutex mutex_;
  Ranges ranges_;  ///< the newest first
};

MappingCache& mapping_cache();

}  // namespace railyard
