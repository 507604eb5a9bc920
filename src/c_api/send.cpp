// The two sends that take no options. They alone reach below the public API: with the fast path
// inlined here, C pays for no second call.

#include "c_api/boundary.hpp"
#include "session/session_core.hpp"

namespace railyard::c {
namespace {

[[gnu::noinline]] ry_status send_slowly(ry_session* session, HandlerId handler, const void* data,
                                        std::size_t size) {
  return guard([&] { return borrow(session)->send(handler, bytes_at(data, size)); });
}

[[gnu::noinline]] ry_status send_tagged_slowly(ry_session* session, Tag tag, const void* data,
                                               std::size_t size) {
  return guard([&] { return borrow(session)->send_tagged(tag, bytes_at(data, size)); });
}

Sender& sender_of(ry_session* session) { return reinterpret_cast<SessionCore*>(session)->sender(); }

}  // namespace
}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

[[gnu::flatten]] ry_status ry_send(ry_session* session, uint16_t handler, const void* data,
                                   size_t size) try {
  if (session != nullptr && data != nullptr &&
      sender_of(session).send_now(handler, bytes_at(data, size), false)) [[likely]] {
    return RY_OK;
  }
  return send_slowly(session, handler, data, size);
} catch (...) {
  return record_exception();
}

[[gnu::flatten]] ry_status ry_send_tagged(ry_session* session, uint64_t tag, const void* data,
                                          size_t size) try {
  if (session != nullptr && data != nullptr &&
      sender_of(session).send_now(tag, 0, bytes_at(data, size), false)) [[likely]] {
    return RY_OK;
  }
  return send_tagged_slowly(session, tag, data, size);
} catch (...) {
  return record_exception();
}

}  // extern "C"
