#pragma once

// Tagged messages, which land in the buffers of receives that the receiver has posted.
// `Session::send_tagged` sends them, and `Worker::receive` takes them. docs/api.md has the rules.

#include <cstdint>
#include <optional>
#include <utility>

#include <railyard/session.hpp>

namespace railyard {

/// Says which messages a receive, probe or claim matches. It is read during the call.
struct TagFilter {
  Tag tag = 0;
  /// The bits in which a message's tag must equal `tag`. With 0, every tag matches.
  Tag mask = ~Tag{0};
  /// The session that the message must come by. With neither this nor `source`, any will do.
  const Session* from = nullptr;
  /// In place of `from`: the number that `Session::set_source` has given, or will give, to it.
  std::optional<std::uint32_t> source{};
};

/// Describes a tagged message.
struct Envelope {
  Session session{};                      ///< that it came by
  std::optional<std::uint32_t> source{};  ///< if `Session::set_source` gave that one
  Tag tag = 0;
  std::uint64_t data = 0;  ///< `TaggedMessage::data`
  std::size_t size = 0;    ///< of the whole payload, even if the buffer was shorter
  detail::Reserved<2> reserved{};
};

/// Names an accepted receive, probe or claim, for `Worker::cancel`.
enum class ReceiveId : std::uint64_t { none = 0 };  // NOLINT(performance-enum-size)

/// Gets the result of a receive or a probe. It runs exactly once, on the worker, inside `poll()`
/// and never inside the submitting call.
///
/// With `Errc::truncated`, the buffer holds the start of a longer message, whose rest is dropped.
/// After any other error, the envelope's session is empty if no message had been matched.
using ReceiveHandler = Function<void(const Status&, const Envelope&)>;

/// The options of a receive, a probe or a claim.
struct ReceiveOptions {
  /// With a deadline that has passed, a probe or claim looks only at what has arrived already.
  Deadline deadline = no_deadline;
  /// Promises that the buffer lies in host memory, as `railyard::on_host` does.
  bool on_host = false;
  detail::Reserved<4> reserved{};
};

/// A message that `Worker::claim` has taken out of matching, so that only its holder can receive
/// it. It can be moved to, and used on, any thread. Dropping it discards the message.
class RAILYARD_API ClaimedMessage {
 public:
  ClaimedMessage() = default;
  ClaimedMessage(ClaimedMessage&& other) noexcept
      : envelope_(std::move(other.envelope_)),
        claim_(std::exchange(other.claim_, ReceiveId::none)) {}
  ClaimedMessage& operator=(ClaimedMessage&& other) noexcept;
  ClaimedMessage(const ClaimedMessage&) = delete;
  ClaimedMessage& operator=(const ClaimedMessage&) = delete;
  ~ClaimedMessage();

  /// True until a receive has been accepted for it.
  explicit operator bool() const noexcept { return claim_ != ReceiveId::none; }
  [[nodiscard]] const Envelope& envelope() const noexcept { return envelope_; }

  /// These are `Worker::receive` and `Worker::receive_and_wait`, for this message.
  Result<ReceiveId> receive(MutableBytes buffer, ReceiveHandler&& on_done,
                            const ReceiveOptions& options = {});
  Result<Envelope> receive_and_wait(MutableBytes buffer, Deadline deadline = no_deadline);

 private:
  friend detail::Access;
  ClaimedMessage(Envelope envelope, ReceiveId claim) noexcept
      : envelope_(std::move(envelope)), claim_(claim) {}

  Envelope envelope_;
  ReceiveId claim_ = ReceiveId::none;
};

/// Gets the result of a claim, under the rules of a `ReceiveHandler`.
using ClaimHandler = Function<void(Result<ClaimedMessage>)>;

}  // namespace railyard
