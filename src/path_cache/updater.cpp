#include "path_cache/updater.hpp"

#include <utility>

#include "base/backoff.hpp"
#include "base/errors.hpp"

namespace railyard::path_cache {
namespace {

constexpr Duration longest_gathering = std::chrono::milliseconds(100);
constexpr Duration first_table_late_after = std::chrono::milliseconds(100);

}  // namespace

Updater::Updater(const CacheSettings& settings, PortInfo port, std::uint64_t seed)
    : settings_(settings),
      port_(std::move(port)),
      random_(seed),
      last_id_(static_cast<std::uint32_t>(random_())) {}

void Updater::on_port(const PortInfo& port, bool event, Deadline now) {
  if (port == port_ && !event) {
    return;
  }
  const bool paths_void = !port.active || port.lid != port_.lid || port.lmc != port_.lmc;
  if (paths_void) {
    table_.reset();
    changes_.clear();
    problem_.clear();
  }
  // Half of the old subscription must not count towards the new one.
  const bool subscribing = asked_ && asked_->kind == Query::Kind::subscribe;
  if (paths_void || subscribing || port.manager_lid != port_.manager_lid) {
    give_up_query();
  }
  port_ = port;
  wants_table_ = true;
  drop_subscriptions(now);
  // Every host of the subnet may have had the same event.
  end_back_off(now + up_to(settings_.retry_min));
}

void Updater::refresh(Deadline now) {
  wants_table_ = true;
  end_back_off(now);
}

/// A first attempt is left to be answered. A repeated one may have minutes left to wait.
void Updater::end_back_off(Deadline resume) {
  if (std::exchange(failures_, 0) != 0) {
    give_up_query();
  }
  if (!asked_) {
    quiet_until_ = resume;
  }
}

void Updater::recheck(const Gid& destination) {
  if (table_ && !table_->paths_to(destination).empty() && queued_.size() < max_queued) {
    queued_.insert(destination);
  }
}

std::optional<Updater::Request> Updater::poll(Deadline now) {
  if (asked_ && now >= quiet_until_) {
    on_silence(now);
  }
  if (!changes_.empty() && ((queued_.empty() && !asked_) || now >= changes_due_)) {
    table_ = table_->with(std::exchange(changes_, {}), settings_.paths_per_dest);
  }
  if (asked_ && asked_->ping) {
    return advance_ping(now);
  }
  if (!port_.active || asked_ || now < quiet_until_) {
    return {};
  }
  asked_ = next_query(now);
  if (!asked_) {
    return {};
  }
  if (asked_->kind == Query::Kind::table && !table_) {
    asked_->ping = {Ping::Stage::due, now + first_table_late_after};
  }
  departed_.clear();
  const Duration timeout = backoff(failures_, settings_.retry_min, settings_.retry_max, random_());
  quiet_until_ = now + timeout;
  return Request{encode(*asked_), timeout};
}

std::optional<Updater::Query> Updater::next_query(Deadline now) {
  // Subscribe before fetching the table, so that nothing can change unseen between the two.
  if (has_reports_ && !subscribed_ && now >= next_renewal_) {
    return Query{Query::Kind::subscribe};
  }
  const Duration period = refresh_period_ * (subscribed_ ? subscribed_refresh_factor : 1);
  if (wants_table_ || now >= refreshed_at_ + period) {
    wants_table_ = false;
    queued_.clear();
    return Query{Query::Kind::table};
  }
  if (!queued_.empty()) {
    return Query{Query::Kind::destination, queued_.extract(queued_.begin()).value()};
  }
  if (subscribed_ && now >= next_renewal_) {
    return Query{Query::Kind::check_subscriptions};
  }
  return {};
}

std::optional<Updater::Request> Updater::advance_ping(Deadline now) {
  Ping& ping = *asked_->ping;
  if (ping.stage == Ping::Stage::due && now >= ping.time) {
    ping = {Ping::Stage::sent, now};
    return Request{ask_for_class_info(ping_id()), quiet_until_ - now};
  }
  if (ping.stage == Ping::Stage::answered && now >= ping.time && problem_.empty()) {
    problem_ = describe_silence();
  }
  return {};
}

void Updater::take_ping(Bytes mad, Deadline now) {
  Ping& ping = *asked_->ping;
  if (ping.stage == Ping::Stage::sent && read_class_info(mad)) {
    // A manager that was slow with this is busy, and must be spared each connection's query.
    ping = {Ping::Stage::answered, now + std::max(first_table_late_after, now - ping.time)};
    ++pings_in_a_row_;
  }
}

Buffer Updater::encode(const Query& query) {
  ++last_id_;
  if (query.kind == Query::Kind::subscribe) {
    return ask_to_subscribe(last_id_, next_trap_, true);
  }
  if (query.kind == Query::Kind::check_subscriptions) {
    return ask_for_subscriptions(last_id_, port_.gid);
  }
  const bool whole = query.kind == Query::Kind::table;
  ++queries_;
  table_queries_ += whole ? 1 : 0;
  return ask_for_paths(last_id_, port_.gid, whole ? std::nullopt : std::optional(query.destination),
                       settings_.paths_per_dest);
}

std::optional<Buffer> Updater::on_mad(Bytes mad, std::uint16_t from_lid, Deadline now) {
  if (!is_answer(mad)) {
    if (const auto notice = read_notice(mad); notice && from_lid == port_.manager_lid) {
      on_notice(*notice, now);
    }
    return acknowledge_report(mad);
  }
  if (asked_ && asked_->ping && id_of(mad) == ping_id()) {
    take_ping(mad, now);
  }
  if (!asked_ || id_of(mad) != last_id_) {
    return {};
  }
  if (const Status taken = take_answer(mad, now); !taken) {
    on_failure(fmt::format("the SA's answer to {} is of no use: {}; see the subnet manager's log",
                           port_.name(), taken.error().detail()),
               now);
    return {};
  }
  // A manager that answers small queries may still be too slow for a table.
  if (asked_->kind == Query::Kind::table || !wants_table_) {
    failures_ = 0;
    problem_.clear();
  }
  asked_.reset();
  quiet_until_ = now;
  return {};
}

Status Updater::take_answer(Bytes mad, Deadline now) {
  switch (asked_->kind) {
    case Query::Kind::subscribe:
      return take_subscription(mad, now);
    case Query::Kind::check_subscriptions:
      return take_subscriptions(mad, now);
    default:
      return take_paths(mad, now);
  }
}

Status Updater::take_paths(Bytes mad, Deadline now) {
  const bool whole = asked_->kind == Query::Kind::table;
  auto paths =
      read_paths(mad, port_.gid, whole ? std::nullopt : std::optional(asked_->destination));
  if (!paths) {
    return paths.error();
  }
  std::erase_if(*paths, [&](const PathRecord& path) { return departed_.contains(path.dgid); });
  if (whole) {
    table_ = std::make_shared<const PathTable>(*paths, settings_.paths_per_dest, table_.get());
    changes_.clear();
    refreshed_at_ = now;
    refresh_period_ = about(settings_.refresh);
  } else {
    change(asked_->destination, std::move(*paths), now);
  }
  return {};
}

Status Updater::take_subscription(Bytes mad, Deadline now) {
  Status granted = read_subscription(mad);
  if (!granted && granted.error().code() != Errc::rejected) {
    return granted;
  }
  if (!granted) {
    drop_subscriptions(now + about(settings_.renewal));
  } else if (next_trap_ == Trap::in_service) {
    next_trap_ = Trap::out_of_service;
  } else {
    subscribed_ = true;
    next_renewal_ = now + about(settings_.renewal);
    wants_table_ = std::exchange(missed_reports_, false) || wants_table_;
  }
  return {};
}

Status Updater::take_subscriptions(Bytes mad, Deadline now) {
  const auto listed = read_subscriptions(mad);
  if (!listed && listed.error().code() != Errc::rejected) {
    return listed.error();
  }
  if (!subscribed_) {
    return {};
  }
  if (listed.value_or(false)) {
    next_renewal_ = now + about(settings_.renewal);
  } else {
    drop_subscriptions(now);
    // A manager that lists no one's subscriptions must not cost a table at each renewal.
    missed_reports_ = listed.has_value();
  }
  return {};
}

void Updater::drop_subscriptions(Deadline next_attempt) {
  subscribed_ = false;
  missed_reports_ = true;
  next_trap_ = Trap::in_service;
  next_renewal_ = next_attempt;
}

void Updater::on_notice(const Notice& notice, Deadline now) {
  if (notice.trap == Trap::out_of_service) {
    queued_.erase(notice.gid);
    if (asked_) {
      departed_.insert(notice.gid);
    }
    change(notice.gid, {}, now);
  } else if (queued_.size() < max_queued) {
    queued_.insert(notice.gid);
  } else if (!queued_.contains(notice.gid)) {
    wants_table_ = true;
  }
}

void Updater::change(const Gid& destination, std::vector<PathRecord> paths, Deadline now) {
  if (!table_) {
    return;
  }
  if (changes_.empty()) {
    changes_due_ = now + longest_gathering;
  }
  if (std::ranges::equal(paths, table_->paths_to(destination))) {
    changes_.erase(destination);
  } else {
    changes_[destination] = std::move(paths);
  }
}

void Updater::on_undelivered(Bytes request, Deadline now) {
  if (asked_ && !is_answer(request) && id_of(request) == last_id_) {
    on_silence(now);
  }
}

void Updater::on_silence(Deadline now) {
  if (!asked_->ping || asked_->ping->stage != Ping::Stage::answered) {
    pings_in_a_row_ = 0;
  }
  on_failure(describe_silence(), now);
}

std::string Updater::describe_silence() const {
  // After a silence, one answer may only mean that a manager has started between the two queries.
  if (asked_->ping && asked_->ping->stage == Ping::Stage::answered &&
      (failures_ == 0 || pings_in_a_row_ > 1)) {
    return fmt::format(
        "the subnet administrator at LID {} answers {} but has sent it no table, so each "
        "connection asks for its own path; if the manager has sa_enhanced_trust_model, set "
        "paths-per-dest to 0",
        port_.manager_lid, port_.name());
  }
  return fmt::format(
      "the subnet administrator at LID {} does not answer {}; check with "
      "`sminfo` that a subnet manager runs",
      port_.manager_lid, port_.name());
}

/// However early it fails, a query keeps the port quiet for its whole timeout.
void Updater::on_failure(std::string problem, Deadline now) {
  problem_ = std::move(problem);
  ++failures_;
  if (asked_->kind == Query::Kind::subscribe) {
    // The table is not kept waiting for a subscription that failed.
    drop_subscriptions(std::max(now, quiet_until_) + about(settings_.renewal));
  }
  give_up_query();
}

void Updater::give_up_query() {
  const std::optional<Query> query = std::exchange(asked_, {});
  if (query && query->kind == Query::Kind::table) {
    wants_table_ = true;
  } else if (query && query->kind == Query::Kind::destination) {
    queued_.insert(query->destination);
  }
}

Duration Updater::up_to(Duration most) {
  return Duration(random_() % static_cast<std::uint64_t>(most.count() + 1));
}

Duration Updater::about(Duration period) { return period - period / 4 + up_to(period / 2); }

bool Updater::refreshing() const {
  return port_.active && (wants_table_ || (asked_ && asked_->kind == Query::Kind::table));
}

Contents Updater::contents() const {
  using State = PathCacheReport::State;
  if (!port_.active) {
    return {State::down, port_.name(),
            fmt::format("{} is not active; check its cable, and that a subnet manager runs",
                        port_.name())};
  }
  const State healthy = table_ ? State::ready : State::filling;
  const State with_problem = table_ ? State::stale : State::failed;
  return {problem_.empty() ? healthy : with_problem, port_.name(), problem_, table_};
}

}  // namespace railyard::path_cache
