#pragma once

#include "session/grants.hpp"
#include "session/op.hpp"

namespace railyard {

/// A session's own puts and gets, and the flushes that wait behind them. Each slice takes the best
/// way that the lane and the key allow: a one-sided copy, a read by the target, or frames.
class Initiator : Immovable {
 public:
  Initiator(SessionCore& session, Link& link) : session_(session), link_(link) {}

  [[nodiscard]] bool has_transfers() const { return transfers_ != 0; }
  [[nodiscard]] bool idle() const { return transfers_ == 0 && !owes_recalled_; }

  void start(Op& op);
  void start_flush(Op& op);
  /// Issues what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();

  /// Where bytes of a get go. Nothing if it has ended; an empty span if they do not fit it.
  std::optional<MutableBytes> place_data(const wire::Data& where, std::size_t size);
  void on_data(const wire::Data& where, std::size_t size);
  void on_done(const wire::Done& done);
  void on_grant(const wire::Grant& grant);
  void on_recall(pmd::GroupMask groups);
  void on_copied(std::uint64_t cookie);

  /// The operation has failed. It ends as soon as the NIC has let go of its buffers.
  void abandon(Op& op);
  /// The lane has gone, and what was learnt over it.
  void on_lane_closed();
  void fail_all(const Error& reason);

 private:
  /// How many bytes a step set moving; nothing if it must wait.
  using Step = std::optional<std::size_t>;

  Step step(Op& op);
  Step copy(Op& op);
  Step request(Op& op, wire::Kind kind);
  Step send_put(Op& op);
  const Grants::Grant* usable_grant(const Transfer& transfer, const Segment& segment,
                                    bool& unknown);
  Op* find(std::uint64_t id);
  void settle(Op& op);
  void end(Op& op);

  SessionCore& session_;
  Link& link_;
  List<Op> issuing_;
  List<Op> transferring_;
  List<Op> flushes_;
  Grants grants_;
  std::size_t transfers_ = 0;
  std::uint64_t serial_ = 0;
  unsigned posted_copies_ = 0;
  bool owes_recalled_ = false;
};

}  // namespace railyard
