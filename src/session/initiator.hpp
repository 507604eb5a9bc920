#pragma once

#include "session/deliveries.hpp"
#include "session/link.hpp"
#include "session/op.hpp"
#include "session/read_ahead.hpp"

namespace railyard {

class Cursor;

/// A session's own puts and gets, and the flushes that wait behind them. Each slice takes the best
/// lane, and the best way that it and the key allow: a one-sided copy, a read by the target, or
/// frames. initiator_devices.cpp has the ways that only device memory takes.
class Initiator : Immovable {
 public:
  Initiator(SessionCore& session, Link& link) : session_(session), link_(link) {}

  [[nodiscard]] bool has_transfers() const { return transfers_ != 0; }
  [[nodiscard]] bool idle() const { return transfers_ == 0 && !owes_recalled_; }

  /// Says whether a transfer has started since the last tick: one-sided ones need no frames.
  bool on_tick();

  void start(Op& op);
  /// Its precondition has been met.
  void release(Op& op) { issuing_.push_back(op); }
  void start_flush(Op& op);
  /// Issues what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();

  /// Where bytes of a get go. Nothing if it has ended; an empty span if they do not fit it.
  std::optional<KeyRange> place_data(const wire::Data& where, std::size_t size);
  void on_data(const Landing& landing, unsigned credits);
  void on_delivered(const Delivery& delivery);
  void on_done(const wire::Done& done);
  void on_grant(const wire::Grant& grant, const wire::Share* share);
  void on_recall(pmd::GroupMask groups);
  void on_copied(Path& path, std::uint64_t cookie);

  /// The operation has failed. It ends as soon as the NIC and the peer have let go of its buffers.
  void abandon(Op& op);
  /// Fails the transfers whose local region has been destroyed.
  void fail_lost();
  /// Whether the peer is still reading a buffer that has been withdrawn from it.
  [[nodiscard]] bool awaits_readers() const { return !readers_.empty(); }
  /// Failed puts end without waiting for the peer, which wipes what it is reading.
  void disown_readers();
  /// The NIC has held on to a failed operation's buffers for too long.
  void fence(const Op& op);
  /// A NIC that fails a copy is to blame, unless that was to reach a device.
  [[nodiscard]] Error explain(const Path& path, const Error& reason) const;
  /// Its posted copies are to be made again. True if a write was among them.
  bool on_lane_closed(const Path& path, const Error& reason);
  void fail_all(const Error& reason);

 private:
  /// How many bytes a step set moving; nothing if it must wait.
  using Step = std::optional<std::size_t>;

  /// A batch of copies that a NIC has. Its cookie is its place in `posted_`.
  struct Posted {
    Op* op = nullptr;  ///< null while the place is free
    Path* path = nullptr;
    std::pair<std::size_t, std::size_t> start{};
    std::size_t bytes = 0;
    std::uint32_t serial = 0;
  };

  void forget_failed_puts();
  bool must_wait(const Transfer& transfer);
  Step step(Op& op);
  Step step(Op& op, const KeyTable::Reader& keys);
  Step copy(Op& op, const Paths::Choice& choice);
  std::size_t free_place();
  Posted take(std::size_t cookie);
  Step request(Op& op, wire::Kind kind);
  Step send_put(Op& op);
  void ask_for_grants(Path& path, const Cursor& cursor);
  static const Grants::Grant* usable_grant(const Path& path, const Transfer& transfer,
                                           const Segment& segment, bool& unknown);
  Op* find(std::uint64_t id);
  [[nodiscard]] Op* op_at_fault(const Path& path) const;
  void await_reader(const Path& path);
  void review_readers();
  void settle(Op& op);
  void end(Op& op);

  Result<Source> stage(Op& op, const Cursor& cursor);
  /// Fails the operation, or with "try again" leaves it for the next poll.
  Step refuse(Op& op, const Error& reason);
  Step put_shared(Op& op, Path& path, const KeyTable::Reader& keys);
  Step get_shared(Op& op, Path& path);
  void deliver(Op& op, const Segment& segment, std::byte* to, Delivery& delivery);
  static void share_again(Transfer& transfer);
  void leave_devices(Op& op);
  static Status flush_devices(const Transfer& transfer);

  SessionCore& session_;
  Link& link_;
  List<Op> held_back_;
  List<Op> issuing_;
  List<Op> transferring_;
  List<Op> flushes_;
  std::unique_ptr<ReadAhead> ahead_;
  std::vector<Posted> posted_;
  std::vector<std::size_t> free_places_;
  /// Frames before this may carry bytes of a put that has failed.
  std::optional<std::uint32_t> failed_puts_end_;
  /// The lanes over which the peer is reading a withdrawn buffer. They may have closed.
  std::vector<std::shared_ptr<pmd::Gate>> readers_;
  Deadline readers_due_{};
  Timer reader_timer_ = Timer::calling<&Initiator::review_readers>(this);
  std::size_t transfers_ = 0;
  unsigned posted_copies_ = 0;
  unsigned settling_ = 0;  ///< questions whether failed puts have stopped landing
  bool started_since_tick_ = false;
  bool owes_settling_ = false;
  bool owes_recalled_ = false;
};

}  // namespace railyard
