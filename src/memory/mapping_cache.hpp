#pragma once

#include <list>

#include "memory/pins.hpp"

namespace railyard {

/// Registrations of device memory that no region uses now, and that no peer was ever told of. One
/// for the process, like the device's window on the bus. Any thread may use it.
class MappingCache : Immovable {
 public:
  static constexpr std::size_t most_ranges = 64;
  /// A mapping keeps memory that has been freed from being reused.
  static constexpr std::size_t most_bytes = gib;

  void keep(std::shared_ptr<Pins> pins);
  /// Null, unless one covers the range and is of the very same allocation.
  std::shared_ptr<Pins> take(const Registry& owner, const Pins::Spec& wanted);

  /// Those whose memory has been freed, and those of a node or a provider that has gone.
  void drop_stale();
  /// False if it had none.
  bool drop_all_of(const Device& device);

 private:
  using Ranges = std::list<std::shared_ptr<Pins>>;

  /// The caller destroys them, which may block, with no lock held.
  template <class Predicate>
  Ranges extract(const Predicate& matches);

  std::mutex mutex_;
  Ranges ranges_;  ///< the newest first
};

MappingCache& mapping_cache();

}  // namespace railyard
