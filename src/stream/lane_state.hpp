#pragma once

#include <memory>

#include "memory/region.hpp"
#include "pmd/same_host.hpp"
#include "pmd/tails.hpp"
#include "stream/congestion.hpp"
#include "stream/faulty_lane.hpp"
#include "stream/lane_stats.hpp"
#include "stream/reorder.hpp"

namespace railyard {

class Stream;

/// A session's end of one lane, and all that the session knows about it.
struct LaneState final : pmd::LaneUser, pmd::TailUser {
  enum class State : std::uint8_t {
    unheard,   ///< accepted; the side that connected sends the first frame
    unproven,  ///< has not yet answered a full-size probe
    working,
    suspect,  ///< silent while another answered; its frames have gone by others
    closing,
  };

  /// What the `LaneMonitor` keeps for this lane.
  struct ProbeState {
    Deadline alarm_for{};  ///< the `silent_since` that raised the alarm
    Deadline next_probe{};
    Deadline alarm_at{};
    Deadline verdict_after{};  ///< set once another lane has shown life
    Deadline answered_at{};
    bool owes_probe = false;
    unsigned unheard_probes = 0;  ///< since anything last came by this lane
    std::optional<wire::Probe> to_answer{};
    bool answer_in_full = false;
  };

  /// The orderly close: neither side lets go until both have nothing on the lane.
  struct Drain {
    std::uint32_t last_serial = 0;
    bool told_peer = false;
    bool peer_is_done = false;
  };

  LaneState(Stream& owner, LaneBinding&& binding);
  virtual ~LaneState() = default;

  [[nodiscard]] bool usable() const {
    return (state == State::working || state == State::unproven) && !drain;
  }
  [[nodiscard]] bool durable() const { return driver->capabilities().durable; }
  [[nodiscard]] pmd::Tails* tails() const { return driver->capabilities().tails; }
  [[nodiscard]] pmd::SameHost* same_host() const { return driver->capabilities().same_host; }
  [[nodiscard]] std::size_t overhead() const { return sizeof(wire::Header) + trailer_size; }
  [[nodiscard]] std::size_t longest_body() const {
    return outlet->capabilities().frame_size - overhead();
  }
  /// The longest body that arrives or is lost as one.
  [[nodiscard]] std::size_t longest_unsplit_body() const {
    return congestion ? outlet->capabilities().packet_size - overhead() : longest_body();
  }
  /// Whether the peer has been told that this side is done with the lane, and so may close it.
  [[nodiscard]] bool has_offered_end() const { return drain && drain->told_peer; }
  [[nodiscard]] bool is_congested() const { return congestion && !congestion->is_open(); }
  void set_fault(const Fault& fault, PollLoop& loop);
  /// Whether the region can be used one-sided on this rail.
  [[nodiscard]] bool reaches(const RegionCore& region) const {
    return port.needs_registration ? region.registrations().is_registered_with(port.rail)
                                   : !region.place();
  }
  /// The registration that holds an address of a region that the lane `reaches`.
  [[nodiscard]] Registrations::Piece piece_at(const RegionCore& region,
                                              const std::byte* address) const {
    return port.needs_registration ? region.registrations().piece_at(port.rail, address)
                                   : Registrations::Piece{};
  }
  /// Starts to register the region with this rail, if it is registered on demand.
  Status prepare(const RegionCore& region) const {
    return port.needs_registration ? region.registrations().demand(port.rail) : Status();
  }
  /// Fences the lane. The first call says whether its rails are to blame.
  void close(std::optional<Error> blame);

  void on_frame(Bytes frame) override;
  void on_frame_with_tail(Bytes frame, std::size_t tail_size) override;
  void on_tail() override;
  void on_copied(std::uint64_t cookie) override;
  void on_closed(const Error& reason) override;
  void on_rejected_record() override { counters.rejected_records.add(); }

  // The members that every message touches come first, to share cache lines.
  Stream& stream;
  pmd::Lane* outlet = nullptr;  ///< where frames go: `driver`, or `faulty`
  LaneCounters& counters;
  unsigned trailer_size = 0;
  bool keeps_frames = false;  ///< for replay
  bool unflushed = false;
  std::unique_ptr<Congestion> congestion;  ///< null unless the lane has a `packet_size`
  LaneStats stats;

  pmd::Lane* driver = nullptr;
  const LaneId id;
  State state = State::unproven;
  std::uint32_t arrived_serial = 0;  ///< what was sent before this and has not arrived is lost
  unsigned posted_copies = 0;
  std::optional<std::uint64_t> full_at;  ///< the bytes that it had moved at its last stall
  std::optional<DataFrame> incoming;     ///< the frame whose tail is arriving
  ProbeState probes;
  std::optional<Drain> drain;
  std::optional<Error> failure;

  LaneConfig config;
  const LanePlace place;
  const RailPort port;
  const std::shared_ptr<const SessionInfo> info;
  const std::shared_ptr<LaneCounters> shared_counters;
  std::unique_ptr<FaultyLane> faulty;
  std::shared_ptr<pmd::Gate> gate;
  bool is_busy = false;      ///< either end has found it so
  bool has_granted = false;  ///< the peer has been told how to reach some memory through it
};

}  // namespace railyard
