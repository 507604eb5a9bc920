#pragma once

#include "ib_pmd/cm_request.hpp"
#include "ib_pmd/port.hpp"

namespace railyard::ib::xrc {

class Domain;

/// The code that refuses a SIDR request whose target has gone. No node's own refusal has it.
inline constexpr Errc unknown_target = Errc::stale_key;

/// A peer's request that has not been answered yet.
struct IncomingRequest {
  [[nodiscard]] bool is_sidr() const { return id.get()->ps == RDMA_PS_UDP; }

  verbs::CmId id;
  SocketAddress from;  ///< where the peer listens
  CmTerms terms;
  QpRef target{};  ///< the one that a SIDR request names
};

/// One side of one lane that is being connected. XRC carries one direction, so the acceptor
/// connects back, and each side makes one request and accepts one: the connector in that order, and
/// the acceptor in the other. Destroying it before then rolls it back. The slow path owns it.
class Setup final : public ListHook<> {
 public:
  /// Gets the lane, and on the connector the acceptor's ticket. It must destroy the set-up.
  using OnDone = Function<void(pmd::MadeLane, Bytes ticket)>;

  static Result<std::unique_ptr<Setup>> create(Domain& domain, std::shared_ptr<pmd::Port> port,
                                               const SocketAddress& peer, unsigned lane_index);
  Setup(Domain& domain, std::shared_ptr<pmd::Port> port, SrqGroup& srq_group,
        const SocketAddress& peer, unsigned lane_index);
  ~Setup();

  [[nodiscard]] std::uint32_t token() const { return shared_->token; }

  // For the connector.

  Status connect(Bytes ticket, OnDone on_done);
  [[nodiscard]] bool awaits_reciprocal_from(const SocketAddress& address) const;
  void on_reciprocal(IncomingRequest incoming);

  // For the acceptor.

  /// Creates the queue pairs that the lane will need, while a failure can still be told to the
  /// peer.
  Status reserve(const IncomingRequest& incoming);
  void accept(IncomingRequest incoming, Bytes ticket, OnDone on_done);

 private:
  [[nodiscard]] CmTerms own_terms(bool reciprocal) const;
  Status create_initiator();
  Status create_target();

  Status request();
  void request_or_fail();
  void on_answer(Result<CmRequest::Answer> answer);
  Status take_connection(CmRequest::Answer& answer);
  void watch_connection();
  /// Resumes the set-ups that were waiting for this one to connect the initiator.
  void release_waiters();

  void accept_incoming();
  Status accept_new_connection(IncomingRequest& incoming);
  [[nodiscard]] Buffer own_answer() const;
  void on_accepted();

  void deliver();
  void fail(const Error& reason);

  Domain& domain_;
  LocalEnd& local_;
  std::shared_ptr<pmd::Port> port_;  ///< it owns `srq_group_`
  SrqGroup& srq_group_;
  SocketAddress peer_;
  unsigned lane_index_;
  std::shared_ptr<LaneShared> shared_;  ///< null once the lane has it
  bool is_acceptor_ = false;
  Buffer ticket_;  ///< this side's ticket, until the connector has the acceptor's
  OnDone on_done_;

  std::optional<Destination> destination_;
  std::optional<IncomingRequest> incoming_;
  QpRef out_;
  QpRef in_;
  bool hears_target_ = false;  ///< `in_` tells this set-up when it is established
  std::unique_ptr<QueuePair> new_initiator_;
  std::unique_ptr<QueuePair> new_target_;
  std::optional<CmRequest> request_;
  unsigned stale_targets_ = 0;
  Subscription timer_;
};

}  // namespace railyard::ib::xrc
