#pragma once

#include "efa_pmd/lane_control.hpp"
#include "efa_pmd/tunnel.hpp"

namespace railyard::efa {

/// All that the slow path does for one rail. Lanes need it for as long as they last, so it may
/// outlive its rail.
class Manager : Immovable {
 public:
  Manager(pmd::RailContext& context, std::shared_ptr<const Nic> nic, MessageQueue queue,
          unsigned max_handles);

  [[nodiscard]] Metadata metadata() const { return channels_.metadata(); }
  void serve(pmd::Handshakes& handshakes) { handshakes_ = &handshakes; }
  /// Call it when the rail goes. The context keeps the manager until its lanes have gone too.
  static void retire(std::shared_ptr<Manager> self);
  /// Ends every lane and attempt, since the device is defunct.
  void abandon();

  Status add_carrier(pmd::Request& request, const Metadata& peer);
  /// `on_open` runs later, unless the manager is destroyed first.
  void open_stream(const ManagerAddress& peer, Function<void(Result<Fd>)> on_open);

 private:
  class Carrier;

  void on_incoming(ControlChannel::Ref channel, MessageType type, Decoder fields);
  Status accept(ControlChannel::Ref& channel, Bytes request);
  std::shared_ptr<LaneControl> add_control(const Gid& peer);
  Tunnel& add_tunnel();
  [[nodiscard]] bool is_needed() const;

  pmd::RailContext& context_;
  pmd::Handshakes* handshakes_ = nullptr;  ///< its rail's, until that goes
  std::shared_ptr<const Nic> nic_;
  AddressHandleTable handles_;
  ControlChannels channels_;
  Quarantine quarantine_;
  LaneControl::Parts control_parts_;
  std::unordered_map<std::uint32_t, std::shared_ptr<LaneControl>> controls_;  ///< by token
  std::unordered_map<const Tunnel*, std::unique_ptr<Tunnel>> tunnels_;
};

}  // namespace railyard::efa
