#pragma once

#include <memory>
#include <optional>
#include <set>

#include <railyard/log.hpp>

#include "path_cache/directory.hpp"
#include "path_cache/fetcher.hpp"
#include "path_cache/sharing.hpp"

namespace railyard::path_cache {

/// One port's table, and where it comes from: a node of this host that shares it if there is one,
/// and otherwise the SA. The loop's thread owns it.
class PortCache : Immovable {
 public:
  /// `on_change` runs on the loop when `entry` may have changed, and must not destroy this.
  PortCache(EventLoop& loop, const CacheSettings& settings, const Gid& source,
            Function<void()> on_change);

  /// Marks the table as needed, which takes effect at the next `review`.
  void need();
  /// If it has nowhere to get a table from, it stops looking until it is needed again.
  void rest() { needed_ = fetcher_ || client_; }
  /// `port` is null if the host does not show it. `event` is as for `Updater::on_port`.
  void review(const PortInfo* port, bool event = false);
  void refresh();
  void on_limit_changed();
  void on_failure(const Gid& destination);

  [[nodiscard]] bool uses_server() const { return client_ && client_->contents(); }
  [[nodiscard]] bool watches_port() const { return needed_ && !uses_server(); }
  /// Whether neither the host nor a table server knows the port.
  [[nodiscard]] bool unknown() const { return !port_ && !client_; }
  [[nodiscard]] Directory::Entry entry() const;
  [[nodiscard]] PathCacheReport::Port report(bool with_records) const;

 private:
  [[nodiscard]] Contents contents() const;
  void connect_to_server();
  void on_client_changed();
  void drop_client();
  void fetch();
  void stop_fetching();
  void share();
  void announce();
  void log_once(LogLevel level, const std::string& text);

  EventLoop& loop_;
  const CacheSettings& settings_;
  Gid source_;
  Function<void()> on_change_;
  std::optional<PortInfo> port_;
  bool needed_ = false;
  std::shared_ptr<Directory::LookupCounters> counters_ =
      std::make_shared<Directory::LookupCounters>();
  /// These count the queries of fetchers that have gone.
  std::uint64_t earlier_queries_ = 0;
  std::uint64_t earlier_table_queries_ = 0;

  std::unique_ptr<TableClient> client_;
  std::unique_ptr<Fetcher> fetcher_;
  /// Why there is no fetcher, if one was tried.
  std::string open_error_;
  std::unique_ptr<TableServer> server_;

  std::string logged_problem_;
  std::set<std::string> logged_;
  Subscription after_client_;
};

}  // namespace railyard::path_cache
