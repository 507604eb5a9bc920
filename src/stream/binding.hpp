#pragma once

// What the slow path hands to a session with each lane.

#include <atomic>
#include <memory>

#include <railyard/session.hpp>

#include "base/counter.hpp"
#include "base/cpu.hpp"
#include "pmd/port.hpp"
#include "rails/selection.hpp"

namespace railyard {

class PeerActivity;

/// Both ends know a lane by the same number, which is never 0 and never used again.
using LaneId = std::uint32_t;

/// The `Counters` of one lane, on cache lines that no other worker writes. Each event is counted
/// only here, and the slow path makes the sums.
struct alignas(cache_line) LaneCounters {
  Counter tx_bytes;
  Counter rx_bytes;
  Counter tx_messages;
  Counter rx_messages;
  Counter credit_stalls;
  Counter queue_stalls;
  Counter failovers;
  Counter replayed_frames;
  Counter duplicate_frames;
  Counter damaged_frames;
  Counter fault_drops;
  Counter unhandled_messages;
  Counter refused_requests;
  Counter protocol_errors;
  Counter budget_stalls;
  Counter rejected_records;
};

/// One worker's queues on one rail.
struct RailPort {
  unsigned rail = 0;
  std::shared_ptr<pmd::Port> port{};
  bool needs_registration = false;
};

/// What a drill does to the frames that leave by a rail.
struct Fault {
  double drop_share = 0;
  Duration delay{};

  bool operator==(const Fault&) const = default;
};

/// What the slow path wants of a lane.
struct LaneConfig {
  enum class AdminState : std::uint8_t {
    serve,
    drain,  ///< close it once neither side has anything on it
    close,  ///< at once: a link is down
  };

  AdminState admin_state = AdminState::serve;
  PathAttributes attributes{};
  /// Report each answer to a probe, and probe often: the pair's score is not full.
  bool recovering = false;
  /// Report bulk data: the session has yet to ask for lanes on all its rails.
  bool may_spread = false;
  /// Report the lane once it is busy: its rails can carry more than one lane does.
  bool may_widen = false;
  Fault fault{};

  bool operator==(const LaneConfig&) const = default;
};

/// Where a lane lies among those of its session. A lane that replaces another has its place.
struct LanePlace {
  std::uint16_t connector_rail = 0;
  std::uint16_t acceptor_rail = 0;
  std::uint16_t index = 0;  ///< among the lanes on these rails

  [[nodiscard]] bool shares_rails_with(const LanePlace& other) const {
    return connector_rail == other.connector_rail && acceptor_rail == other.acceptor_rail;
  }
  auto operator<=>(const LanePlace&) const = default;
};

/// A connected lane, and what the slow path knows about its far end.
struct LaneBinding {
  LaneId id = 0;
  RailPort port{};
  std::unique_ptr<pmd::Lane> lane{};
  std::shared_ptr<LaneCounters> counters{};
  LaneConfig config{};
  /// Equal lanes are sorted by `place`, and `turn` picks the one for small messages. Both ends have
  /// the same values, so that a reply takes the lane of its request.
  LanePlace place{};
  std::uint32_t turn = 0;
  SessionInfo info{};
  bool checksums = false;
  bool peer_restarted = false;
  std::size_t peer_max_message_size = 0;
  std::shared_ptr<PeerActivity> activity{};
};

}  // namespace railyard
