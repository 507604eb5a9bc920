#pragma once

// Making RC lanes over rdma_cm.

#include "ib_pmd/local_end.hpp"
#include "ib_pmd/port.hpp"
#include "pmd/handshake.hpp"

namespace railyard::ib {

/// An RC queue pair on a port, from which a lane will be made.
class PendingRcLane : Immovable {
 public:
  static Result<std::unique_ptr<PendingRcLane>> create(std::shared_ptr<pmd::Port> port);
  PendingRcLane(std::shared_ptr<pmd::Port> port, SrqGroup& srq_group,
                std::unique_ptr<QueuePair> pair)
      : port_(std::move(port)),
        srq_group_(srq_group),
        pair_(std::move(pair)),
        token_(next_token()) {}

  [[nodiscard]] const QueuePair& pair() const { return *pair_; }
  [[nodiscard]] std::uint32_t token() const { return token_; }
  /// The lane's queue pair has yet to be brought up.
  std::unique_ptr<Lane> make_lane(LocalEnd& local, verbs::CmId id, std::uint32_t peer_token);

 private:
  std::shared_ptr<pmd::Port> port_;
  SrqGroup& srq_group_;
  std::unique_ptr<QueuePair> pair_;
  std::uint32_t token_;
};

Status add_rc_carrier(pmd::Request& request, LocalEnd& local, const SocketAddress& peer);

/// Answers a connection request, with a lane or a refusal.
void accept_rc(pmd::Handshakes& handshakes, LocalEnd& local, verbs::CmId id,
               const pmd::Offer<CmTerms>& offer);

}  // namespace railyard::ib
