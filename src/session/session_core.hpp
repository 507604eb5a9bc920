#pragma once

#include <atomic>
#include <mutex>

#include "session/gpu_lanes.hpp"
#include "session/host.hpp"
#include "session/initiator.hpp"
#include "session/lookout.hpp"
#include "session/open_calls.hpp"
#include "session/receiver.hpp"
#include "session/sender.hpp"
#include "session/target.hpp"

namespace railyard {

/// Of the words with which a handler fails a call.
inline constexpr std::size_t longest_failure_text = 4 * kib;

/// Why a call or message was refused, whether by the peer or here on its word.
Error peer_is_draining();

/// A message as the application hands it over. Nothing is moved out of it unless it is accepted.
struct Draft {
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
  std::uint64_t call = 0;   ///< that a reply answers
  std::uint8_t status = 0;  ///< of a reply
  const std::shared_ptr<Loan>* loan = nullptr;
  bool on_host = false;
};

/// A `Session`'s state. The worker owns it, save where a comment says "any thread". Its parts do
/// the protocol, and the rest is in five files: submit.cpp, frames.cpp, inflow.cpp, endings.cpp and
/// lifecycle.cpp.
///
/// Application code runs only from `service` and from the lanes' calls, never from a part's `pump`.
/// What it asks for there never ends the session before it returns.
class SessionCore final : public ListHook<InHost>, public ListHook<NeedsService> {
 public:
  enum class Role : std::uint8_t { connector, acceptor };

  /// Any thread. The worker must then `join` it.
  static SessionRef create(std::shared_ptr<SessionHost> host, Role role, std::string peer,
                           Bytes greeting);

  /// Only the last reference does this.
  ~SessionCore() = default;

  // Any thread: references. A handle is a reference that also keeps a connector's session open.

  void add_reference() { references_.fetch_add(1, std::memory_order_relaxed); }
  void drop_reference();
  void add_handle();
  void drop_handle();

  // Any thread: submit.cpp.

  /// The shortest way out for a small message that nobody waits for. False if it did nothing.
  bool send_now(HandlerId handler, Bytes payload) {
    if (!may_send_now() || payload.size() > small_message_size) {
      return false;
    }
    const wire::Record record{static_cast<std::uint32_t>(payload.size()), handler,
                              wire::RecordType::message, 0};
    const bool sent = host_->polling() ? link_.send_message<pmd::Flush::later>(record, payload)
                                       : link_.send_message<pmd::Flush::now>(record, payload);
    if (!sent) {
      return false;
    }
    host_->note_activity();
    if (host_->polling()) {
      schedule();
    }
    return true;
  }
  /// The same for a burst: how many it sent.
  std::size_t send_burst_now(std::span<const OutgoingMessage> messages);
  Result<OperationId> submit(const Draft& draft);
  Result<OperationId> submit(Transfer::Direction direction, std::span<const Range> ranges,
                             TransferOptions& options, const std::shared_ptr<Loan>& loan = {});
  /// Fails a call for a reason that needs no words.
  void refuse_call(std::uint64_t call, Errc reason);
  void cancel(OperationId id);
  /// Whether a reply to this call of the peer's would reach nobody.
  [[nodiscard]] bool is_abandoned(std::uint64_t call) const {
    return admission_ == Admission::none || calls_.is_abandoned(call);
  }

  // Any thread: lifecycle.cpp.

  void close(Deadline deadline);
  Status status() const;
  [[nodiscard]] SessionInfo info() const;
  [[nodiscard]] SessionHost& host() const { return *host_; }
  [[nodiscard]] Role role() const { return role_; }
  [[nodiscard]] const std::shared_ptr<Account>& receive_account() const { return receive_account_; }
  /// Runs `task(*this)` on the worker: at once, if that is the caller.
  template <class Task>
  void on_worker(Task task) {
    if (host_->owner().is_caller()) {
      task(*this);
    } else {
      host_->loop().mailbox().post(
          [self = SessionRef(*this), task = std::move(task)]() mutable { task(*self); });
    }
  }

  // lifecycle.cpp.

  void join();
  void attach(LaneBinding binding);
  void give_orders(LaneId lane, LaneOrders orders);
  /// The peer may have given up on lanes that look fine from here, since nothing is sent on them.
  void check_lanes(bool peer_asked);
  /// After a change to any lane's state or standing.
  void elect_primary();
  /// The node is shutting down: tells the peer that new calls are refused.
  void begin_drain();
  void begin_close(Deadline deadline, Errc reason);
  /// Fences the lanes, and then fails everything.
  void abort(const Error& reason);
  void protocol_error(const char* what);
  /// The slow path has lost the peer, or heard that it has closed this session.
  void on_peer_gone(const Error& reason);
  void schedule() {
    if (!scheduled_ && state_ != State::down) {
      scheduled_ = true;
      host_->schedule(*this);
    }
  }
  void service();

  [[nodiscard]] void* user_data() const { return user_data_.get(); }
  void set_user_data(std::shared_ptr<void> data) {
    // Once down, nothing would release it, and it may hold a handle to this session.
    if (state_ != State::down) {
      user_data_ = std::move(data);
    }
  }

