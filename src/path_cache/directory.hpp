#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "path_cache/double_buffered.hpp"
#include "path_cache/path_records.hpp"
#include "path_cache/table.hpp"
#include "slowpath/inbox.hpp"

namespace railyard::path_cache {

/// The readers' side of the cache: the current table of each port. It may outlive its owner, and is
/// then empty.
class Directory final : public PathRecords {
 public:
  /// The writer of the directory. It hears on its own loop what readers want.
  class Owner : Immovable {
   public:
    virtual void on_need(const Gid& source) = 0;
    virtual void on_failure(const Gid& source, const Gid& destination) = 0;
    virtual void on_port_event(const std::string& port) = 0;

   protected:
    Owner() = default;
    ~Owner() = default;
  };

  struct LookupCounters {
    std::atomic<std::uint64_t> hits = 0;
    std::atomic<std::uint64_t> misses = 0;
  };

  struct Entry {
    Gid source;
    PathCacheReport::State state;
    std::shared_ptr<const PathTable> table;
    std::shared_ptr<LookupCounters> counters;
  };

  struct Listing {
    std::vector<Entry> entries{};
    PathLookup lookup = PathLookup::least_used;
    /// Whether the owner would take on another port.
    bool has_room = false;
  };

  Directory(Owner& owner, std::shared_ptr<Inbox> inbox);

  Result<PathRecord> find(const Gid& source, const Gid& destination, std::uint16_t pkey) override;
  Status for_each(const Gid& source, const Gid& destination,
                  const Function<void(const PathRecord&)>& visit);
  void report_failure(const PathRecord& path) override;
  void on_port_event(std::string port) override;

  // These are for the owner's thread.

  void publish(Listing listing) { listing_.replace(std::move(listing)); }
  void close();

 private:
  /// Says why there is no path from `source`, whose entry may be null.
  Error no_path(const Listing& listing, const Entry* entry, const Gid& source);
  void post_to_owner(Function<void(Owner&)> task);

  Owner* owner_;  ///< used only on the owner's thread
  std::shared_ptr<Inbox> inbox_;
  DoubleBuffered<Listing> listing_;
  /// It keeps the nodes of a host from all beginning with the same path.
  std::uint32_t tie_breaker_;
  std::atomic<bool> asking_ = false;
};

}  // namespace railyard::path_cache
