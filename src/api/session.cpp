// The public `Session`.

#include "api/blocking.hpp"

namespace railyard {
namespace {

Result<OperationId> submit(SessionCore* core, const SendRequest& request) {
  return usable(core) ? core->sender().submit(request) : no_session();
}

/// It is out of line, to keep `send` short.
[[gnu::noinline]] Status send_slowly(SessionCore* core, HandlerId handler, Bytes payload,
                                     bool promised_host) {
  return usable(core) ? core->sender().send(handler, payload, promised_host) : no_session();
}

Result<OperationId> transfer(SessionCore* core, Transfer::Direction direction,
                             std::span<const Range> ranges, TransferOptions& options) {
  return usable(core) ? core->transfer(direction, ranges, options) : no_session();
}

/// Through a copy of its own, since a function that writes a payload cannot fail.
Result<OperationId> gather_from_devices(const Session& session, HandlerId handler,
                                        std::span<const Bytes> parts, std::size_t size,
                                        Options&& options) {
  // What is too large is refused before it is read.
  Buffer whole(size <= Access::core(session)->stream().peer_max_message_size() ? size : 0);
  for (MutableBytes rest = whole; const Bytes part : whole.empty() ? parts.first(0) : parts) {
    if (const Status copied = copy_memory(rest, part); !copied) {
      return copied.error().with(Outcome::not_delivered);
    }
    rest = rest.subspan(part.size());
  }
  const auto fill = [&whole](MutableBytes payload) { copy_bytes(payload.data(), whole); };
  return session.send_in_place(handler, size, fill, std::move(options));
}

/// The caller of a blocking call cannot help retaining the reply, so no budget counts it.
Result<Payload> take_over(const Message& reply) {
  Result<Payload> payload = reply.retain();
  if (payload) {
    Block::holding(payload->bytes()).charge.refund();
  }
  return payload;
}

Status send_blocking(SessionCore* core, const SendRequest& request) {
  return and_wait<void>(core, request.deadline, [&](const auto& finish, const auto& token) {
    Completion on_done = finish;
    SendRequest watched = request;
    watched.on_done = &on_done;
    watched.token = &token;
    return core->sender().submit(watched);
  });
}

Status transfer_blocking(SessionCore* core, Transfer::Direction direction,
                         std::span<const Range> ranges, Deadline deadline,
                         std::optional<Notification> notify = {}) {
  return and_wait<void>(core, deadline, [&](const auto& finish, const auto& token) {
    TransferOptions options{finish, deadline, notify};
    return core->transfer(direction, ranges, options, token);
  });
}

Status pages_blocking(SessionCore* core, Transfer::Direction direction, const PagePairs& pages,
                      Deadline deadline, std::optional<Notification> notify = {}) {
  return and_wait<void>(core, deadline, [&](const auto& finish, const auto& token) {
    TransferOptions options{finish, deadline, notify};
    return core->ops().submit(direction, pages, options, token);
  });
}

}  // namespace

Session::Session(SessionCore& core) noexcept : core_(&core) { core.add_handle(); }

Session::Session(const Session& other) noexcept : core_(other.core_) {
  if (usable(core_)) {
    core_->add_handle();
  }
}

Session& Session::operator=(const Session& other) noexcept {
  if (this != &other) {
    *this = Session(other);
  }
  return *this;
}

Session& Session::operator=(Session&& other) noexcept {
  // The old one goes last: this handle may be part of what it keeps alive.
  Session old;
  old.core_ = std::exchange(core_, std::exchange(other.core_, nullptr));
  return *this;
}

Session::~Session() {
  if (usable(core_)) {
    core_->drop_handle();
  }
}

[[gnu::flatten]] Status Session::send(HandlerId handler, Bytes payload) const {
  if (core_ != nullptr && core_->sender().send_now(handler, payload, false)) [[likely]] {
    return {};
  }
  return send_slowly(core_, handler, payload, false);
}

[[gnu::flatten]] Status Session::send(HandlerId handler, Bytes payload, OnHost /*promise*/) const {
  if (core_ != nullptr && core_->sender().send_now(handler, payload, true)) [[likely]] {
    return {};
  }
  return send_slowly(core_, handler, payload, true);
}

Result<OperationId> Session::send(HandlerId handler, Bytes payload, Options&& options) const {
  return submit(core_, {.handler = handler,
                        .size = payload.size(),
                        .bytes = payload,
                        .on_done = &options.on_done,
                        .precondition = &options.precondition,
                        .deadline = options.deadline,
                        .on_host = options.on_host});
}

Result<OperationId> Session::send_gather(HandlerId handler, std::span<const Bytes> parts,
                                         Options&& options) const {
  std::size_t size = 0;
  for (const Bytes part : parts) {
    size += part.size();
  }
  if (usable(core_) && !options.on_host &&
      !std::ranges::all_of(parts, [this](Bytes part) { return core_->host().is_on_host(part); })) {
    return gather_from_devices(*this, handler, parts, size, std::move(options));
  }
  const auto fill = [parts](MutableBytes payload) {
    for (const Bytes part : parts) {
      copy_bytes(payload.data(), part);
      payload = payload.subspan(part.size());
    }
  };
  return send_in_place(handler, size, fill, std::move(options));
}

Result<OperationId> Session::send_in_place(HandlerId handler, std::size_t size,
                                           const Function<void(MutableBytes)>& fill,
                                           Options&& options) const {
  if (!fill) {
    return fail(Errc::invalid_argument, "send_in_place needs a function to write the payload");
  }
  return submit(core_, {.handler = handler,
                        .size = size,
                        .fill = &fill,
                        .on_done = &options.on_done,
                        .precondition = &options.precondition,
                        .deadline = options.deadline});
}

Result<std::size_t> Session::send_burst(std::span<const OutgoingMessage> messages) const {
  return usable(core_) ? core_->sender().send_burst(messages, false) : no_session();
}

Result<std::size_t> Session::send_burst(std::span<const OutgoingMessage> messages,
                                        OnHost /*promise*/) const {
  return usable(core_) ? core_->sender().send_burst(messages, true) : no_session();
}

Result<OperationId> Session::call(HandlerId handler, Bytes request, ReplyHandler&& on_reply,
                                  CallOptions&& options) const {
  if (!on_reply) {
    return fail(Errc::invalid_argument, "a call needs a reply handler; otherwise use send");
  }
  return usable(core_) ? core_->sender().call(handler, request, on_reply, options) : no_session();
}

[[gnu::flatten]] Result<OperationId> Session::put(std::span<const Range> ranges,
                                                  TransferOptions&& options) const {
  return transfer(core_, Transfer::Direction::put, ranges, options);
}

[[gnu::flatten]] Result<OperationId> Session::get(std::span<const Range> ranges,
                                                  TransferOptions&& options) const {
  return transfer(core_, Transfer::Direction::get, ranges, options);
}

Result<OperationId> Session::put(const PagePairs& pages, TransferOptions&& options) const {
  return usable(core_) ? core_->ops().submit(Transfer::Direction::put, pages, options, {})
                       : no_session();
}

Result<OperationId> Session::get(const PagePairs& pages, TransferOptions&& options) const {
  return usable(core_) ? core_->ops().submit(Transfer::Direction::get, pages, options, {})
                       : no_session();
}

Result<OperationId> Session::atomic(const Atomic& atomic, AtomicHandler&& on_done,
                                    CallOptions&& options) const {
  return usable(core_) ? Atomics::submit(core_->ops(), atomic, on_done, options) : no_session();
}

Result<OperationId> Session::flush(Options&& options) const {
  return submit(core_, {.type = wire::RecordType::barrier,
                        .on_done = &options.on_done,
                        .precondition = &options.precondition,
                        .deadline = options.deadline});
}

void Session::cancel(OperationId operation) const {
  if (usable(core_) && operation != OperationId::none) {
    core_->ops().cancel(operation);
  }
}

Status Session::send_and_wait(HandlerId handler, Bytes payload, Deadline deadline) const {
  return send_blocking(
      core_, {.handler = handler, .size = payload.size(), .bytes = payload, .deadline = deadline});
}

Result<Payload> Session::call_and_wait(HandlerId handler, Bytes request, Deadline deadline) const {
  return and_wait<Payload>(core_, deadline, [&](const auto& finish, const auto& token) {
    ReplyHandler keep = [finish](const Result<Message>& reply) {
      finish(reply ? take_over(*reply) : reply.error());
    };
    return core_->sender().submit({.type = wire::RecordType::call,
                                   .handler = handler,
                                   .size = request.size(),
                                   .bytes = request,
                                   .on_reply = &keep,
                                   .deadline = deadline,
                                   .token = &token});
  });
}

Status Session::put_and_wait(std::span<const Range> ranges, Deadline deadline) const {
  return transfer_blocking(core_, Transfer::Direction::put, ranges, deadline);
}

Status Session::get_and_wait(std::span<const Range> ranges, Deadline deadline) const {
  return transfer_blocking(core_, Transfer::Direction::get, ranges, deadline);
}

Status Session::put_and_wait(std::span<const Range> ranges, const Notification& notify,
                             Deadline deadline) const {
  return transfer_blocking(core_, Transfer::Direction::put, ranges, deadline, notify);
}

Status Session::get_and_wait(std::span<const Range> ranges, const Notification& notify,
                             Deadline deadline) const {
  return transfer_blocking(core_, Transfer::Direction::get, ranges, deadline, notify);
}

Status Session::put_and_wait(const PagePairs& pages, Deadline deadline) const {
  return pages_blocking(core_, Transfer::Direction::put, pages, deadline);
}

Status Session::get_and_wait(const PagePairs& pages, Deadline deadline) const {
  return pages_blocking(core_, Transfer::Direction::get, pages, deadline);
}

Status Session::put_and_wait(const PagePairs& pages, const Notification& notify,
                             Deadline deadline) const {
  return pages_blocking(core_, Transfer::Direction::put, pages, deadline, notify);
}

Status Session::get_and_wait(const PagePairs& pages, const Notification& notify,
                             Deadline deadline) const {
  return pages_blocking(core_, Transfer::Direction::get, pages, deadline, notify);
}

Result<std::uint64_t> Session::atomic_and_wait(const Atomic& atomic, Deadline deadline) const {
  return and_wait<std::uint64_t>(core_, deadline, [&](const auto& finish, const auto& token) {
    AtomicHandler on_done = finish;
    CallOptions options{deadline};
    return Atomics::submit(core_->ops(), atomic, on_done, options, token);
  });
}

Status Session::flush_and_wait(Deadline deadline) const {
  return send_blocking(core_, {.type = wire::RecordType::barrier, .deadline = deadline});
}

void Session::close(Deadline deadline) const {
  if (usable(core_)) {
    core_->close(deadline);
  }
}

void Session::close() const {
  if (usable(core_)) {
    core_->close(after(core_->host().settings().close_timeout));
  }
}

Status Session::status() const { return usable(core_) ? core_->status() : no_session(); }

SessionInfo Session::info() const { return usable(core_) ? core_->info() : SessionInfo(); }

void Session::set_user_data(std::shared_ptr<void> data) const {
  if (usable(core_)) {
    core_->on_worker([data = std::move(data)](SessionCore& core) { core.set_user_data(data); });
  }
}

void* Session::user_data() const noexcept {
  return core_ != nullptr ? core_->user_data() : nullptr;
}

}  // namespace railyard
