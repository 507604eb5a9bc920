#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <tl/expected.hpp>

#include <railyard/types.hpp>

namespace railyard {

/// The values travel on the wire: new ones go at the end.
enum class Errc : std::uint8_t {
  try_again = 1,     ///< not now, and nothing was consumed; a session then gets `writable`
  invalid_argument,  ///< the call itself is wrong
  bad_config,        ///< a setting, an address or a command line is wrong
  too_large,
  no_device,
  in_use,
  no_memory,
  system,  ///< the operating system refused; the message says what
  unreachable,
  auth_failed,
  incompatible,  ///< no protocol version, or no net, in common
  peer_limit,
  rejected,  ///< by the peer's accept callback
  peer_lost,
  peer_restarted,
  closed,
  shut_down,
  timed_out,
  cancelled,
  protocol,  ///< the peer's bytes were corrupt or broke the rules
  unknown_handler,
  no_reply,     ///< the callee dropped its responder
  application,  ///< the callee failed the call; see `Error::application_code`
  bad_key,      ///< revoked, deregistered or malformed
  stale_key,    ///< from another node, or from an earlier run of this one
  out_of_range,
  access_denied,
  would_deadlock,  ///< a blocking form was called inside a callback
  mapping_failed,  ///< a NIC could not map the memory, or its device copy it
  handler_threw,   ///< the peer's message handler threw an exception
};

/// What a failed operation did at the peer.
enum class Outcome : std::uint8_t {
  none,           ///< the error is not about an operation
  not_delivered,  ///< it had no effect: safe to repeat
  unknown,        ///< it may have had some or all of its effect
  delivered,      ///< a call or message reached its handler, and failed there
};

RAILYARD_API std::string_view to_string(Errc code);

/// Cheap to copy, and made without allocation unless it is given a detail.
class RAILYARD_API Error {
 public:
  Error(Errc code, Outcome outcome = Outcome::none) noexcept : code_(code), outcome_(outcome) {}
  Error(Errc code, std::string detail, std::uint32_t application_code = 0);

  [[nodiscard]] Errc code() const noexcept { return code_; }
  [[nodiscard]] Outcome outcome() const noexcept { return outcome_; }
  [[nodiscard]] std::uint32_t application_code() const noexcept { return application_code_; }
  /// The cause and the remedy.
  [[nodiscard]] std::string_view detail() const noexcept;
  /// The detail and, for an operation, its outcome.
  [[nodiscard]] std::string message() const;

  [[nodiscard]] Error with(Outcome outcome) const noexcept {
    Error copy = *this;
    copy.outcome_ = outcome;
    return copy;
  }

 private:
  Errc code_;
  Outcome outcome_ = Outcome::none;
  std::uint32_t application_code_ = 0;
  std::shared_ptr<const std::string> detail_;
};

/// Success (true), `try_again()` or `failed()`.
template <class T>
class [[nodiscard]] Result : public tl::expected<T, Error> {
 public:
  using tl::expected<T, Error>::expected;
  Result(Error error) : tl::expected<T, Error>(tl::unexpect, std::move(error)) {}

  [[nodiscard]] bool try_again() const noexcept {
    return !this->has_value() && this->error().code() == Errc::try_again;
  }
  [[nodiscard]] bool failed() const noexcept { return !this->has_value() && !try_again(); }
};

using Status = Result<void>;

}  // namespace railyard
