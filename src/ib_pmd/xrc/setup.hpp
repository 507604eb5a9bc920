#pragma once

#include "ib_pmd/connect.hpp"
#include "ib_pmd/request.hpp"
#include "ib_pmd/xrc/steps.hpp"

namespace railyard::ib::xrc {

class Domain;

/// Refuses a SIDR request whose target queue pair has gone. No node's own refusal has this code.
inline constexpr Errc unknown_target = Errc::stale_key;

/// A peer's request that has not been answered yet.
struct Visit {
  [[nodiscard]] bool is_sidr() const { return id.get()->ps == RDMA_PS_UDP; }

  verbs::CmId id;
  SocketAddress from;  ///< where the peer listens
  std::uint32_t tag;
  bool reciprocal;
  ibv_mtu mtu;
  // What a SIDR request names.
  std::uint32_t target_number;
  Share target;
};

/// One side of one lane that is being connected. It does what `step` says, and leaves its domain
/// once it is connected or has failed. The slow path owns it.
class Setup final : public ListHook<>, public std::enable_shared_from_this<Setup> {
 public:
  Setup(Domain& domain, Role role, std::shared_ptr<pmd::Port> port, Bay& bay,
        const SocketAddress& peer, std::uint32_t token);

  void connect(Bytes ticket, OnConnection on_done);
  void accept(Visit visit, Target target, pmd::Admission admission);
  /// With no word to whoever asked for the lane.
  void give_up();

  [[nodiscard]] bool awaits_call_back_from(const SocketAddress& address) const;
  void on_visit(Visit visit);

 private:
  void raise(Event event);
  void fail(const Error& reason);

  Status create_pair();
  void request();
  void on_answer(Result<Request::Answer> answer);
  Status take_connection(Request::Answer& answer);
  /// Lets those who waited in line behind this one go on.
  void leave_line();

  void accept_visit();
  Status accept_new_connection(Visit& visit, Offer answer);
  [[nodiscard]] Offer own_offer(bool reciprocal) const;

  void deliver();
  void roll_back();
  void leave_domain();

  Domain& domain_;
  LocalEnd& local_;
  const Role role_;
  State state_ = State::unconnected;
  std::shared_ptr<pmd::Port> port_;  ///< which has the bay
  Bay& bay_;
  SocketAddress peer_;
  std::shared_ptr<Tie> tie_;
  Buffer ticket_;  ///< this side's, until the connector has the acceptor's
  OnConnection on_done_;
  Error failure_{Errc::unreachable, "the peer has given up the XRC connection"};

  std::optional<Target> target_;
  std::optional<Visit> visit_;
  Share out_;
  Share in_;
  std::unique_ptr<QueuePair> new_pair_;  ///< while this makes the physical connection
  std::optional<Request> request_;
  unsigned stale_targets_ = 0;
  Subscription turn_;
  Subscription deadline_;
};

}  // namespace railyard::ib::xrc