  // endings.cpp.

  void admit(Op& op);
  /// The operation is over, with `op.error` if that is set. It may be gone on return.
  void complete(Op& op);
  /// Ends it early, wherever it is.
  void fail(Op& op, const Error& reason);
  /// Nothing, or why the message was not handled.
  std::optional<Errc> on_message(HandlerId id, const Message& message) {
    link_.inbound().rx_messages.add();
    if (draining_ && refuses_messages()) [[unlikely]] {
      return Errc::shut_down;
    }
    const MessageHandler* const handler = host_->handlers().message(id);
    if (handler == nullptr) [[unlikely]] {
      note_unhandled(id);
      return Errc::unknown_handler;
    }
    if (!host_->run([&] { (*handler)(message); })) [[unlikely]] {
      return Errc::handler_threw;
    }
    return std::nullopt;
  }
  void on_call(HandlerId id, std::uint64_t call, const Message& message);
  void on_cancel(std::uint64_t call);
  /// False if the call had been given up.
  bool on_reply(std::uint64_t call, std::uint8_t status, const Message& message);
  /// The peer withdrew a message that it had offered.
  void on_tombstone(wire::RecordType type, std::uint64_t call, Errc reason);

  // For the parts.

  Sender& sender() { return sender_; }
  Initiator& initiator() { return initiator_; }
  Target& target() { return target_; }
  Lookout& lookout() { return lookout_; }
  Deliveries& deliveries() { return deliveries_; }
  GpuLanes& gpu_lanes() { return gpu_lanes_; }
  /// A part waits for something that no event will report.
  void poll_again() { polls_again_ = true; }
  /// A put of the session's own, which no limit on the application holds back.
  Result<Op*> start_own_put(const Range& range, Completion on_done);
  [[nodiscard]] const Session& handle() const { return self_; }
  [[nodiscard]] bool receiving() const { return state_ == State::open; }
  [[nodiscard]] bool may_send() const { return direct_; }

  [[nodiscard]] std::uint64_t peer_incarnation() const { return peer_incarnation_; }
  [[nodiscard]] std::size_t peer_max_message_size() const {
    return peer_max_message_size_.load(std::memory_order_relaxed);
  }
  /// Lets the peer read an operation's buffer, if the primary lane can do that for any memory.
  std::optional<pmd::RemoteMemory> lend(Op& op, Bytes bytes);
  void note_transmitted(wire::RecordType type) {
    host_->note_activity();
    const bool counts = type != wire::RecordType::barrier && type != wire::RecordType::cancel;
    link_.outbound().tx_messages.add(counts ? 1 : 0);
    open_calls_ -= type == wire::RecordType::reply ? 1 : 0;
  }

 private:
  friend struct Path;

  enum class State : std::uint8_t {
    connecting,  ///< waiting for its first lane
    greeting,    ///< waiting for `hello` or `welcome`
    open,        ///< with any number of lanes, or none
    lingering,   ///< has said `close`, and gives that a moment to arrive
    ending,      ///< waiting for the fences, and then for its last service
    down,
  };
  /// What submitters on any thread may still do.
  enum class Admission : std::uint8_t { all, no_calls, replies, none };

  struct Nudge final : Mail {
    explicit Nudge(SessionCore& owner) : session(owner) {}
    void deliver() override;
    SessionCore& session;
  };

  SessionCore(std::shared_ptr<SessionHost> host, Role role, std::string peer, Bytes greeting);

  // submit.cpp.
  class Unsent;
  [[nodiscard]] bool may_send_now(Admission least = Admission::no_calls) const {
    return host_->owner().is_caller() && direct_ && !sender_.has_queue() &&
           admission_.load(std::memory_order_relaxed) <= least;
  }
  /// Inside a poll, frames leave together at its end.
  std::uint32_t commit_messages(std::size_t size, std::uint8_t flags) {
    if (host_->polling()) {
      schedule();
    }
    return link_.commit(wire::Kind::messages, size, flags,
                        host_->polling() ? pmd::Flush::later : pmd::Flush::now);
  }
  std::optional<std::uint32_t> transmit(const Draft& draft, std::uint64_t call);
  Status keep_payload(const Draft& draft, const DevicePlace& place, Op& op);
  Status borrow_from_device(Bytes payload, const DevicePlace& place, Op& op);
  [[nodiscard]] Result<DevicePlace> locate(Bytes bytes) const;
  Result<OperationId> hand_over(Unsent& unsent);
  [[nodiscard]] bool has_room(std::int64_t depth) const;
  [[nodiscard]] Error refusal() const;
  Error try_again(std::size_t bytes);

