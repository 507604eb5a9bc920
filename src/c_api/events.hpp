#pragma once

#include "c_api/boundary.hpp"

namespace railyard::c {

/// Converts to any C++ callback or handler, and calls a C function with the event.
struct Callback {
  void operator()(const Status& status) const;
  void operator()(const Result<Message>& reply) const;
  void operator()(const Result<std::uint64_t>& old_value) const;
  void operator()(const Status& status, const Envelope& envelope) const;
  void operator()(Result<ClaimedMessage> claimed) const;
  void operator()(const Message& message) const;
  void operator()(const Message& request, Responder responder) const;
  void operator()(const Session& session, SessionEvent what) const;
  Status operator()(const Session& session, Bytes greeting) const;

  ry_callback function;
  void* context;
};

inline std::uint64_t queue_context(void* context) {
  return reinterpret_cast<std::uintptr_t>(context);
}

}  // namespace railyard::c
