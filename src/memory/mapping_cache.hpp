#pragma once

#include <list>

#include "memory/registrations.hpp"

namespace railyard {

/// Registrations of device memory that no peer was ever told of: those that regions have left, and
/// those that messages share. One for the process, like the device's window on the bus. Any thread
/// may use it.
class MappingCache : Immovable {
 public:
  static constexpr std::size_t most_ranges = 256;
  /// A mapping keeps memory that has been freed from being reused.
  static constexpr std::size_t most_bytes = gib;

  void keep(std::shared_ptr<Registrations> registrations);
  /// Takes out registrations that cover the range and are of the very same allocation, or gives
  /// null.
  std::shared_ptr<Registrations> take(const Registry& owner, const Registrations::Spec& wanted);
  /// Gives registrations that cover a message's payload, and are made on demand. They stay here for
  /// other messages, so the caller must not release them.
  Result<std::shared_ptr<Registrations>> share(Registry& owner, MutableBytes payload,
                                               const DevicePlace& place);

  /// Drops the registrations of memory that has been freed, and of a node or a provider that has
  /// gone.
  void drop_stale();
  /// Drops those of a device's registrations that are not in use, and says whether there were any.
  bool drop_all_of(const Device& device);

 private:
  /// An allocation, or a chunk of one.
  struct Backing {
    auto operator<=>(const Backing&) const = default;

    std::byte* start;
    std::size_t size;
    std::uint64_t id;
  };
  struct Range {
    [[nodiscard]] bool is_due_for_retry() const;

    std::shared_ptr<Registrations> registrations;
    std::vector<Backing> backings;  ///< by address
    bool is_shared = false;
    Deadline added_at = Clock::now();
  };
  using Ranges = std::list<Range>;

  static std::vector<Backing> backings_of(Bytes bytes, const DeviceMemory& memory);
  std::shared_ptr<Registrations> find_shared(const Registry& owner, Bytes payload,
                                             const DevicePlace& place,
                                             std::span<const Backing> backings);
  void add(Range range);
  /// Takes out the ranges that match, so that the caller can destroy them, which may block, with no
  /// lock held.
  template <class Predicate>
  Ranges extract(const Predicate& matches);

  std::mutex mutex_;
  Ranges ranges_;  ///< the last used first
};

MappingCache& mapping_cache();

}  // namespace railyard
