#pragma once

// One exchange over rdma_cm. It finds the path and carries the private data, but the queue pairs
// are the driver's own, so that it sets every attribute itself.

#include "ib_pmd/local_end.hpp"
#include "pmd/handshake.hpp"

namespace railyard::ib {

/// Resolves the address, takes a route from the path cache or resolves one, and sends the request.
/// Destroying it gives up, and is allowed inside its callback.
class CmRequest final : public verbs::CmUser {
 public:
  struct Answer {
    verbs::CmId id;
    pmd::Offer<CmTerms> offer;  ///< its ticket lasts for the callback
    CachedPath path;
  };

  /// With a `pair` it asks for a connection, and without one it is a SIDR request.
  CmRequest(LocalEnd& local, const SocketAddress& peer, const QueuePair* pair, Buffer offer,
            Function<void(Result<Answer>)> on_done);
  /// rdma_cm takes over a minute to give up on a silent path, so the caller does that first.
  virtual ~CmRequest() { report_path_if_unanswered(); }

  /// Unless this fails, `on_done` runs once, later.
  Status start();
  void on_cm_event(verbs::CmEvent& event) override;

 private:
  Status advance(const verbs::CmEvent& event);
  Status resolve_route();
  Status find_route();
  Status ask();
  void report_path_if_unanswered();
  [[nodiscard]] Error unreachable(std::string_view cause) const;
  void finish(Result<Answer> result);

  LocalEnd& local_;
  SocketAddress peer_;
  const QueuePair* pair_;
  Buffer offer_;
  Function<void(Result<Answer>)> on_done_;
  CachedPath path_;
  Deadline cache_deadline_;
  bool awaits_peer_ = false;
  verbs::CmId id_;
  Subscription timer_;
};

/// Completes the connection that a request was answered with.
Status establish(const LocalEnd& local, const ConnectedQp& qp, const CmTerms& answer);

// These answer a peer's request.

Status accept_connection(const LocalEnd& local, const ConnectedQp& qp, const CmTerms& request,
                         const Buffer& offer);
Status accept_sidr(rdma_cm_id* id, const CmTerms& request, const Buffer& offer);
void refuse(rdma_cm_id* id, const Error& error);

}  // namespace railyard::ib
