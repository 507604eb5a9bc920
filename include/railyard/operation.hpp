#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

namespace railyard {

/// Names an accepted operation, for `Session::cancel`. It is `none` for one that has left at once,
/// and has no callback.
enum class OperationId : std::uint64_t { none = 0 };  // NOLINT(performance-enum-size)

/// Gets an operation's result. It runs exactly once, on the worker, inside `poll()` and never
/// inside the submitting call.
using Completion = Function<void(const Status&)>;

/// Holds an operation back, and its buffers untouched, while it says "try again". The worker asks
/// it in each poll, and a failure fails the operation. `cuda::after_stream` makes one.
using Precondition = Function<Status()>;

/// The type of `on_host`. It has no default constructor, so that `{}` still means `Options`.
struct OnHost {
  explicit constexpr OnHost(std::in_place_t /*unused*/) {}
};
/// Promises that a payload lies in host memory, so that no device provider is asked about it. A
/// device's pointer then crashes the program.
inline constexpr OnHost on_host{std::in_place};

/// The options of a send, a reply or a flush. A call that does not accept the operation leaves them
/// untouched.
///
/// With `on_done`, a payload longer than `small_message_size` is borrowed, and must stay unchanged
/// until `on_done` runs. Without it, every payload is copied during the call.
struct Options {
  Completion on_done{};
  Deadline deadline = no_deadline;
  /// A precondition needs `on_done`, and until that runs the payload is borrowed, whatever its
  /// size. Later messages wait behind it.
  Precondition precondition{};
  /// Promises that the payload lies in host memory, as `railyard::on_host` does.
  bool on_host = false;
  detail::Reserved<2> reserved{};
};

/// The fields mean what they do in `Options`.
struct CallOptions {
  Deadline deadline = no_deadline;
  Precondition precondition{};
  bool on_host = false;
  detail::Reserved<2> reserved{};
};

/// A message that reaches the peer's handler after all the bytes of a put or get have moved.
struct Notification {
  HandlerId handler = 0;
  Bytes payload{};  ///< copied during the call; at most `small_message_size` bytes
};

struct TransferOptions {
  Completion on_done{};
  Deadline deadline = no_deadline;
  std::optional<Notification> notify{};
  Precondition precondition{};
  detail::Reserved<2> reserved{};
};

}  // namespace railyard
