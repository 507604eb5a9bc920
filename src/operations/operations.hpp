#pragma once

#include <atomic>
#include <mutex>

#include "operations/op.hpp"
#include "stream/stream.hpp"

namespace railyard {

/// What submitters on any thread may still do.
enum class Admission : std::uint8_t { all, no_calls, replies, none };

/// Why a call or message was refused, whether by the peer or here on its word.
Error peer_is_draining();

/// A message as the application hands it over. Nothing is moved out of it unless it is accepted.
struct SendRequest {
  [[nodiscard]] bool has_completion() const { return on_done != nullptr && *on_done; }
  [[nodiscard]] bool has_callback() const { return has_completion() || on_reply != nullptr; }
  [[nodiscard]] bool is_held_back() const { return precondition != nullptr && *precondition; }
  /// Neither side ever copies such a payload if it is long, so `max-message-size` does not apply.
  [[nodiscard]] bool is_unlimited() const { return wire::has_tag(type) && has_callback(); }
  [[nodiscard]] wire::Record record() const {
    return {static_cast<std::uint32_t>(size), handler, type,
            has_completion() ? wire::Record::watched : status};
  }

  wire::RecordType type = wire::RecordType::message;
  HandlerId handler = 0;
  std::size_t size = 0;
  /// The payload is `bytes`, unless there is a function to write it.
  Bytes bytes{};
  const Function<void(MutableBytes)>* fill = nullptr;
  Completion* on_done = nullptr;
  ReplyHandler* on_reply = nullptr;
  Precondition* precondition = nullptr;
  Deadline deadline = no_deadline;
  std::uint64_t call = 0;   ///< that a reply answers; or the tag
  std::uint64_t data = 0;   ///< of a tagged message
  std::uint8_t status = 0;  ///< of a reply
  const std::shared_ptr<AccessToken>* token = nullptr;
  const std::shared_ptr<Region>* lent = nullptr;  ///< by a blocking call, for a tagged offer
  Charge* charge = nullptr;                       ///< pays for the copy, if it is not empty
  bool on_host = false;
};

/// Takes an operation to the part of the session that carries it out.
class OpRouter : Immovable {
 public:
  virtual void start(Op& op) = 0;
  /// Queues a transfer's notification, or a flush that has waited for transfers.
  virtual void start_message(Op& op) = 0;
  /// The transfer's precondition has been met.
  virtual void resume(Op& op) = 0;
  /// The operation has failed. Its part completes it once nothing holds its buffers.
  virtual void abandon(Op& op) = 0;
  /// A NIC has held a failed operation's buffers for too long.
  virtual void fence(const Op& op) = 0;
  /// Starts what it can without waiting for the next service.
  virtual void kick() = 0;

 protected:
  ~OpRouter() = default;
};

/// A session's table of operations: how they enter it from any thread, and how they end.
class Operations : Immovable {
 public:
  struct Discard {
    void operator()(Op* op) const;
  };
  /// An operation that has not been admitted.
  using NewOp = std::unique_ptr<Op, Discard>;

  Operations(Stream& stream, OpPool& pool, OpRouter& router);

  [[nodiscard]] Stream& stream() const { return stream_; }

  // Any thread may call these.

  [[nodiscard]] bool admits(Admission least) const {
    return admission_.load(std::memory_order_relaxed) <= least;
  }
  /// Admits no more than this from now on. Gives what it admitted before.
  Admission restrict_to(Admission admission);
  /// The error for an operation that is not admitted.
  [[nodiscard]] Error refusal() const;
  [[nodiscard]] Status status() const;

  /// A session may have as many operations as it leaves free, so stuck ones cannot use up the pool.
  [[nodiscard]] bool has_room() const { return has_room(worker_.settings().queue_depth); }
  /// Returns null if there is no room. No limit holds back an operation that is `reserved`.
  NewOp make(bool reserved = false) {
    const Caller caller = worker_.owner().caller();
    Op* op = reserved ? &pool_.make_anyway(*this, caller) : nullptr;
    op = !reserved && has_room() ? pool_.make(*this, caller) : op;
    load_.add(op != nullptr ? 1 : 0, caller);
    return NewOp(op);
  }
  /// `make` for an operation that goes to `submit`, which may then keep it in the backlog.
  NewOp make_or_queue() {
    NewOp op = backlog_.load(std::memory_order_relaxed) == 0 ? make() : nullptr;
    return op ? std::move(op) : make_for_backlog();
  }
  /// The same for a tagged message. That may wait for ever, so it takes nothing from the pool.
  NewOp make_tagged();
  /// How many operations the worker has beside its pool.
  [[nodiscard]] std::size_t extra_count() const { return pool_.extra_count(); }
  /// Borrows or copies the payload, and gives the operation to the worker.
  Result<OperationId> submit(NewOp op, const SendRequest& request, const DevicePlace& place);
  Result<OperationId> submit(Transfer::Direction direction, const Ranges& ranges,
                             TransferOptions& options, const std::shared_ptr<AccessToken>& token);
  /// Says "try again", and has `writable` follow once there is room for an operation and `bytes`.
  Error try_again(std::size_t bytes);
  void cancel(OperationId id);

  // Only the worker may call these.

