#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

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
  truncated,       ///< a tagged message was longer than the buffer of its receive
};

/// What a failed operation did at the peer.
enum class Outcome : std::uint8_t {
  none,           ///< the error is not about an operation
  not_delivered,  ///< it had no effect: safe to repeat
  unknown,        ///< it may have had some or all of its effect
  delivered,      ///< a call or message reached its handler, and failed there
};

RAILYARD_API std::string_view to_string(Errc code);

namespace detail {
template <class Derived>
class ResultBase;
}

/// Why a call or an operation failed. It is one word, and allocates only if it is given a detail.
class RAILYARD_API Error {
 public:
  Error(Errc code, Outcome outcome = Outcome::none) noexcept : word_(plain(code, outcome)) {}
  Error(Errc code, std::string detail, std::uint32_t application_code = 0);

  Error(const Error& other) noexcept : word_(other.word_) {
    if (has_detail()) [[unlikely]] {
      retain(word_);
    }
  }
  Error(Error&& other) noexcept : word_(other.word_) {
    if (has_detail()) [[unlikely]] {
      other.word_ = plain(Errc::invalid_argument, Outcome::none);
    }
  }
  Error& operator=(Error other) noexcept {
    std::swap(word_, other.word_);
    return *this;
  }
  ~Error() {
    if (has_detail()) [[unlikely]] {
      release(word_);
    }
  }

  [[nodiscard]] Errc code() const noexcept {
    return has_detail() ? code_of(word_) : static_cast<Errc>(word_ >> code_shift);
  }
  [[nodiscard]] Outcome outcome() const noexcept {
    return static_cast<Outcome>((word_ & outcome_mask) >> outcome_shift);
  }
  /// The code that the peer's handler gave to `Responder::fail`, or 0.
  [[nodiscard]] std::uint32_t application_code() const noexcept;
  /// The cause and the remedy.
  [[nodiscard]] std::string_view detail() const noexcept;
  /// The detail and, for an operation, its outcome.
  [[nodiscard]] std::string message() const;

  /// Copies the error with another outcome.
  [[nodiscard]] Error with(Outcome outcome) const noexcept {
    Error copy = *this;
    copy.word_ = (word_ & ~outcome_mask) | static_cast<Word>(outcome) << outcome_shift;
    return copy;
  }

 private:
  template <class Derived>
  friend class detail::ResultBase;
  struct Detail;

  /// Bit 0 says whether there is a detail, and bits 1 and 2 hold the outcome. The rest is the
  /// address of a counted `Detail` if there is one, and otherwise the code. Zero is a success.
  using Word = std::uintptr_t;
  static constexpr Word detail_bit = 1;
  static constexpr Word outcome_mask = 6;
  static constexpr unsigned outcome_shift = 1;
  static constexpr unsigned code_shift = 8;

  static constexpr Word plain(Errc code, Outcome outcome) noexcept {
    return static_cast<Word>(code) << code_shift | static_cast<Word>(outcome) << outcome_shift;
  }
  // These take the word itself, so that an error can stay in a register.
  static void retain(Word word) noexcept;
  static void release(Word word) noexcept;
  [[gnu::pure]] static Errc code_of(Word word) noexcept;

  Error() = default;
  [[nodiscard]] bool has_detail() const noexcept { return (word_ & detail_bit) != 0; }

  Word word_ = 0;
};

}  // namespace railyard
