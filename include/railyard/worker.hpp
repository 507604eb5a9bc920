#pragma once

#include <optional>
#include <string_view>

#include <railyard/session.hpp>

namespace railyard {

using MessageHandler = Function<void(const Message&)>;
using CallHandler = Function<void(const Message&, Responder)>;
using SessionHandler = Function<void(const Session&, SessionEvent)>;
/// Decides on a new session. An error rejects it, and the error's detail reaches the peer.
using AcceptHandler = Function<Status(const Session&, Bytes greeting)>;

struct ConnectOptions {
  /// The peer's worker to connect to. By default the peer spreads sessions over those that run.
  std::optional<unsigned> worker{};
  /// Up to `max_greeting_size` bytes for the peer's accept handler.
  Bytes greeting{};
  /// These keep the session to one rail of ours, or of the peer's, with no fallback.
  std::string_view local_nid{};
  std::string_view peer_nid{};
  detail::Reserved<8> reserved{};
};

/// One pinned lcore, with its own queues on each rail. A copyable handle. Every callback runs on
/// the worker's thread, inside `poll()`; an exception that leaves one is logged and dropped.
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

  // Only the thread that attached the worker may make these calls, and not inside a callback.
  // Elsewhere they log an error and do nothing.

  /// Does a bounded amount of work and says how much. Never sleeps.
  std::size_t poll() const;
  /// Polls, and then follows the `idle` setting: after a quiet spell, it sleeps until there is work
  /// or `deadline` comes.
  std::size_t poll_or_sleep(Deadline deadline = no_deadline) const;

  /// For an event loop of your own: `poll()` until it returns 0, then wait for `fd()` to be
  /// readable if `prepare_wait()` is true. It covers the worker's timers too.
  [[nodiscard]] int fd() const noexcept;
  [[nodiscard]] bool prepare_wait() const;

 private:
  friend detail::Access;
  explicit Worker(detail::Reference core) noexcept : core_(std::move(core)) {}

  detail::Reference core_;
};

}  // namespace railyard
