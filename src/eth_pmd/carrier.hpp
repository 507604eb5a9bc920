#pragma once

#include <unordered_map>

#include "eth_pmd/arp.hpp"
#include "eth_pmd/port.hpp"
#include "pmd/handshake.hpp"

namespace railyard::eth {

/// Carries one rail's handshakes in packets, and knows the lanes that they have made. The connector
/// repeats `connect` until it is answered, and the acceptor its offer until its lane has received
/// something. The slow path owns it.
class LaneMaker : Immovable {
 public:
  struct Way {
    Ip peer;
    Ip next_hop;
  };

  LaneMaker(pmd::RailContext& context, pmd::Handshakes& handshakes, std::shared_ptr<Nic> nic,
            Arp& arp)
      : context_(context), handshakes_(handshakes), nic_(std::move(nic)), arp_(arp) {}

  Status add_carrier(pmd::Request& request, const Way& way);
  void on_connect(const Headers& headers, Bytes payload);
  /// False if no request waits for it.
  bool on_answer(const Headers& headers, Bytes payload);

  /// Null if the lane has ended, or was never made.
  [[nodiscard]] std::shared_ptr<LaneShared> find_lane(LaneKey key) const;
  void forget_ended_lanes();

 private:
  class Carrier;
  /// A ticket can be shown only once, so a `connect` that comes again gets the same answer.
  struct Answer {
    HeaderTemplate header_template;
    Buffer message;
    Subscription repeats{};
  };

  [[nodiscard]] Buffer offer(Bytes ticket) const;
  std::unique_ptr<Lane> make_lane(const HeaderTemplate& header_template, const Terms& peers,
                                  const std::optional<pmd::LaneKeys>& keys);
  pmd::MadeLane accept(Headers request, const Terms& peers, const pmd::Admission& admission);
  void send(const Answer& answer) const;

  pmd::RailContext& context_;
  pmd::Handshakes& handshakes_;
  std::shared_ptr<Nic> nic_;
  Arp& arp_;
  std::unordered_map<LaneKey, std::weak_ptr<LaneShared>> lanes_;
  // Anyone can cause a refusal, so those must not displace the offers.
  WaitingList<LaneKey, Answer> offers_{context_.loop, context_.connect_timeout, SIZE_MAX};
  WaitingList<LaneKey, Answer> refusals_{context_.loop, context_.connect_timeout};
};

}  // namespace railyard::eth
