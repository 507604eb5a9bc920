#pragma once

// The cache of InfiniBand path records. docs/path-cache.md describes it.

#include <map>
#include <memory>

#include "path_cache/directory.hpp"
#include "path_cache/settings.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard::path_cache {

class PortCache;

/// Keeps a table for each port that is needed or shared, and nothing, not even a timer, while there
/// is none. The loop's thread owns it.
class Cache final : public Directory::Owner {
 public:
  static constexpr std::size_t max_ports = 256;

  Cache(EventLoop& loop, const CacheSettings& settings);
  ~Cache();

  [[nodiscard]] const std::shared_ptr<Directory>& directory() const { return directory_; }
  [[nodiscard]] const CacheSettings& settings() const { return settings_; }
  Result<PathCacheReport> control(const PathCacheRequest& request);

 private:
  void on_need(const Gid& source) override;
  void on_failure(const Gid& source, const Gid& destination) override;
  void on_port_event(const std::string& port) override;

  [[nodiscard]] Status check(const PathCacheRequest& request) const;
  void set_limit(unsigned paths_per_dest);
  void need(const Gid& source);
  /// With `every_port`, those that the host shows count as needed.
  void review(bool every_port, const std::string& port_with_event = {});
  void review_later();
  void publish();

  EventLoop& loop_;
  CacheSettings settings_;
  std::shared_ptr<Directory> directory_;
  std::map<Gid, std::unique_ptr<PortCache>> ports_;
  bool warned_ = false;
  bool shares_ports_ = false;  ///< it is to share, and the host has had an InfiniBand port
  std::optional<Subscription> next_review_;
};

}  // namespace railyard::path_cache
