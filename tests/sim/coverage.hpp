#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace railyard::sim {

/// What a range of seeds must have come across to prove anything.
enum class Seen : std::uint8_t {
  messages,
  calls,
  puts,
  gets,
  notifications,
  flushes,
  timeouts,
  cancellations,
  not_delivered,
  try_agains,
  revocations,
  forced_revocations,
  deregistrations,
  lost_regions,
  nacks,
  stale_keys,
  failovers,
  replays,
  duplicates_dropped,
  fragments,
  tombstones,
  withdrawals,
  fences,
  recalls,
  tails,
  tails_skipped,
  lent_reads,
  reads_refused,
  frozen_reads,
  wipes,
  mapped_copies,
  posted_copies,
  late_writes,
  late_writes_fenced,
  frames_lost,
  switch_drops,
  frames_corrupted,
  full_lanes,
  drains,
  parks,
  recoveries,
  pauses,
  closes,
  shutdowns,
  deaths,
  restarts,
};

struct Coverage {
  static constexpr auto names = std::to_array<std::string_view>({"messages",
                                                                 "calls",
                                                                 "puts",
                                                                 "gets",
                                                                 "notifications",
                                                                 "flushes",
                                                                 "timeouts",
                                                                 "cancellations",
                                                                 "not delivered",
                                                                 "try agains",
                                                                 "revocations",
                                                                 "forced revocations",
                                                                 "deregistrations",
                                                                 "lost regions",
                                                                 "nacks",
                                                                 "stale keys",
                                                                 "failovers",
                                                                 "replays",
                                                                 "duplicates dropped",
                                                                 "fragments",
                                                                 "tombstones",
                                                                 "withdrawals",
                                                                 "fences",
                                                                 "recalls",
                                                                 "tails",
                                                                 "tails skipped",
                                                                 "lent reads",
                                                                 "reads refused",
                                                                 "frozen reads",
                                                                 "wipes",
                                                                 "mapped copies",
                                                                 "posted copies",
                                                                 "late writes",
                                                                 "late writes fenced",
                                                                 "frames lost",
                                                                 "switch drops",
                                                                 "frames corrupted",
                                                                 "full lanes",
                                                                 "drains",
                                                                 "parks",
                                                                 "recoveries",
                                                                 "pauses",
                                                                 "closes",
                                                                 "shutdowns",
                                                                 "deaths",
                                                                 "restarts"});
  static_assert(names.size() == static_cast<std::size_t>(Seen::restarts) + 1);

  void add(Seen what, std::uint64_t times) { counts[static_cast<std::size_t>(what)] += times; }

  std::array<std::uint64_t, names.size()> counts{};
};

}  // namespace railyard::sim
