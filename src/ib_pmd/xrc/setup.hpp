#pragma once

#include "ib_pmd/cm_request.hpp"
#include "ib_pmd/connect.hpp"
#include "ib_pmd/xrc/steps.hpp"

namespace railyard::ib::xrc {

class Domain;

/// The code that refuses a SIDR request whose target has gone. No node's own refusal has it.
inline constexpr Errc unknown_target = Errc::stale_key;

/// A peer's request that has not been answered yet.
struct IncomingRequest {
  [[nodiscard]] bool is_sidr() const { return id.get()->ps == RDMA_PS_UDP; }

  verbs::CmId id;
  SocketAddress from;  ///< where the peer listens
  std::uint32_t tag;
  bool reciprocal;
  ibv_mtu mtu;
  // These two are the target that a SIDR request names.
  std::uint32_t target_number;
  QpRef target;
};

/// One side of one lane that is being connected. It does what `step` says, and leaves its domain
/// once it is connected or has failed. The slow path owns it.
class Setup final : public ListHook<>, public std::enable_shared_from_this<Setup> {
 public:
  Setup(Domain& domain, Role role, std::shared_ptr<pmd::Port> port, SrqGroup& srq_group,
        const SocketAddress& peer, unsigned lane_index, std::uint32_t token);

  void connect(Bytes ticket, OnConnection on_done);
  void accept(IncomingRequest incoming, const Offer& offer, pmd::Admission admission);
  /// Fails without calling back whoever asked for the lane.
  void give_up();

  [[nodiscard]] bool awaits_reciprocal_from(const SocketAddress& address) const;
  void on_incoming(IncomingRequest incoming);

 private:
  void raise(Event event);
  void fail(const Error& reason);

  Status create_pair();
  void request();
  void on_answer(Result<CmRequest::Answer> answer);
  Status take_connection(CmRequest::Answer& answer);
  void watch_connection();
  /// Resumes the set-ups that were waiting for this one to connect the initiator.
  void release_waiters();

  void accept_incoming();
  Status accept_new_connection(IncomingRequest& incoming, Offer answer);
  [[nodiscard]] Offer own_offer(bool reciprocal) const;

  void deliver();
  void roll_back();
  void leave_domain();

  Domain& domain_;
  LocalEnd& local_;
  const Role role_;
  State state_ = State::unconnected;
  std::shared_ptr<pmd::Port> port_;  ///< it owns `srq_group_`
  SrqGroup& srq_group_;
  SocketAddress peer_;
  unsigned lane_index_;
  std::shared_ptr<LaneShared> shared_;
  Buffer ticket_;  ///< this side's ticket, until the connector has the acceptor's
  OnConnection on_done_;
  // These two are the acceptor's.
  Buffer peers_ticket_;
  pmd::Admission admission_;
  Error failure_{Errc::unreachable, "the peer has given up the XRC connection"};

  std::optional<Destination> destination_;
  std::optional<IncomingRequest> incoming_;
  QpRef out_;
  QpRef in_;
  std::unique_ptr<QueuePair> new_pair_;  ///< set while this one connects the initiator
  std::optional<CmRequest> request_;
  unsigned stale_targets_ = 0;
  Subscription timer_;
  Subscription deadline_;
};

}  // namespace railyard::ib::xrc
