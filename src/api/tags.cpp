// The public calls for tagged messages, of `Session`, `Worker` and `ClaimedMessage`.

#include "api/blocking.hpp"

namespace railyard {
namespace {

SessionHost& host_of(const Worker& worker) { return *Access::shared<WorkerCore>(worker).host(); }

[[gnu::noinline]] Error wrong_receive(const char* what) {
  return in_forked_child() ? forked_child_error()
                           : Error(Errc::invalid_argument, what).with(Outcome::not_delivered);
}

SendRequest request_for(const TaggedMessage& message) {
  return {.type = message.synchronous ? wire::RecordType::tag_offer : wire::RecordType::tagged,
          .size = message.payload.size(),
          .bytes = message.payload,
          .call = message.tag,
          .data = message.data};
}

/// It is out of line, to keep `send_tagged` short.
[[gnu::noinline]] Result<OperationId> submit_tagged(SessionCore* core, const TaggedMessage& message,
                                                    Options& options) {
  SendRequest request = request_for(message);
  request.on_done = &options.on_done;
  request.precondition = &options.precondition;
  request.deadline = options.deadline;
  request.on_host = options.on_host;
  return usable(core) ? core->sender().submit(request) : no_session();
}

Result<ReceiveId> post_receive(SessionHost& host, const ReceiveRequest& request) {
  const bool has_handler = request.on_claim != nullptr ? static_cast<bool>(*request.on_claim)
                                                       : static_cast<bool>(*request.on_done);
  if (!has_handler || in_forked_child()) [[unlikely]] {
    return wrong_receive("a receive, probe or claim needs a handler");
  }
  if (request.buffer.data() == nullptr && !request.buffer.empty()) [[unlikely]] {
    return wrong_receive("the buffer of a receive has no address");
  }
  return host.receives().submit(request);
}

/// Returns false if the filter is wrong.
bool add_filter(ReceiveRequest& request, const TagFilter& filter, const SessionHost& host) {
  if (filter.from != nullptr) {
    SessionCore* const from = Access::core(*filter.from);
    if (from == nullptr || &from->host() != &host || filter.source) [[unlikely]] {
      return false;
    }
    request.from = &from->tag_inbox();
  }
  request.tag = filter.tag;
  request.mask = filter.mask;
  request.source_number = filter.source;
  return true;
}

Result<ReceiveId> post_receive(SessionHost& host, const TagFilter& filter, ReceiveRequest request) {
  return add_filter(request, filter, host)
             ? post_receive(host, request)
             : wrong_receive(
                   "a filter's `from` must be a session of this worker, with no `source`");
}

ReceiveRequest request_for(MutableBytes buffer, ReceiveHandler& on_done,
                           const ReceiveOptions& options) {
  return {.buffer = buffer,
          .on_done = &on_done,
          .deadline = options.deadline,
          .on_host = options.on_host};
}

/// It is out of line, to keep `receive` short.
[[gnu::noinline]] Result<ReceiveId> submit_receive(SessionHost& host, const TagFilter& filter,
                                                   MutableBytes buffer, ReceiveHandler& on_done,
                                                   const ReceiveOptions& options) {
  return post_receive(host, filter, request_for(buffer, on_done, options));
}

/// Has `start` post a receive or a probe with the request that it is given, and waits for it.
template <class Start>
Result<Envelope> await_envelope(const SessionHost& host, ReceiveRequest request,
                                const Start& start) {
  return and_wait<Envelope>(host, request.deadline, [&](const auto& finish, const auto& token) {
    ReceiveHandler on_done = [finish](const Status& status, const Envelope& envelope) {
      finish(status ? Result<Envelope>(envelope) : status.error());
    };
    ReceiveRequest watched = request;
    watched.on_done = &on_done;
    watched.token = &token;
    return start(watched);
  });
}

/// Posts the receive of a claimed message, which is the receive's from then on.
Result<ReceiveId> post_claimed(const Session& session, ReceiveId& claim, ReceiveRequest request) {
  if (claim == ReceiveId::none) {
    return wrong_receive("the claimed message is empty, or has been received already");
  }
  request.claim = claim;
  Result<ReceiveId> posted = post_receive(Access::core(session)->host(), request);
  claim = posted ? ReceiveId::none : claim;
  return posted;
}

}  // namespace

[[gnu::flatten]] Status Session::send_tagged(Tag tag, Bytes payload) const {
  if (core_ != nullptr && core_->sender().send_now(tag, 0, payload, false)) [[likely]] {
    return {};
  }
  Options none;
  const Result<OperationId> sent = submit_tagged(core_, {tag, payload}, none);
  return sent ? Status() : sent.error();
}

[[gnu::flatten]] Result<OperationId> Session::send_tagged(const TaggedMessage& message,
                                                          Options&& options) const {
  if (core_ != nullptr && !message.synchronous && !options.on_done && !options.precondition &&
      core_->sender().send_now(message.tag, message.data, message.payload, options.on_host)) {
    return OperationId::none;
  }
  return submit_tagged(core_, message, options);
}

Status Session::send_tagged_and_wait(const TaggedMessage& message, Deadline deadline) const {
  if (!usable(core_)) {
    return no_session();
  }
  SessionHost& host = core_->host();
  std::shared_ptr<Region> lent;
  const auto start = [&](const auto& finish, const auto& token) -> Result<OperationId> {
    // A caller that may give up lends the payload itself, since only so can it end the loan.
    if (token && !lent && message.payload.size() > small_message_size) {
      const Result<DevicePlace> place = host.locate(message.payload);
      auto made = place ? lend_payload(host, message.payload, *place) : place.error();
      if (!made) {
        return made.error().with(Outcome::not_delivered);
      }
      lent = std::move(*made);
    }
    Completion on_done = finish;
    SendRequest request = request_for(message);
    request.on_done = &on_done;
    request.deadline = deadline;
    request.token = &token;
    request.lent = &lent;
    return core_->sender().submit(request);
  };
  Status status = and_wait<void>(host, deadline, start);
  if (lent) {
    *lent = {};
  }
  return status;
}

Status Session::set_source(std::uint32_t source) const {
  if (!usable(core_)) {
    return no_session();
  }
  if (!core_->host().owner().is_caller()) {
    return fail(Errc::invalid_argument,
                "only the worker's thread may set a session's source; do it in the accept handler, "
                "or at the event `up`");
  }
  return core_->tag_inbox().set_source(source);
}

[[gnu::flatten]] Result<ReceiveId> Worker::receive(const TagFilter& filter, MutableBytes buffer,
                                                   ReceiveHandler&& on_done,
                                                   const ReceiveOptions& options) const {
  SessionHost& host = host_of(*this);
  if (ReceiveRequest request = request_for(buffer, on_done, options);
      on_done && buffer.data() != nullptr && add_filter(request, filter, host)) [[likely]] {
    if (const Receive* const posted = host.receives().post_now(request)) [[likely]] {
      return posted->id;
    }
  }
  return submit_receive(host, filter, buffer, on_done, options);
}

Result<ReceiveId> Worker::probe(const TagFilter& filter, ReceiveHandler&& on_done,
                                const ReceiveOptions& options) const {
  return post_receive(
      host_of(*this), filter,
      {.kind = Receive::Kind::probe, .on_done = &on_done, .deadline = options.deadline});
}

Result<ReceiveId> Worker::claim(const TagFilter& filter, ClaimHandler&& on_done,
                                const ReceiveOptions& options) const {
  return post_receive(
      host_of(*this), filter,
      {.kind = Receive::Kind::claim, .on_claim = &on_done, .deadline = options.deadline});
}

void Worker::cancel(ReceiveId receive) const {
  if (!in_forked_child() && receive != ReceiveId::none) {
    host_of(*this).receives().cancel(receive);
  }
}

Result<Envelope> Worker::receive_and_wait(const TagFilter& filter, MutableBytes buffer,
                                          Deadline deadline) const {
  SessionHost& host = host_of(*this);
  return await_envelope(host, {.buffer = buffer, .deadline = deadline},
                        [&](const auto& request) { return post_receive(host, filter, request); });
}

Result<Envelope> Worker::probe_and_wait(const TagFilter& filter, Deadline deadline) const {
  SessionHost& host = host_of(*this);
  return await_envelope(host, {.kind = Receive::Kind::probe, .deadline = deadline},
                        [&](const auto& request) { return post_receive(host, filter, request); });
}

Result<ClaimedMessage> Worker::claim_and_wait(const TagFilter& filter, Deadline deadline) const {
  SessionHost& host = host_of(*this);
  return and_wait<ClaimedMessage>(host, deadline, [&](const auto& finish, const auto& token) {
    ClaimHandler on_claim = finish;
    return post_receive(host, filter,
                        {.kind = Receive::Kind::claim,
                         .on_claim = &on_claim,
                         .deadline = deadline,
                         .token = &token});
  });
}

ClaimedMessage& ClaimedMessage::operator=(ClaimedMessage&& other) noexcept {
  ClaimedMessage old(std::move(other));
  std::swap(envelope_, old.envelope_);
  std::swap(claim_, old.claim_);
  return *this;
}

ClaimedMessage::~ClaimedMessage() {
  if (claim_ != ReceiveId::none && !in_forked_child()) {
    Access::core(envelope_.session)->host().receives().discard(claim_);
  }
}

Result<ReceiveId> ClaimedMessage::receive(MutableBytes buffer, ReceiveHandler&& on_done,
                                          const ReceiveOptions& options) {
  return post_claimed(envelope_.session, claim_, request_for(buffer, on_done, options));
}

Result<Envelope> ClaimedMessage::receive_and_wait(MutableBytes buffer, Deadline deadline) {
  if (!envelope_.session) {
    return wrong_receive("the claimed message is empty; get one from Worker::claim");
  }
  return await_envelope(
      Access::core(envelope_.session)->host(), {.buffer = buffer, .deadline = deadline},
      [this](const auto& request) { return post_claimed(envelope_.session, claim_, request); });
}

}  // namespace railyard
