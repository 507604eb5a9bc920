#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <railyard/atomic.hpp>
#include <railyard/memory.hpp>
#include <railyard/message.hpp>
#include <railyard/operation.hpp>
#include <railyard/pages.hpp>

namespace railyard {

/// Events reach `Worker::on_session` in order with the session's messages.
enum class SessionEvent : std::uint8_t {
  up,
  writable,   ///< follows a "try again"
  restarted,  ///< the node at this address is not the run that this worker last spoke to
  down,       ///< the last event; `Session::status` says why
};

struct SessionInfo {
  std::string peer;  ///< the address that was dialled, or that the peer came from
  std::uint64_t peer_incarnation = 0;
  unsigned peer_worker = 0;
  unsigned peer_workers = 0;
  // These four describe the lane that small messages take, and change with a failover.
  std::string local_nid;
  std::string peer_nid;
  std::string driver;
  bool encrypted = false;
  std::string peer_name{};  ///< the peer's `Node::name`
  detail::Extension<10> extension{};
};

struct OutgoingMessage {
  HandlerId handler = 0;
  Bytes payload{};
};

/// What a receive matches a tagged message by. <railyard/tags.hpp> has the receiving side.
using Tag = std::uint64_t;

struct TaggedMessage {
  Tag tag = 0;
  Bytes payload{};
  /// Reaches the receiver in the envelope, and takes no part in matching.
  std::uint64_t data = 0;
  /// Keeps the payload here until a receive takes it, however short it is, so that `on_done` says
  /// that one has.
  bool synchronous = false;
  detail::Reserved<1> reserved{};
};

/// Gets the reply, which is valid while it runs, or the reason why there is none.
using ReplyHandler = Function<void(const Result<Message>&)>;

/// The ordered, exactly-once conversation between two workers. A copyable handle that any thread
/// may use: on the worker's own thread a call acts at once, and from any other it goes over a ring.
///
/// Operations queue until the session is up. One that is down stays down: connect again. The side
/// that connected closes the session when its last handle goes.
class RAILYARD_API Session {
 public:
  Session() = default;
  Session(const Session& other) noexcept;
  Session(Session&& other) noexcept : core_(std::exchange(other.core_, nullptr)) {}
  Session& operator=(const Session& other) noexcept;
  Session& operator=(Session&& other) noexcept;
  ~Session();

  explicit operator bool() const noexcept { return core_ != nullptr; }
  bool operator==(const Session&) const = default;

  /// Copies the payload. Nothing reports on this one message: use `flush`, or the `down` event.
  Status send(HandlerId handler, Bytes payload) const;
  /// Sends a payload that is promised to lie in host memory, given `railyard::on_host`.
  Status send(HandlerId handler, Bytes payload, OnHost promise) const;
  /// Succeeds when the peer's worker has run the handler. It fails with `Errc::unknown_handler` if
  /// there is none, and with `Errc::handler_threw` if that did not return.
  Result<OperationId> send(HandlerId handler, Bytes payload, Options&& options) const;
  /// Sends one message made of several parts, which are copied during the call. It takes no
  /// precondition.
  Result<OperationId> send_gather(HandlerId handler, std::span<const Bytes> parts,
                                  Options&& options = {}) const;
  /// Sends a message whose payload `fill` writes straight into the outgoing frame, during the call.
  /// It takes no precondition.
  Result<OperationId> send_in_place(HandlerId handler, std::size_t size,
                                    const Function<void(MutableBytes)>& fill,
                                    Options&& options = {}) const;
  /// Copies messages from the front and returns how many it took; "try again" if none.
  Result<std::size_t> send_burst(std::span<const OutgoingMessage> messages) const;
  Result<std::size_t> send_burst(std::span<const OutgoingMessage> messages, OnHost promise) const;

  /// Sends a message to the receives of the peer's worker, and copies the payload. While too many
  /// wait for a receive, it says "try again" unless the peer expects this tag.
  Status send_tagged(Tag tag, Bytes payload) const;
  /// Succeeds when the peer's worker has the payload, in a receive's buffer or in one of its own.
  /// A payload longer than `small_message_size` may wait here until a receive takes it. With
  /// `on_done` it is never copied, and may have any size.
  Result<OperationId> send_tagged(const TaggedMessage& message, Options&& options = {}) const;
  /// Gives the peer a number, by which a `TagFilter` can name it even before the session exists.
  /// Sessions with the same number are one source. Only the worker's thread may call this, before
  /// the session has had a tagged message or a receive: in the accept handler, or at `up`.
  Status set_source(std::uint32_t source) const;

  /// Sends a request, and gives the answer to `on_reply`. A request that is longer than
  /// `small_message_size`, or has a `precondition`, is borrowed until then.
  Result<OperationId> call(HandlerId handler, Bytes request, ReplyHandler&& on_reply,
                           CallOptions&& options = {}) const;

