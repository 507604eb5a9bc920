// Tagged messages.

#include "c_api/options.hpp"

namespace railyard::c {
namespace {

TaggedMessage tagged_message_of(const ry_tagged_message* given) {
  const ry_tagged_message message = read_struct(given);
  return {message.tag, bytes_at(message.data, message.size), message.value, message.synchronous};
}

/// Runs `use` on the C++ filter, which points to a session that is borrowed here.
template <class Use>
auto with_filter(const ry_tag_filter* given, const Use& use) {
  const ry_tag_filter filter = read_struct(given);
  auto from = borrow(filter.from);
  return use(TagFilter{filter.tag, ~filter.ignore, filter.from != nullptr ? &*from : nullptr,
                       filter.has_source ? std::optional(filter.source) : std::nullopt});
}

/// Starts a receive, a probe or a claim.
template <class Handler, class Start>
ry_status receive_with(const ry_options* options, std::uint64_t* receive, const Start& start) {
  return guard_into(receive, [&] {
    const GivenOptions given(options, GivenOptions::deadline | GivenOptions::on_host);
    return given.start<Handler>(
        [&](Handler on_done) { return start(std::move(on_done), given.for_receive()); });
  });
}

/// A bad envelope must be refused before a message is taken for it.
template <class Wait>
ry_status wait_for_envelope(const ry_tag_filter* filter, ry_envelope* envelope, const Wait& wait) {
  return guard_into(envelope, [&] {
    if (envelope != nullptr) {
      size_of_struct(envelope);
    }
    return with_filter(filter, wait);
  });
}

}  // namespace

void put(ry_envelope* to, Envelope envelope) {
  const bool has_session = size_of_struct(to) > offsetof(ry_envelope, session);
  write_struct(to,
               {.struct_size = 0,
                .session = has_session ? give<ry_session>(std::move(envelope.session)) : nullptr,
                .tag = envelope.tag,
                .value = envelope.data,
                .size = envelope.size,
                .source = envelope.source.value_or(0),
                .has_source = envelope.source.has_value()});
}

}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_status ry_send_tagged_with(ry_session* session, const ry_tagged_message* message,
                              const ry_options* options, uint64_t* operation) {
  return send_with(options, operation, [&](Options&& converted) {
    return borrow(session)->send_tagged(tagged_message_of(message), std::move(converted));
  });
}

ry_status ry_send_tagged_and_wait(ry_session* session, const ry_tagged_message* message,
                                  ry_deadline deadline) {
  return guard([&] {
    return borrow(session)->send_tagged_and_wait(tagged_message_of(message), deadline_of(deadline));
  });
}

ry_status ry_worker_receive(ry_worker* worker, const ry_tag_filter* filter, void* buffer,
                            size_t size, const ry_options* options, uint64_t* receive) {
  return receive_with<ReceiveHandler>(
      options, receive, [&](ReceiveHandler&& on_done, const ReceiveOptions& converted) {
        return with_filter(filter, [&](const TagFilter& match) {
          return borrow(worker)->receive(match, buffer_at(buffer, size), std::move(on_done),
                                         converted);
        });
      });
}

ry_status ry_worker_probe(ry_worker* worker, const ry_tag_filter* filter, const ry_options* options,
                          uint64_t* receive) {
  return receive_with<ReceiveHandler>(
      options, receive, [&](ReceiveHandler&& on_done, const ReceiveOptions& converted) {
        return with_filter(filter, [&](const TagFilter& match) {
          return borrow(worker)->probe(match, std::move(on_done), converted);
        });
      });
}

ry_status ry_worker_claim(ry_worker* worker, const ry_tag_filter* filter, const ry_options* options,
                          uint64_t* receive) {
  return receive_with<ClaimHandler>(
      options, receive, [&](ClaimHandler&& on_done, const ReceiveOptions& converted) {
        return with_filter(filter, [&](const TagFilter& match) {
          return borrow(worker)->claim(match, std::move(on_done), converted);
        });
      });
}

void ry_worker_cancel_receive(ry_worker* worker, uint64_t receive) {
  guard([&] { borrow(worker)->cancel(ReceiveId{receive}); });
}

ry_status ry_worker_receive_and_wait(ry_worker* worker, const ry_tag_filter* filter, void* buffer,
                                     size_t size, ry_deadline deadline, ry_envelope* envelope) {
  return wait_for_envelope(filter, envelope, [&](const TagFilter& match) {
    return borrow(worker)->receive_and_wait(match, buffer_at(buffer, size), deadline_of(deadline));
  });
}

ry_status ry_worker_probe_and_wait(ry_worker* worker, const ry_tag_filter* filter,
                                   ry_deadline deadline, ry_envelope* envelope) {
  return wait_for_envelope(filter, envelope, [&](const TagFilter& match) {
    return borrow(worker)->probe_and_wait(match, deadline_of(deadline));
  });
}

ry_status ry_worker_claim_and_wait(ry_worker* worker, const ry_tag_filter* filter,
                                   ry_deadline deadline, ry_envelope* envelope, ry_claim** claim) {
  return wait_for_envelope(filter, envelope, [&](const TagFilter& match) {
    return borrow(worker)
        ->claim_and_wait(match, deadline_of(deadline))
        .transform([claim](ClaimedMessage claimed) {
          Envelope described = claimed.envelope();
          if (claim != nullptr) {
            put(claim, std::move(claimed));
          }
          return described;
        });
  });
}

ry_status ry_claim_receive(ry_claim* claim, void* buffer, size_t size, const ry_options* options,
                           uint64_t* receive) {
  return receive_with<ReceiveHandler>(
      options, receive, [&](ReceiveHandler&& on_done, const ReceiveOptions& converted) {
        return object(claim).receive(buffer_at(buffer, size), std::move(on_done), converted);
      });
}

ry_status ry_claim_receive_and_wait(ry_claim* claim, void* buffer, size_t size,
                                    ry_deadline deadline) {
  return guard([&] {
    return object(claim).receive_and_wait(buffer_at(buffer, size), deadline_of(deadline));
  });
}

void ry_claim_destroy(ry_claim* claim) { delete pointer_to(claim); }

}  // extern "C"