  // frames.cpp.
  void on_frame(Path& path, Bytes frame, std::size_t tail_size);
  void on_copied(Path& path, std::uint64_t cookie);
  void read_rest_of(Path& path, wire::Header header);
  void on_any_frame(Path& path, Bytes frame, std::size_t tail_size);
  void on_damaged_frame(Path& path, const char* what);
  void on_signal(Path& path, const Arrival& arrival, std::size_t tail_size);
  void on_fragment(Path& path, const Arrival& piece);
  void on_new_frame(Path& path, Arrival& arrival, std::size_t tail_size);
  void sequence(const Arrival& arrival);
  void catch_up();
  void on_next_frame(const Arrival& arrival);
  void on_other_frame(const Arrival& arrival);
  bool on_answer(wire::Kind kind, Decoder& body);
  [[nodiscard]] bool pump();
  void acknowledge();

  // inflow.cpp.
  /// The acceptor's first data may overtake its `welcome`.
  [[nodiscard]] bool accepts_data() const {
    return receiving() || (state_ == State::greeting && role_ == Role::connector);
  }
  void begin_inflow(Path& path, const Arrival& arrival, std::size_t tail_size);
  void on_tail(Path& path);
  template <class Mover>
  void pour(Path& path, const Mover& move);
  void end_inflow(Path& path);
  void on_landed(const Arrival& arrival);

  // endings.cpp.
  void ask_preconditions();
  void note_unhandled(HandlerId id);
  bool count_call();
  [[nodiscard]] bool refuses_calls() const;
  bool refuses_messages();
  void send_own(wire::RecordType type, std::uint64_t call, std::uint8_t status = 0);
  bool end_call(std::uint64_t call, const Result<Message>& result);
  void run_callback(Op& op);
  void run_callbacks();
  void destroy(Op& op);
  void offer_writable();
  void announce(SessionEvent event);

  // lifecycle.cpp.
  void on_closed(Path& path, const Error& cause);
  bool on_lifecycle_frame(wire::Kind kind, Bytes body);
  void on_hello(Bytes greeting);
  void on_peer_draining();
  void become(State state, std::optional<wire::Kind> signal = {});
  void send_signal();
  void say_goodbye(const Error& reason);
  void set_reason(const Error& reason);
  [[nodiscard]] bool unfinished() const;
  [[nodiscard]] bool quiet() const;
  void review_state();
  void retire();
  void start_ticking();
  void on_tick();
  void on_short_timer();
  void on_close_timer();

  // What each message touches.
  const std::shared_ptr<SessionHost> host_;
  State state_ = State::connecting;
  bool direct_ = false;  ///< open, with nothing that must go first
  bool scheduled_ = false;
  bool draining_ = false;  ///< its node is shutting down
  std::atomic<Admission> admission_ = Admission::all;
  Link link_;
  Session self_;  ///< what handlers are shown, and the worker's reference
  const std::shared_ptr<Account> receive_account_;
  Sender sender_{*this, link_};
  Receiver receiver_{*this, link_};
  Initiator initiator_{*this, link_};
  Target target_{*this, link_};
  Lookout lookout_{*this, link_};
  Deliveries deliveries_{*this, link_.paths()};
  GpuLanes gpu_lanes_{*this, link_};
  List<Op, HeldBack> held_back_;  ///< by their preconditions
  bool polls_again_ = false;

  List<Op> ended_;
  Tally load_;  ///< operations, and calls that were given up but still await their replies
  unsigned abandoned_calls_ = 0;
  unsigned open_calls_ = 0;  ///< the peer's, until their replies have left
  OpenCalls calls_{host_->counters().deferred_calls};
  std::uint64_t serial_ = 0;  ///< of the latest operation
  bool refuses_messages_ = false;
  bool owes_draining_ = false;  ///< the frame that says so

  const std::shared_ptr<Account> send_account_;
  std::atomic<std::size_t> peer_max_message_size_ = max_message_size;
  std::atomic<bool> wants_writable_ = false;
  std::atomic<std::size_t> wanted_bytes_ = 0;
  Nudge nudge_{*this};

  const Role role_;
  Buffer greeting_;
  std::uint64_t peer_incarnation_ = 0;
  std::shared_ptr<std::atomic<bool>> heard_;
  LaneId described_lane_ = 0;         ///< in `info_`
  std::optional<wire::Kind> signal_;  ///< a lifecycle frame that must go next
  bool was_up_ = false;
  bool asked_for_lanes_ = false;  ///< and none has answered since
  std::optional<Error> verdict_;  ///< the slow path's, while the lanes are read once more
  bool peer_knows_end_ = false;
  std::optional<Errc> closing_;
  Deadline close_deadline_ = no_deadline;
  std::uint32_t frames_at_tick_ = 0;
  std::uint32_t heard_at_tick_ = 0;
  Duration quiet_for_{};
  Timer tick_timer_ = Timer::calling<&SessionCore::on_tick>(this);
  Timer short_timer_ = Timer::calling<&SessionCore::on_short_timer>(this);
  Timer close_timer_ = Timer::calling<&SessionCore::on_close_timer>(this);
  std::shared_ptr<void> user_data_;

  std::atomic<int> references_ = 0;
  std::atomic<int> handles_ = 0;
  mutable std::mutex mutex_;  ///< for the two below, which other threads read
  SessionInfo info_;
  std::optional<Error> reason_;
};

}  // namespace railyard
