#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <railyard/operation.hpp>

namespace railyard {

struct Block;
class Session;
class SessionCore;

/// A payload kept past its handler. It can be moved to, and destroyed on, any thread. Until then
/// it counts against the worker's `receive-budget`, past which its sender is held back. One that
/// `call_and_wait` returned does not count.
class RAILYARD_API Payload {
 public:
  Payload() = default;
  Payload(Payload&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Payload& operator=(Payload&& other) noexcept;
  Payload(const Payload&) = delete;
  Payload& operator=(const Payload&) = delete;
  ~Payload();

  explicit operator bool() const noexcept { return block_ != nullptr; }
  [[nodiscard]] Bytes bytes() const noexcept;
  [[nodiscard]] std::string_view text() const noexcept { return as_text(bytes()); }

 private:
  friend detail::Access;
  explicit Payload(Block* block) noexcept : block_(block) {}

  Block* block_ = nullptr;
};

/// A message, call, notification or reply, valid while its handler runs.
class RAILYARD_API Message {
 public:
  /// The payload, which is aligned to 8 bytes.
  [[nodiscard]] Bytes payload() const noexcept { return payload_; }
  [[nodiscard]] std::string_view text() const noexcept { return as_text(payload_); }
  /// The sender's session. Copy it to keep it.
  [[nodiscard]] const Session& session() const noexcept { return *session_; }
  /// Keeps the payload; one that was assembled from several frames is not copied.
  [[nodiscard]] Result<Payload> retain() const;

 private:
  friend detail::Access;
  Message(const Session& session, Bytes payload, Block* block) noexcept
      : session_(&session), payload_(payload), block_(block) {}

  const Session* session_;
  Bytes payload_;
  Block* block_;
};

/// The duty to answer one call: at once or later, in any order, from any thread. Dropping it fails
/// the call with `Errc::no_reply`.
class RAILYARD_API Responder {
 public:
  Responder() = default;
  Responder(Responder&& other) noexcept
      : session_(std::exchange(other.session_, nullptr)), call_(other.call_) {}
  Responder& operator=(Responder&& other) noexcept;
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;
  ~Responder();

  /// True until the call is answered.
  explicit operator bool() const noexcept { return session_ != nullptr; }
  /// Whether nobody waits for the reply any more: the call has timed out or been cancelled, or the
  /// session is down. A reply is then dropped, and its `on_done` gets an error.
  [[nodiscard]] bool abandoned() const;

  /// Replies have a reserve of their own, so a queue full of sends does not refuse them. Only a
  /// large reply that must be copied can get "try again", which leaves the responder usable.
  Result<OperationId> reply(Bytes payload = {}, Options&& options = {});
  /// Fails the call with `Errc::application`, this code and this text.
  Status fail(std::uint32_t application_code, std::string_view text);

 private:
  friend detail::Access;
  /// Takes over a reference to the session.
  Responder(SessionCore* session, std::uint64_t call) noexcept : session_(session), call_(call) {}

  SessionCore* session_ = nullptr;
  std::uint64_t call_ = 0;
};

}  // namespace railyard