  /// Succeeds when all the bytes are visible at the peer, and any notification has been handled.
  Result<OperationId> put(std::span<const Range> ranges, TransferOptions&& options = {}) const;
  Result<OperationId> get(std::span<const Range> ranges, TransferOptions&& options = {}) const;
  Result<OperationId> put(const Range& range, TransferOptions&& options = {}) const {
    return put(std::span(&range, 1), std::move(options));
  }
  Result<OperationId> get(const Range& range, TransferOptions&& options = {}) const {
    return get(std::span(&range, 1), std::move(options));
  }
  /// These move pages of prepared lists, as if each pair were a `Range`.
  Result<OperationId> put(const PagePairs& pages, TransferOptions&& options = {}) const;
  Result<OperationId> get(const PagePairs& pages, TransferOptions&& options = {}) const;

  /// Changes a word at the peer exactly once, whatever rails fail, and gives its old value to
  /// `on_done`. A session's atomics take effect in the order of their calls. Nothing orders one
  /// against a put, get or message that has not ended.
  Result<OperationId> atomic(const Atomic& atomic, AtomicHandler&& on_done = {},
                             CallOptions&& options = {}) const;

  /// Makes a round trip to the peer's worker, which ends after every earlier put, get, atomic and
  /// message. If one of those that have no callback has failed since the last flush, other than by
  /// `cancel`, this fails with the same code.
  Result<OperationId> flush(Options&& options) const;
  /// Ends the operation with `Errc::cancelled`, unless it has ended already.
  void cancel(OperationId operation) const;

  /// The blocking forms wait for room instead of saying "try again", and give
  /// `Errc::would_deadlock` inside a callback. Meanwhile they poll the workers of the calling
  /// thread, and the session's own if it is detached. They end by their deadline even if the
  /// session's worker is not being polled.
  Status send_and_wait(HandlerId handler, Bytes payload, Deadline deadline = no_deadline) const;
  Status send_tagged_and_wait(const TaggedMessage& message, Deadline deadline = no_deadline) const;
  Result<Payload> call_and_wait(HandlerId handler, Bytes request,
                                Deadline deadline = no_deadline) const;
  Status put_and_wait(std::span<const Range> ranges, Deadline deadline = no_deadline) const;
  Status get_and_wait(std::span<const Range> ranges, Deadline deadline = no_deadline) const;
  Status put_and_wait(const Range& range, Deadline deadline = no_deadline) const {
    return put_and_wait(std::span(&range, 1), deadline);
  }
  Status get_and_wait(const Range& range, Deadline deadline = no_deadline) const {
    return get_and_wait(std::span(&range, 1), deadline);
  }
  /// These succeed once the peer has also handled the notification.
  Status put_and_wait(std::span<const Range> ranges, const Notification& notify,
                      Deadline deadline = no_deadline) const;
  Status get_and_wait(std::span<const Range> ranges, const Notification& notify,
                      Deadline deadline = no_deadline) const;
  Status put_and_wait(const Range& range, const Notification& notify,
                      Deadline deadline = no_deadline) const {
    return put_and_wait(std::span(&range, 1), notify, deadline);
  }
  Status get_and_wait(const Range& range, const Notification& notify,
                      Deadline deadline = no_deadline) const {
    return get_and_wait(std::span(&range, 1), notify, deadline);
  }
  Status put_and_wait(const PagePairs& pages, Deadline deadline = no_deadline) const;
  Status get_and_wait(const PagePairs& pages, Deadline deadline = no_deadline) const;
  Status put_and_wait(const PagePairs& pages, const Notification& notify,
                      Deadline deadline = no_deadline) const;
  Status get_and_wait(const PagePairs& pages, const Notification& notify,
                      Deadline deadline = no_deadline) const;
  Result<std::uint64_t> atomic_and_wait(const Atomic& atomic,
                                        Deadline deadline = no_deadline) const;
  Status flush_and_wait(Deadline deadline = no_deadline) const;

  /// Refuses new operations, gives the accepted ones until `deadline` to end, and goes down.
  void close(Deadline deadline) const;
  /// Closes with `peer-timeout` as the limit.
  void close() const;

  /// Gives success, or the reason why the session is down.
  Status status() const;
  /// Describes the peer and the lane in use. It is complete once the session is up.
  [[nodiscard]] SessionInfo info() const;

  /// Only the worker's thread may read the data, which is released after the `down` event.
  void set_user_data(std::shared_ptr<void> data) const;
  [[nodiscard]] void* user_data() const noexcept;

 private:
  friend detail::Access;
  friend std::hash<Session>;
  RAILYARD_LOCAL explicit Session(SessionCore& core) noexcept;

  SessionCore* core_ = nullptr;
};

}  // namespace railyard

template <>
struct std::hash<railyard::Session> {
  std::size_t operator()(const railyard::Session& session) const noexcept {
    return std::hash<const void*>()(session.core_);
  }
};
