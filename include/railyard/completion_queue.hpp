#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include <railyard/worker.hpp>

namespace railyard {

class QueueCore;

/// An alternative to callbacks. The queue supplies them, each call of one becomes an entry, and any
/// thread takes the entries in batches, in the order of those calls:
///
///     worker.on_message(id, queue.handler(context));
///     session.put(range, {.on_done = queue.reserve(context).value()});
///     const std::size_t count = queue.take(entries);
///
/// A queue may serve several workers and nodes. It is a copyable handle that any thread may use.
/// When the last handle goes, so do the entries; later endings are dropped, and later messages and
/// calls fail at their senders.
///
/// It loses nothing, and pushes back instead. An ending has its place reserved beforehand. Payloads
/// count against their worker's `receive-budget`, past which the sender is held back. A worker
/// rejects new sessions while it has an event that came when `capacity` others were waiting.
class RAILYARD_API CompletionQueue {
 public:
  /// The arguments of one callback, to keep. Fields that its kind does not name are empty.
  struct Entry {
    enum class Kind : std::uint8_t {
      done,     ///< a send, reply, put, get, flush, timer or revocation has ended
      reply,    ///< a call has ended: `session` and `payload`, if it succeeded
      atomic,   ///< an atomic has ended: `value`, if it succeeded
      receive,  ///< a receive or probe has ended: `session`, `source`, `tag`, `value` and `size`
      claim,    ///< a claim has ended: the same and `claimed`, if it succeeded
      message,  ///< a message or notification has come: `session` and `payload`
      call,     ///< a call has come: `session`, `payload` and `responder`
      session,  ///< `session` has had `event`
    };

    Kind kind = Kind::done;
    SessionEvent event = SessionEvent::up;
    std::uint64_t context = 0;  ///< as it was given to `reserve` or `handler`
    Status status{};            ///< how the operation ended, or why the session is down
    Session session{};
    Payload payload{};
    Responder responder{};
    std::uint64_t value = 0;  ///< an atomic's old value, or a tagged message's `data`
    std::uint64_t tag = 0;
    std::size_t size = 0;  ///< of the whole tagged message
    std::optional<std::uint32_t> source{};
    ClaimedMessage claimed{};
    detail::Reserved<2> reserved{};
  };

  /// A place in the queue for one ending. It converts to the callback of any operation. Dropping it
  /// uncalled, as when the operation is refused, frees the place and makes no entry.
  class RAILYARD_API Slot {
   public:
    Slot(Slot&& other) noexcept
        : core_(std::exchange(other.core_, nullptr)), context_(other.context_) {}
    Slot& operator=(Slot&& other) noexcept;
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;
    ~Slot();

    /// Adds an entry of your own, with the slot's context: to wake the thread that waits, say. Only
    /// the first call of a slot does anything.
    void fill(Entry entry);

    void operator()(const Status& status);
    void operator()(const Result<Message>& reply);
    void operator()(const Result<std::uint64_t>& old_value);
    void operator()(const Status& status, const Envelope& envelope);
    void operator()(Result<ClaimedMessage> claimed);

   private:
    friend detail::Access;
    Slot(QueueCore* core, std::uint64_t context) noexcept : core_(core), context_(context) {}

    QueueCore* core_;
    std::uint64_t context_;
  };

  /// Converts to a handler for `Worker::on_message`, `on_call` or `on_session`. A message counts as
  /// handled once it is in the queue.
  class RAILYARD_API Handler {
   public:
    void operator()(const Message& message) const;
    void operator()(const Message& request, Responder responder) const;
    void operator()(const Session& session, SessionEvent event) const;

   private:
    friend detail::Access;
    explicit Handler(detail::Reference core) noexcept : core_(std::move(core)) {}

    detail::Reference core_;
  };

  static constexpr std::size_t default_capacity = 65536;

  /// `capacity` is how many endings may be reserved and not yet taken. The queue's memory grows to
  /// its greatest use, and from then on it allocates nothing.
  static Result<CompletionQueue> create(std::size_t capacity = default_capacity);

  /// Says "try again" while `capacity` places are in use: take some entries first.
  [[nodiscard]] Result<Slot> reserve(std::uint64_t context) const;
  [[nodiscard]] Handler handler(std::uint64_t context) const;

  /// Moves the oldest entries to the front of `entries`, over what was there, and says how many. It
  /// neither waits nor polls.
  [[nodiscard]] std::size_t take(std::span<Entry> entries) const;
  /// Waits until there is an entry, which another thread may yet take first, or else gives
  /// `Errc::timed_out`. It polls the workers that the calling thread has attached meanwhile, and
  /// gives `Errc::would_deadlock` inside a callback.
  Status wait(Deadline deadline = no_deadline) const;
  /// A descriptor that is readable exactly while there are entries. Do not read or close it. Until
  /// the first call, the queue spends no system calls on it.
  [[nodiscard]] int fd() const;

 private:
  friend detail::Access;
  explicit CompletionQueue(detail::Reference core) noexcept : core_(std::move(core)) {}

  detail::Reference core_;
};

}  // namespace railyard
