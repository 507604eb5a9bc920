#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <railyard/node.hpp>

#include "base/immovable.hpp"
#include "perf/checker.hpp"
#include "perf/memory.hpp"
#include "perf/protocol.hpp"
#include "perf/run.hpp"
#include "perf/sender.hpp"

namespace railyard::perf {

enum class Role : std::uint8_t { client, server };
using RunHandler = Function<void(const Result<RunTotals>&)>;

/// One end of a test: what it sends, and what it does with what arrives. It is its session's user
/// data, so it outlives every operation, and only the session's worker touches it.
class Side : Immovable {
 public:
  /// Routes the measured traffic of every session of `worker` to that session's side.
  static void install(const Worker& worker);
  static Side* of(const Session& session) { return static_cast<Side*>(session.user_data()); }
  /// For the worker's session handler.
  static void on_session(const Session& session, SessionEvent event);
  /// The most that `allocate` takes.
  static std::size_t footprint(const Plan& plan, Role role);

  Side(const Plan& plan, Role role, Worker worker, Session session);
  /// Until this has succeeded, the side must not be its session's user data.
  Status allocate(Node& node, const Location& location);

  /// What the peer's puts and gets aim at, if it has any.
  [[nodiscard]] Key key() const { return target_ ? target_->region().key() : Key(); }
  void set_remote_key(const Key& key);

  /// Only on a side that initiates.
  Run& run() { return *run_; }
  /// Runs from within the worker's polls, and stops early if `controller` goes down. `on_done` is
  /// dropped if the side's own session does.
  void run_in_background(const Limit& limit, Session controller, RunHandler on_done);

  [[nodiscard]] std::uint64_t issued() const { return sender_ ? sender_->issued() : 0; }
  /// Without `verify`, only missing and surplus messages are noticed. It fails if a GPU kept a
  /// payload from being written or checked.
  [[nodiscard]] Result<Faults> faults(std::uint64_t issued_by_peer) const;
  /// A client's result, after its last run. The only rail in it is that of small messages.
  [[nodiscard]] Result<Row> row(const RunTotals& totals, const Account& peers) const;

 private:
  void consume(Bytes payload, Checker& checker) const;
  void on_data(Bytes payload);
  void on_ping(Bytes payload);
  void on_pong(Bytes payload);
  void on_moved(Bytes payload);
  void on_stop(Bytes payload);
  template <void (Side::*Handler)(Bytes)>
  static void dispatch(const Message& message);

  void offer(std::uint64_t number);
  void schedule();
  void pump();

  Plan plan_;
  Role role_;
  Worker worker_;
  Session session_;

  std::uint64_t received_ = 0;
  Checker arrivals_;  ///< of what the peer initiated
  Checker answers_;   ///< of pongs, and of what gets fetched

  std::optional<Memory> target_;
  Status target_status_;  ///< a failure to write or check it
  std::optional<Sender> sender_;
  std::optional<Sender> echo_;
  std::optional<Run> run_;
  RunHandler background_;
  Session controller_;
  bool scheduled_ = false;
};

}  // namespace railyard::perf
