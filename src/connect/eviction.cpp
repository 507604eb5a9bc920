#include "connect/eviction.hpp"

#include <algorithm>

#include "connect/session_record.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

// A lane is kept for this long, so that each turn gets some work done.
constexpr Duration least_turn = 50ms;
// One that has yet to answer may be waiting for a busy worker.
constexpr Duration time_to_answer = 1s;
// A standby, or a further lane for bulk data, displaces only a session that has been idle so long.
constexpr Duration idle_after = 1s;
// Lanes that are being connected, or have just closed, hold queue pairs too. So many tries take
// about a second, and unlike a deadline they are not used up while the machine pauses.
constexpr unsigned most_fruitless_tries = 100;

bool has_had_its_turn(const SessionRecord::Lane& lane, Deadline now) {
  return now >=
         (lane.first_answer ? *lane.first_answer + least_turn : lane.opened_at + time_to_answer);
}

/// Workers stamp nothing for this, so use is timed only as finely as shortages come.
void sample_usage(SessionRecord& record, Deadline now) {
  std::uint64_t total = 0;
  for (const auto& [id, lane] : record.lanes()) {
    total += lane.counters->tx_bytes.get() + lane.counters->rx_bytes.get();
  }
  SessionRecord::Usage& usage = record.usage();
  if (total != usage.total_bytes || usage.seen_at == Deadline{}) {
    // The total falls when a lane closes.
    usage = {now, total > usage.total_bytes ? total - usage.total_bytes : total, total};
  }
}

}  // namespace

bool make_room(ConnectContext& context, SessionRecord& session, std::uint16_t rail) {
  SessionRecord::RoomWait& wait = session.room_wait();
  if (const auto last = wait.victim.lock(); last && last->is_being_evicted()) {
    return true;
  }
  const Deadline now = context.loop.now();
  const bool starving =
      std::ranges::none_of(session.lanes(), [](const auto& lane) { return lane.second.serves(); });
  // The limit may be that of one worker, so its own sessions go first.
  using Rank = std::tuple<bool, bool, Deadline, std::uint64_t>;
  std::optional<std::pair<Rank, SessionRecord*>> victim;
  bool is_held = false;
  for (const auto& [core, record] : context.records) {
    const auto& lanes = record->lanes();
    const auto held = std::ranges::find_if(
        lanes, [rail](const auto& lane) { return lane.second.rails.local == rail; });
    if (held == lanes.end()) {
      continue;
    }
    is_held = true;
    sample_usage(*record, now);
    const SessionRecord::Usage& usage = record->usage();
    const bool in_use = now < usage.seen_at + idle_after;
    if (record.get() == &session || !record->may_be_evicted() ||
        !has_had_its_turn(held->second, now) || (in_use && !starving)) {
      continue;
    }
    const Rank rank(in_use, &record->worker() != &session.worker(), usage.seen_at, usage.new_bytes);
    if (!victim || rank < victim->first) {
      victim = {rank, record.get()};
    }
  }
  if (victim) {
    victim->second->evict();
    wait.victim = victim->second->weak_from_this();
  }
  wait.fruitless_tries = is_held ? 0 : (wait.fruitless_tries + 1) % most_fruitless_tries;
  return victim || (starving && (is_held || wait.fruitless_tries != 0));
}

}  // namespace railyard
