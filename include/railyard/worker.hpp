#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <railyard/session.hpp>
#include <railyard/tags.hpp>

namespace railyard {

using MessageHandler = Function<void(const Message&)>;
using CallHandler = Function<void(const Message&, Responder)>;
using SessionHandler = Function<void(const Session&, SessionEvent)>;
/// Decides on a new session. An error rejects it, and the error's detail reaches the peer.
using AcceptHandler = Function<Status(const Session&, Bytes greeting)>;

/// Names a timer, for `Worker::cancel`.
enum class TimerId : std::uint64_t { none = 0 };  // NOLINT(performance-enum-size)

struct ConnectOptions {
  /// The peer's worker to connect to. By default the peer spreads sessions over those that run.
  std::optional<unsigned> worker{};
  /// Up to `max_greeting_size` bytes for the peer's accept handler.
  Bytes greeting{};
  /// These keep the session to one rail of ours, or of the peer's, with no fallback.
  std::string_view local_nid{};
  std::string_view peer_nid{};
  /// Waits for a peer that has not started: until then, an address that cannot be reached is tried
  /// again every 100 ms. Operations queue meanwhile. By default the first failure ends the session.
  Deadline retry_until{};
  detail::Reserved<7> reserved{};
};

/// A set of sessions, with its own queues on each rail. A copyable handle.
///
/// One thread at a time has a worker, and is then "the worker's thread": the one that was launched
/// for it, the one that has attached it, or else any thread for the length of a poll. Callbacks run
/// there, one at a time, and each sees what the earlier ones wrote. An exception that leaves one is
/// logged and dropped.
class RAILYARD_API Worker {
 public:
  [[nodiscard]] unsigned index() const noexcept;

  // Any thread may make these calls.

  /// Sends and notifications go to message handlers, and calls to call handlers: two separate
  /// sets of numbers. Set them before the first `poll()`, or a peer may find them missing.
  void on_message(HandlerId id, MessageHandler handler) const;
  void on_call(HandlerId id, CallHandler handler) const;
  void on_session(SessionHandler handler) const;
  /// Without an accept handler, every holder of the cluster key is accepted.
  void on_accept(AcceptHandler handler) const;

  /// Opens a session, and returns without waiting for it. `address` is `HOST[:PORT]` or a NID.
  [[nodiscard]] Result<Session> connect(std::string_view address,
                                        const ConnectOptions& options = {}) const;
  /// Runs `task` on the worker. It says "try again" if the mailbox is full, and no event follows
  /// that.
  Status post(Function<void()> task) const;

  /// Posts a receive for the first tagged message that `filter` matches. The buffer, which may be a
  /// device's, is borrowed until `on_done` runs. None of these calls says "try again".
  Result<ReceiveId> receive(const TagFilter& filter, MutableBytes buffer, ReceiveHandler&& on_done,
                            const ReceiveOptions& options = {}) const;
  /// Reports the message that such a receive would get, and leaves it to be received.
  Result<ReceiveId> probe(const TagFilter& filter, ReceiveHandler&& on_done,
                          const ReceiveOptions& options = {}) const;
  /// Takes that message out of matching, so that it can be received once its size is known.
  Result<ReceiveId> claim(const TagFilter& filter, ClaimHandler&& on_done,
                          const ReceiveOptions& options = {}) const;
  /// Ends a receive, probe or claim with `Errc::cancelled`, unless it has matched a message.
  void cancel(ReceiveId receive) const;
  /// These wait as the blocking forms of `Session` do.
  Result<Envelope> receive_and_wait(const TagFilter& filter, MutableBytes buffer,
                                    Deadline deadline = no_deadline) const;
  Result<Envelope> probe_and_wait(const TagFilter& filter, Deadline deadline = no_deadline) const;
  Result<ClaimedMessage> claim_and_wait(const TagFilter& filter,
                                        Deadline deadline = no_deadline) const;

  /// Runs `on_done` exactly once, on the worker: with success once `when` has come, with
  /// `Errc::cancelled` after `cancel`, or with `Errc::shut_down` if the worker stops first.
  Result<TimerId> start_timer(Deadline when, Completion on_done) const;
  /// Ends the timer early, unless it has ended already.
  void cancel(TimerId timer) const;

  /// Gives this worker to the calling thread, until that detaches it or ends, so that the thread's
  /// operations act at once. It pins nothing, and costs about as much as taking a lock. First it
  /// starts what threads have sent the worker, to keep their order, so tasks and callbacks may run.
  ///
  /// It says "try again" while another thread has the worker, and gives `Errc::in_use` for one that
  /// was launched. It does nothing if the caller has the worker already.
  Status attach() const;
  /// Gives up a worker that the calling thread has attached, here or through `Node::attach`, but
  /// not inside one of its callbacks. Its sessions stay up and it gets new ones, but they make
  /// progress only while some thread polls it, as a blocking call on one of them does.
  Status detach() const;
  /// Whether the calling thread has the worker now, as it has inside a callback.
  [[nodiscard]] bool attached() const noexcept;

  // The worker's thread may make these calls, and any thread may if none has the worker. While
  // another thread has it, they give 0 or false. They also log an error if that thread was launched
  // or used `Node::attach`, and inside a callback.

  /// Does a bounded amount of work and says how much. Never sleeps.
  std::size_t poll() const;
  /// Polls, and then follows the `idle` setting: after a quiet spell, it sleeps until there is work
  /// or `deadline` comes. It may return early, and always does if another thread has had the worker
  /// since the caller, since that may have run the callback for which the caller waits.
  std::size_t poll_or_sleep(Deadline deadline = no_deadline) const;

  /// For an event loop of your own: `poll()` until it returns 0, then wait for `fd()` to be
  /// readable if `prepare_wait()` is true. It covers the worker's timers too, and whatever other
  /// threads do with a detached worker meanwhile.
  [[nodiscard]] int fd() const noexcept;
  [[nodiscard]] bool prepare_wait() const;

 private:
  friend detail::Access;
  explicit Worker(detail::Reference core) noexcept : core_(std::move(core)) {}

  detail::Reference core_;
};

}  // namespace railyard
