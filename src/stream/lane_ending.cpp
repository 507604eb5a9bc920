// How the monitor ends a lane: it is drained or closed, and the peer confirms that with a fence.

#include "base/errors.hpp"
#include "stream/lane_monitor.hpp"
#include "stream/stream.hpp"

namespace railyard {
namespace {

using State = LaneState::State;

constexpr std::size_t most_fences = 4096;

}  // namespace

void LaneMonitor::begin_drain(LaneState& lane) {
  if (!lane.drain) {
    lane.drain = {.last_serial = lane.stats.take_serial()};
    on_lanes_changed();
  }
}

void LaneMonitor::advance_drain(LaneState& lane) {
  if (!lane.drain || lane.state == State::closing || !lane.stats.empty()) {
    return;
  }
  // Neither side has a copy of what it sent on a durable lane, so a probe must follow that through.
  // The count of frames received would not do: it may wait for a replay, which waits for a lane.
  if (lane.durable() && wire::before(lane.arrived_serial, lane.drain->last_serial)) {
    if (lane.state != State::unheard && !lane.stats.probing()) {
      lane.stats.demand_answer();
      probe(lane);
      send_owed(lane);
    }
    return;
  }
  // A peer that has not been heard expects no end, so it must be told by a fence.
  if (lane.drain->peer_is_done || lane.state == State::unheard) {
    lane.drain->told_peer = lane.drain->peer_is_done;
    close(lane, {});
  } else if (!std::exchange(lane.drain->told_peer, true)) {
    probe(lane);
    send_owed(lane);
  }
}

void LaneMonitor::close(LaneState& lane, std::optional<Error> blame) {
  if (lane.state == State::closing) {
    return;
  }
  if (lane.usable()) {
    lane.counters.failovers.add();
  }
  // Replay need not wait for the fence: a frame that still arrives is a duplicate.
  stream_.ring().write_off(lane);
  lane.close(std::move(blame));
  if (!lane.has_offered_end()) {
    lane.driver->abort();  // Puts wait for the fence.
  }
  stream_.ack_now();
  on_lanes_changed();
}

void LaneMonitor::on_closed(LaneState& lane, const Error& reason, bool abandoned_writes) {
  const bool drained = lane.has_offered_end();
  // These come from what was asked of the lane, and say nothing about its rails. A peer's NIC also
  // hangs up when a copy fails, which it cannot do over a dead link.
  const Errc code = reason.code();
  const bool excused =
      lane.state != State::closing &&
      (code == Errc::closed || code == Errc::bad_key || code == Errc::mapping_failed ||
       (code == Errc::peer_lost && lane.port.needs_registration && lane.has_granted));
  const bool blameless = excused || lane.drain || lane.state == State::unheard;
  close(lane, blameless ? std::nullopt : std::optional(reason));
  if (!drained) {
    const bool blamed = lane.failure || (!excused && lane.config.attributes.failed);
    to_ask_.push_back({lane.id, blamed ? 0U : 1U});
  }
  if (abandoned_writes) {
    unfenced_.push_back(lane.id);
  }
}

bool LaneMonitor::on_fence(const wire::Fence& fence) {
  if (LaneState* const lane = stream_.lanes().find(fence.lane);
      lane != nullptr && !lane->durable()) {
    const Error blame =
        fail(Errc::unreachable, "the peer gave up on {}; see its log", lane->info->peer_nid);
    close(*lane, fence.excused != 0 ? std::nullopt : std::optional(blame));
  }
  to_confirm_.push_back(fence.lane);
  return to_confirm_.size() <= most_fences;
}

void LaneMonitor::on_fenced(LaneId lane) { std::erase(unfenced_, lane); }

void LaneMonitor::pump() {
  std::erase_if(to_ask_, [this](const wire::Fence& fence) {
    return stream_.send(wire::Kind::fence, bytes_of(fence));
  });
  std::erase_if(to_confirm_, [this](LaneId lane) {
    return stream_.lanes().find(lane) == nullptr &&
           stream_.send(wire::Kind::fenced, bytes_of(lane));
  });
}

}  // namespace railyard
