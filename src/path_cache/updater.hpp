#pragma once

#include <optional>
#include <random>
#include <set>

#include "path_cache/mad.hpp"
#include "path_cache/port_info.hpp"
#include "path_cache/settings.hpp"
#include "path_cache/table.hpp"

namespace railyard::path_cache {

/// Decides what one port asks the SA and when, and keeps the answers. It does no I/O and reads no
/// clock.
class Updater {
 public:
  /// With more destinations queued than this, the whole table is cheaper.
  static constexpr std::size_t max_queued = 256;
  /// Reports can be lost, so subscriptions only make the periodic refresh this much rarer.
  static constexpr int subscribed_refresh_factor = 4;

  struct Request {
    Buffer mad;
    Duration timeout;
  };

  /// `settings` must outlive it. Call `refresh` when they change.
  Updater(const CacheSettings& settings, PortInfo port, std::uint64_t seed);

  /// From now on the port's Reports come to this process.
  void on_reports_claimed() { has_reports_ = true; }
  /// Does nothing unless `port` differs from the last, or the device has reported an `event`.
  void on_port(const PortInfo& port, bool event, Deadline now);
  /// Returns the acknowledgement, if `mad` is a Report.
  std::optional<Buffer> on_mad(Bytes mad, std::uint16_t from_lid, Deadline now);
  /// `request` could not be sent, or came back. Its header is enough.
  void on_undelivered(Bytes request, Deadline now);

  void refresh(Deadline now);
  /// Asks again for a destination that the table has.
  void recheck(const Gid& destination);

  /// Call it after any of the above, and every few milliseconds. Send what it returns.
  std::optional<Request> poll(Deadline now);

  [[nodiscard]] const PortInfo& port() const { return port_; }
  [[nodiscard]] Contents contents() const;
  [[nodiscard]] bool awaits_answer() const { return asked_.has_value(); }
  [[nodiscard]] bool subscribed() const { return subscribed_; }
  [[nodiscard]] bool refreshing() const;
  [[nodiscard]] std::uint64_t queries() const { return queries_; }
  [[nodiscard]] std::uint64_t table_queries() const { return table_queries_; }

 private:
  /// Lookups wait for a first table. A hardened manager drops that query in silence, so if the
  /// answer is late, a trivial query follows. If that one is answered, lookups stop waiting.
  struct Ping {
    enum class Stage : std::uint8_t { due, sent, answered };

    Stage stage;
    Deadline time;  ///< when it is due, when it was sent, or when the table is overdue
  };

  struct Query {
    enum class Kind : std::uint8_t { table, destination, subscribe, check_subscriptions };

    Kind kind;
    Gid destination{};
    std::optional<Ping> ping{};
  };

  std::optional<Query> next_query(Deadline now);
  std::optional<Request> advance_ping(Deadline now);
  void take_ping(Bytes mad, Deadline now);
  [[nodiscard]] std::uint32_t ping_id() const { return ~last_id_; }
  [[nodiscard]] std::string describe_silence() const;
  Buffer encode(const Query& query);
  Status take_answer(Bytes mad, Deadline now);
  Status take_paths(Bytes mad, Deadline now);
  Status take_subscription(Bytes mad, Deadline now);
  Status take_subscriptions(Bytes mad, Deadline now);
  void on_notice(const Notice& notice, Deadline now);
  void on_silence(Deadline now);
  void on_failure(std::string problem, Deadline now);
  void give_up_query();
  void end_back_off(Deadline resume);
  void change(const Gid& destination, std::vector<PathRecord> paths, Deadline now);
  void drop_subscriptions(Deadline next_attempt);
  Duration up_to(Duration most);
  /// Draws a time from three quarters to five quarters of `period`.
  Duration about(Duration period);

  const CacheSettings& settings_;
  PortInfo port_;
  std::mt19937_64 random_;

  std::optional<Query> asked_;
  std::uint32_t last_id_;
  /// When `asked_` times out. Nothing is sent before then, unless it is answered.
  Deadline quiet_until_{};
  unsigned failures_ = 0;
  unsigned pings_in_a_row_ = 0;  ///< that were answered, each behind a query for the table
  std::string problem_;
  std::uint64_t queries_ = 0;
  std::uint64_t table_queries_ = 0;

  std::shared_ptr<const PathTable> table_;
  bool wants_table_ = true;
  Deadline refreshed_at_{};
  Duration refresh_period_{};
  std::set<Gid> queued_;
  /// The destinations that left after `asked_` was sent, and may still be in its answer.
  std::set<Gid> departed_;
  /// Changes are gathered for a moment, since each new table is a copy.
  PathTable::Changes changes_;
  Deadline changes_due_{};

  bool has_reports_ = false;
  bool subscribed_ = false;
  Trap next_trap_ = Trap::in_service;
  /// Whether a table must follow the next subscription.
  bool missed_reports_ = true;
  Deadline next_renewal_{};
};

}  // namespace railyard::path_cache
