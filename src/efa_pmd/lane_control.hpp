#pragma once

#include "efa_pmd/lane_shared.hpp"
#include "efa_pmd/quarantine.hpp"
#include "pmd/handshake.hpp"

namespace railyard::efa {

class Port;

/// The slow path's half of a lane: its handshake, its address handles, and its closing.
class LaneControl final : public ControlChannel::User,
                          public std::enable_shared_from_this<LaneControl> {
 public:
  /// What it needs of its rail's manager.
  struct Parts {
    EventLoop& loop;
    const Nic& nic;
    AddressHandleTable& handles;
    Quarantine& quarantine;
    /// Destroys the `LaneControl` that has this token.
    Function<void(std::uint32_t)> forget;
  };

  LaneControl(const Parts& parts, std::uint32_t token, const Gid& peer);
  virtual ~LaneControl();

  void connect(ControlChannels& channels, const Metadata& peer, pmd::Request& request);
  /// Does nothing once there is a lane.
  void give_up();
  std::unique_ptr<pmd::Lane> accept(ControlChannel::Ref channel, const LaneOffer& offer, Port& port,
                                    Bytes ticket);

  // The lane asks for these, through `LaneShared`.

  void want_handle();
  void release_handle() { own_claim_.release(); }
  void want_rdma_qp();
  void release_rdma_qp() { channel_->send(MessageType::released); }
  /// Ends the lane if its far end has gone.
  void check_peer();
  /// Only the first call has an effect.
  void send_fin(Fin fin);
  void on_lane_gone();

 private:
  void on_message(MessageType type, Decoder fields) override;
  void on_end(const Error& reason) override;

  void send_offer(MessageType type, const Port& port, Bytes ticket);
  void on_answer(Bytes answer);
  std::unique_ptr<pmd::Lane> make_lane(const LaneOffer& offer, const Port& port);
  void on_own_handle(const Status& answer);
  void on_own_handle_recalled();
  void on_hold();
  void on_handle_for_peer(const Status& answer);
  void recall_from_peer();
  void on_released();
  void recall_from_lane();
  void recall_from_lane_once_idle();
  void on_fin(Fin fin);

  const Parts& parts_;
  std::uint32_t token_;
  ControlChannel::Ref channel_;
  std::shared_ptr<LaneShared> shared_;  ///< set once there is a lane
  pmd::Request* request_ = nullptr;     ///< the connector's, until then

  std::uint32_t peer_token_ = 0;
  Reservation reservation_;  ///< of the number at which the peer may aim its copies
  Deadline lent_at_{};
  // These flags keep a peer from filling the port's inbox with answers that nobody asked for.
  bool awaits_rdma_qp_ = false;
  bool has_rdma_qp_ = false;
  bool fin_sent_ = false;
  bool ended_ = false;
  Subscription recall_timer_;
  Subscription idle_timer_;
  AddressHandleTable::Claim own_claim_;
  /// A device serves RDMA only to peers for which it has an address handle.
  AddressHandleTable::Claim claim_for_peer_;
};

}  // namespace railyard::efa
