// Messages, calls and replies.

#include <memory_resource>

#include "c_api/options.hpp"

namespace railyard::c {
namespace {

/// Runs `use` on a converted list, which lies on the stack unless it is long.
template <class Item, class Convert, class Use>
auto with_converted(std::span<const Item> items, const Convert& convert, const Use& use) {
  std::array<std::byte, 4096> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size(),
                                             std::pmr::new_delete_resource());
  std::pmr::vector<std::invoke_result_t<Convert, const Item&>> converted(&memory);
  converted.reserve(items.size());
  std::ranges::transform(items, std::back_inserter(converted), convert);
  return use(converted);
}

}  // namespace
}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_status ry_send_with(ry_session* session, uint16_t handler, const void* data, size_t size,
                       const ry_options* options, uint64_t* operation) {
  return send_with(options, operation, [&](Options&& converted) {
    return borrow(session)->send(handler, bytes_at(data, size), std::move(converted));
  });
}

ry_status ry_send_gather(ry_session* session, uint16_t handler, const ry_bytes* parts, size_t count,
                         const ry_options* options, uint64_t* operation) {
  return send_with(options, operation, [&](Options&& converted) {
    return with_converted(
        span_of(parts, count), [](const ry_bytes& part) { return bytes_at(part.data, part.size); },
        [&](std::span<const Bytes> all) {
          return borrow(session)->send_gather(handler, all, std::move(converted));
        });
  });
}

ry_status ry_send_in_place(ry_session* session, uint16_t handler, size_t size,
                           void (*fill)(void*, void*, size_t), void* context,
                           const ry_options* options, uint64_t* operation) {
  return send_with(options, operation, [&](Options&& converted) {
    const auto write = [fill_payload = require(fill), context](MutableBytes payload) {
      fill_payload(context, payload.data(), payload.size());
    };
    return borrow(session)->send_in_place(handler, size, write, std::move(converted));
  });
}

ry_status ry_send_burst(ry_session* session, const ry_message* messages, size_t count,
                        uint64_t flags, size_t* taken) {
  const auto convert = [](const ry_message& message) {
    return OutgoingMessage{message.handler, bytes_at(message.data, message.size)};
  };
  return guard_into(taken, [&] {
    if (flags != 0 && flags != RY_ON_HOST) {
      refuse("a burst takes no flag but RY_ON_HOST; clear the others");
    }
    return with_converted(span_of(messages, count), convert,
                          [&](std::span<const OutgoingMessage> burst) {
                            return flags != 0 ? borrow(session)->send_burst(burst, on_host)
                                              : borrow(session)->send_burst(burst);
                          });
  });
}

ry_status ry_call(ry_session* session, uint16_t handler, const void* data, size_t size,
                  const ry_options* options, uint64_t* operation) {
  return guard_into(operation, [&] {
    const GivenOptions given(options, GivenOptions::of_a_send);
    return given.start<ReplyHandler>([&](ReplyHandler on_reply) {
      return borrow(session)->call(handler, bytes_at(data, size), std::move(on_reply),
                                   given.for_call());
    });
  });
}

ry_status ry_flush(ry_session* session, const ry_options* options, uint64_t* operation) {
  return send_with(options, operation, [&](Options&& converted) {
    return borrow(session)->flush(std::move(converted));
  });
}

ry_status ry_send_and_wait(ry_session* session, uint16_t handler, const void* data, size_t size,
                           ry_deadline deadline) {
  return guard([&] {
    return borrow(session)->send_and_wait(handler, bytes_at(data, size), deadline_of(deadline));
  });
}

ry_status ry_call_and_wait(ry_session* session, uint16_t handler, const void* data, size_t size,
                           ry_deadline deadline, ry_payload** reply) {
  return guard_into(reply, [&] {
    return borrow(session)->call_and_wait(handler, bytes_at(data, size), deadline_of(deadline));
  });
}

ry_status ry_flush_and_wait(ry_session* session, ry_deadline deadline) {
  return guard([&] { return borrow(session)->flush_and_wait(deadline_of(deadline)); });
}

ry_status ry_reply(ry_responder* responder, const void* data, size_t size,
                   const ry_options* options, uint64_t* operation) {
  return send_with(options, operation, [&](Options&& converted) {
    return object(responder).reply(bytes_at(data, size), std::move(converted));
  });
}

ry_status ry_fail(ry_responder* responder, uint32_t application_code, const char* text) {
  return guard([&] { return object(responder).fail(application_code, text_or_empty(text)); });
}

bool ry_responder_abandoned(const ry_responder* responder) {
  return guard_or(false, [&] { return object(responder).abandoned(); });
}

void ry_responder_destroy(ry_responder* responder) { delete pointer_to(responder); }

}  // extern "C"