  /// Enters an operation in the table, with the request's callback and deadline. It is the caller's
  /// to carry out or complete.
  Op& enter(NewOp op, const SendRequest& request) {
    take_callbacks(*op, request);
    enter(*op);
    return *op.release();
  }
  /// Makes an operation of what has succeeded already, whose callback runs in the next service.
  OperationId complete_later(Completion& on_done);
  /// Enters an operation that was submitted, and starts it unless it must wait in the backlog.
  void admit(Op& op);
  /// Whether operations wait in the backlog, which only replies may pass.
  [[nodiscard]] bool has_waiting() const { return !waiting_.empty(); }
  /// Starts those for which there is room.
  void start_waiting();
  /// Fails those whose local region has been destroyed.
  void fail_lost_waiting();
  void fail_all_waiting(const Error& reason);
  /// Starts a put or get of the session's own, which `queue-depth` does not hold back.
  Result<Op*> start_own(Transfer::Direction direction, const Range& range, Completion on_done);
  void start_message(Op& op) { router_.start_message(op); }
  /// An admitted operation of this session that has not ended.
  [[nodiscard]] Op* find(OperationId id) const { return pool_.find(id, *this); }
  /// A call that was given up keeps its room in the queue until its reply comes.
  void add_load(int operations) { load_.add(operations, Caller::owner); }

  /// Keeps a borrowed payload from being taken back while `guard` lives. If it has been taken back
  /// already, the operation fails.
  bool may_touch(Op& op, std::optional<KeyTable::Reader>& guard);
  /// The operation is over, with `op.error` if that is set. It may be gone on return.
  void complete(Op& op);
  /// Ends the operation early, whatever stage it has reached.
  void fail(Op& op, const Error& reason);
  void on_deadline(Op& op);
  /// Ends the operation without calling the application.
  void destroy(Op& op) {
    if (op.frames_in_ring != 0) [[unlikely]] {
      stream_.ring().withdraw(op);
    }
    pool_.destroy(op, Caller::owner);
    load_.add(-1, Caller::owner);
  }
  /// `destroy` for a call whose reply handler has been taken. One that was sent at once has changed
  /// only a few fields, and is not constructed anew.
  void destroy_call(Op& call) {
    if (!call.sent_at_once) {
      destroy(call);
      return;
    }
    List<Op>::remove(call);
    call.timer.stop();
    call.stage = Stage::submitted;
    call.reached_peer = call.sent_at_once = false;
    call.record = {};
    call.deadline = no_deadline;
    pool_.set_admitted(call, nullptr);
    pool_.give(call, Caller::owner);
    load_.add(-1, Caller::owner);
  }
  /// An operation with no callback has failed, which the next flush reports.
  void note_missed(std::uint64_t serial, const Error& reason);
  /// Gives a flush that has been handled the error of such an operation, if one came before it.
  void report_missed(Op& flush);

  /// Whether a service has anything to do here.
  [[nodiscard]] bool has_work() const {
    return !ended_.empty() || !held_back_.empty() || may_start_waiting();
  }
  void ask_preconditions();
  void run_callbacks();
  [[nodiscard]] bool owes_writable() const {
    return owes_writable_.load(std::memory_order_relaxed);
  }
  /// Returns true once for each "try again", when there is room.
  bool take_writable();

  /// Refuses all further operations. False if a reason had been given already.
  bool set_reason(const Error& reason);
  /// The session is down: what is still in the mailbox will fail as it arrives.
  void shut() { shut_ = true; }

 private:
  /// Operations that failed with no callback to tell: the first's error, and their serials.
  struct Missed {
    Error error;
    std::uint64_t first;
    std::uint64_t last;
  };

  /// Has the worker look for room, which it may have made before it was asked.
  struct Nudge final : Mail {
    explicit Nudge(Stream& served) : stream(served) {}
    void deliver() override;
    Stream& stream;
  };

  [[nodiscard]] bool has_room(std::int64_t depth) const {
    return load_.get() < std::min(depth, pool_.free_count());
  }
  [[nodiscard]] bool may_start_waiting() const {
    return has_waiting() && load_.get() < worker_.settings().queue_depth;
  }
  NewOp make_for_backlog();
  void join_backlog(Op& op);
  void leave_backlog(Op& op);
  void start(Op& op);
  /// With one, a copy that the budget has no room for is made all the same, and is not charged, so
  /// that it holds no other session up.
  [[nodiscard]] bool has_backlog() const { return worker_.settings().backlog != 0; }
  static void take_callbacks(Op& op, const SendRequest& request) {
    if (request.has_completion()) {
      op.on_done = std::move(*request.on_done);
    } else if (request.on_reply != nullptr) {
      op.on_reply = std::move(*request.on_reply);
    }
    if (request.is_held_back()) {
      op.precondition = std::move(*request.precondition);
    }
    op.deadline = request.deadline;
  }
  void enter(Op& op) {
    pool_.set_admitted(op, &op);
    op.serial = ++serial_;
    if (op.deadline != no_deadline) {
      worker_.loop().timers().start(op.timer, op.deadline);
    }
  }
  Status keep_payload(Op& op, const SendRequest& request, const DevicePlace& place);
  Status borrow_from_device(Op& op, const DevicePlace& place);
  bool mail(Mail& mail);
  void run_callback(Op& op);

  std::atomic<Admission> admission_ = Admission::all;
  std::atomic<bool> owes_writable_ = false;
  bool shut_ = false;
  Stream& stream_;
  WorkerContext& worker_;
  OpPool& pool_;
  OpRouter& router_;
  SplitCounter load_;
  std::uint64_t serial_ = 0;  ///< of the latest operation
  List<Op> ended_;
  List<Op> waiting_;
  std::atomic<unsigned> backlog_ = 0;  ///< those, and those on their way there
  List<Op, HeldBack> held_back_;       ///< by their preconditions
  std::optional<Missed> missed_;

  const std::shared_ptr<Account> send_account_;
  std::atomic<std::size_t> wanted_bytes_ = 0;
  Nudge nudge_{stream_};
  mutable std::mutex mutex_;  ///< for `reason_`
  Status reason_;
};

}  // namespace railyard
