#include "monitor/figures.hpp"

#include <algorithm>
#include <array>

#include "stream/binding.hpp"

namespace railyard {
namespace {

constexpr auto rises = Figure::Kind::counter;
constexpr auto varies = Figure::Kind::gauge;

struct LaneRow {
  std::string_view name;
  std::uint64_t Counters::* shown;
  Counter LaneCounters::* counted;
  std::string_view help;
};

// clang-format off
constexpr auto lane_rows = std::to_array<LaneRow>({
  {"tx_bytes", &Counters::tx_bytes, &LaneCounters::tx_bytes,
   "Bytes sent, with headers and replays, without probes and acknowledgements"},
  {"rx_bytes", &Counters::rx_bytes, &LaneCounters::rx_bytes,
   "Bytes received, counted in the same way"},
  {"tx_messages", &Counters::tx_messages, &LaneCounters::tx_messages,
   "Messages, calls and replies sent"},
  {"rx_messages", &Counters::rx_messages, &LaneCounters::rx_messages,
   "Messages, calls and replies received"},
  {"credit_stalls", &Counters::credit_stalls, &LaneCounters::credit_stalls,
   "Times that sending waited for the peer's credits"},
  {"queue_stalls", &Counters::queue_stalls, &LaneCounters::queue_stalls,
   "Times that sending waited for room in a ring, socket or NIC"},
  {"failovers", &Counters::failovers, &LaneCounters::failovers,
   "Times that a session gave up on a lane"},
  {"replayed_frames", &Counters::replayed_frames, &LaneCounters::replayed_frames,
   "Frames sent again"},
  {"duplicate_frames", &Counters::duplicate_frames, &LaneCounters::duplicate_frames,
   "Frames dropped because they had arrived before"},
  {"damaged_frames", &Counters::damaged_frames, &LaneCounters::damaged_frames,
   "Frames dropped because they were cut short or failed their checksum"},
  {"fault_drops", &Counters::fault_drops, &LaneCounters::fault_drops,
   "Frames dropped on purpose, by railyard fault"},
  {"unhandled_messages", &Counters::unhandled_messages, &LaneCounters::unhandled_messages,
   "Messages dropped, and calls failed, for want of a handler"},
  {"refused_requests", &Counters::refused_requests, &LaneCounters::refused_requests,
   "Parts of a peer's puts, gets and atomics that were refused, as for a revoked key"},
  {"protocol_errors", &Counters::protocol_errors, &LaneCounters::protocol_errors,
   "Sessions and lanes ended because a peer broke the protocol"},
  {"budget_stalls", &Counters::budget_stalls, &LaneCounters::budget_stalls,
   "Times that receiving waited for room in receive-budget"},
  {"rejected_records", &Counters::rejected_records, &LaneCounters::rejected_records,
   "Encrypted records dropped because they were altered, repeated or cut short"},
});
// clang-format on
static_assert(lane_rows.size() * sizeof(std::uint64_t) == offsetof(Counters, reserved));

Figures with_counters(const Counters& counters, Figures figures) {
  for (const LaneRow& row : lane_rows) {
    figures.push_back({row.name, rises, counters.*row.shown, row.help});
  }
  return figures;
}

}  // namespace

// clang-format off
Figures figures_of(const NodeStatus& node) {
  return {
    {"uptime_ns", varies, node.uptime_ns, "Time since the node started"},
    {"discoveries", rises, node.discoveries, "Discovery exchanges that the node began"},
    {"refused_connections", rises, node.refused_connections, "Connections refused, on the discovery port or on a rail"},
    {"regions_in_use", varies, node.regions_in_use, "Regions that the application has registered or allocated"},
    {"region_bytes", varies, node.region_bytes, "The size of those regions"},
    {"leases", varies, node.leases, "Leases whose keys are live"},
  };
}

Figures figures_of(const NodeStatus::Rail& rail) {
  return with_counters(rail, {
    {"health", varies, rail.health, "From 0 to 1000; 0 while the rail is down"},
    {"stray_frames", rises, rail.stray_frames, "Frames that the rail dropped because their lane had gone"},
    {"foreign_packets", rises, rail.foreign_packets, "Packets that a DPDK port dropped because they were not for Railyard"},
    {"damaged_packets", rises, rail.damaged_packets, "Packets that a DPDK port dropped as truncated or corrupt"},
    {"missed_packets", rises, rail.missed_packets, "Packets that a DPDK port dropped because a queue was full"},
  });
}

Figures figures_of(const NodeStatus::Peer& peer) {
  const auto failed = static_cast<std::uint64_t>(std::ranges::count(peer.paths, "failed", &NodeStatus::Path::state));
  return with_counters(peer, {
    {"sessions", varies, peer.sessions, "Open sessions"},
    {"failed_paths", varies, failed, "Paths to the peer that have failed, and not yet recovered"},
  });
}

Figures figures_of(const NodeStatus::Lane& lane) { return with_counters(lane, {}); }

Figures figures_of(const NodeStatus::Worker& worker) {
  return with_counters(worker, {
    {"sessions", varies, worker.sessions, "Open sessions"},
    {"lanes", varies, worker.lanes, "Open lanes"},
    {"busy_ns", rises, worker.busy_ns, "Time spent in polls that found work"},
    {"busy_percent", varies, worker.busy_percent, "The share of the last five seconds spent in polls that found work"},
    {"longest_poll_ns", varies, worker.longest_poll_ns, "The longest poll of the last minute"},
    {"callback_exceptions", rises, worker.callback_exceptions, "Exceptions that the application's callbacks threw"},
    {"send_budget_bytes", varies, worker.send_budget_bytes, "Bytes that count against send-budget"},
    {"receive_budget_bytes", varies, worker.receive_budget_bytes, "Bytes that count against receive-budget"},
    {"stalled_sessions", varies, worker.stalled_sessions, "Sessions that wait for room in receive-budget"},
    {"send_budget_limit_bytes", varies, worker.send_budget_limit_bytes, "The setting send-budget"},
    {"receive_budget_limit_bytes", varies, worker.receive_budget_limit_bytes, "The setting receive-budget"},
    {"pending_operations", varies, worker.pending_operations, "Operations that have been accepted, and have not ended"},
    {"max_operations", varies, worker.max_operations, "The setting max-operations"},
    {"unanswered_calls", varies, worker.unanswered_calls, "Calls of peers that the application has yet to answer"},
    {"backlog_operations", varies, worker.backlog_operations, "Pending operations that wait for room to start"},
    {"posted_receives", varies, worker.posted_receives, "Receives, probes and claims that wait for a message"},
    {"unexpected_messages", varies, worker.unexpected_messages, "Tagged messages that wait for a receive"},
  });
}

Figures figures_of(const NodeStatus::Handler& handler) {
  return {{"runs", rises, handler.runs, "Messages or calls that the handler has been given"}};
}

Figures figures_of(const NodeStatus::Gpu& gpu) {
  return {
    {"staged_bytes", rises, gpu.staged_bytes, "Bytes copied to or from host memory"},
    {"ipc_bytes", rises, gpu.ipc_bytes, "Bytes copied to or from another process's device memory"},
  };
}
// clang-format on

void add_lane(Counters& sum, const LaneCounters& lane) {
  for (const LaneRow& row : lane_rows) {
    sum.*row.shown += (lane.*row.counted).get();
  }
}

}  // namespace railyard
