#pragma once

#include <list>
#include <map>

#include "ib_pmd/xrc/setup.hpp"

namespace railyard::ib::xrc {

/// A rail's XRC domain: its shared queue pairs, and the lanes that are being connected on them. The
/// slow path owns it.
class Domain : Immovable {
 public:
  /// Gives null if the device has no XRC.
  static Result<XrcDomain> open(const std::shared_ptr<verbs::Device>& device);
  Domain(LocalEnd& local, pmd::Handshakes& handshakes, XrcDomain handle)
      : local_(local), handshakes_(handshakes), handle_(std::move(handle)) {}

  [[nodiscard]] const XrcDomain& handle() const { return handle_; }
  Status add_carrier(pmd::Request& request, const SocketAddress& peer);
  /// Takes an original or reciprocal request, in either port space.
  void on_request(verbs::CmId id, const pmd::Offer<CmTerms>& offer);

 private:
  friend class Setup;

  /// A worker's initiator queue pair for one rail of one remote node, and one index of lanes.
  struct Initiator {
    [[nodiscard]] QpRef usable() const {
      const QpRef live = qp.lock();
      return live && !live->stopped() ? live : nullptr;
    }

    std::weak_ptr<ConnectedQp> qp;
    std::uint32_t target = 0;     ///< the number of the queue pair that it is connected to
    Setup* connecting = nullptr;  ///< set while a `Setup` is making the connection
    List<Setup> waiters;
  };
  struct Inbound {
    std::weak_ptr<ConnectedQp> qp;
    SocketAddress from;
  };
  /// The requester's address, its tag, whether it is reciprocal, and the target that it names.
  using RequestKey = std::tuple<std::string, std::uint32_t, bool, std::uint32_t>;

  Initiator& initiator(const SrqGroup& srq_group, const SocketAddress& peer, unsigned lane_index);
  QpRef hold_target(std::shared_ptr<ConnectedQp> qp, const SocketAddress& from);
  Status find_target(IncomingRequest& incoming);
  Status begin_accepting(IncomingRequest& incoming, Bytes ticket);
  /// Answers a SIDR request, and keeps the answer in case it is lost and the request comes again.
  void answer_sidr(const IncomingRequest& incoming, Result<Buffer> answer);
  void reject(const IncomingRequest& incoming, const Error& reason);
  /// Forgets queue pairs that have gone, once there could be as many of those as of the others.
  void sweep();

  LocalEnd& local_;
  pmd::Handshakes& handshakes_;
  XrcDomain handle_;
  std::map<std::tuple<const Queues*, std::string, unsigned>, Initiator> initiators_;
  std::map<std::uint32_t, Inbound> targets_;  ///< by number
  std::size_t entries_after_sweep_ = 0;
  /// Each timer holds a stopped target for a while. The list is shared only so that a task can tell
  /// whether it has gone.
  std::shared_ptr<std::list<Subscription>> draining_targets_ =
      std::make_shared<std::list<Subscription>>();
  WaitingList<RequestKey, Result<Buffer>> saved_{local_.context.loop,
                                                 local_.context.connect_timeout};
  /// By token. Each has shown a ticket, so none is displaced.
  WaitingList<std::uint32_t, std::unique_ptr<Setup>> accepting_{
      local_.context.loop, local_.context.connect_timeout, SIZE_MAX};
};

}  // namespace railyard::ib::xrc
