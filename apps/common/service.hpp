#pragma once

// What the services of railyardd have in common. docs/protocol.md gives their wire formats.

#include <cstdint>

#include <railyard/worker.hpp>

#include "base/codec.hpp"
#include "base/errors.hpp"

namespace railyard::apps {

/// The first handler numbers of each service.
inline constexpr HandlerId perf_handlers = 0x10;
inline constexpr HandlerId file_handlers = 0x20;
/// Replies with the request. The programs call it on any node, so it is out of everyone's way.
inline constexpr HandlerId echo_handler = 0xffff;

inline Error malformed(std::string_view what) {
  return fail(Errc::protocol, "the {} is malformed", what);
}

/// A request that starts something begins with flags. One that the server does not know is
/// refused, while bytes after the fields that it knows are ignored: so a later release can add
/// both what must be understood and what need not be.
inline Status check_flags(std::uint32_t flags, std::uint32_t known) {
  if ((flags & ~known) != 0) {
    return fail(Errc::incompatible, "this railyardd lacks the features {:#x}; upgrade it",
                flags & ~known);
  }
  return {};
}

// A reply fails only when its session has, and then nobody is left to tell.

inline void refuse(Responder& responder, const Error& error) {
  (void)responder.fail(static_cast<std::uint32_t>(error.code()), error.detail());
}

/// For small replies.
inline void answer(Responder& responder, const Result<Buffer>& reply) {
  if (reply) {
    (void)responder.reply(*reply);
  } else {
    refuse(responder, reply.error());
  }
}

void serve_echo(const Worker& worker);

/// Gives `unknown_handler` unless the peer has these services. It comes before any call to one,
/// since an application has handlers of its own with the same low numbers.
Result<OperationId> check_daemon(const Session& session, Deadline deadline, Completion on_done);
Status check_daemon_and_wait(const Session& session, Deadline deadline);

/// The error of a call to a service, in the words that its user needs.
inline Error blame(std::string_view peer, const Error& error) {
  if (error.code() == Errc::unknown_handler) {
    return fail(error.code(), "{} is no railyardd; give the address of one", peer);
  }
  return error.code() == Errc::application ? fail(error.code(), "{}: {}", peer, error.detail())
                                           : Error(error.code(), std::string(error.detail()));
}

}  // namespace railyard::apps
