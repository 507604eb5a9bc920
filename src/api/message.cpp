// The public `Message`, `Payload` and `Responder`.

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

/// Lets go of the session unless the reply can be tried again.
Result<OperationId> answer(SessionCore*& session, const Draft& draft) {
  if (in_forked_child()) {
    return forked_child_error();
  }
  if (session == nullptr) {
    return fail(Errc::invalid_argument, "the call has been answered already");
  }
  auto sent = session->submit(draft);
  if (sent.try_again()) {
    return sent.error();
  }
  if (!sent) {
    session->refuse_call(draft.call, sent.error().code());
  }
  std::exchange(session, nullptr)->drop_reference();
  return sent;
}

}  // namespace

Payload& Payload::operator=(Payload&& other) noexcept {
  const Payload old(std::exchange(block_, std::exchange(other.block_, nullptr)));
  return *this;
}

Payload::~Payload() { const BlockPtr old(in_forked_child() ? nullptr : block_); }

Bytes Payload::bytes() const noexcept { return block_ != nullptr ? block_->bytes() : Bytes(); }

Result<Payload> Message::retain() const {
  if (block_ != nullptr) {
    ++block_->references;
    return Access::make<Payload>(block_);
  }
  const SessionCore& core = *Access::core(*session_);
  BlockPtr copy = core.host().blocks()->take(
      payload_.size(), core.receive_account()->charge(sizeof(Block) + payload_.size()));
  if (!copy) {
    return Error(Errc::no_memory);
  }
  copy_bytes(copy->bytes().data(), payload_);
  return Access::make<Payload>(copy.release());
}

Responder::Responder(SessionCore& session, std::uint64_t call) noexcept
    : session_(&session), call_(call) {
  session.add_reference();
}

Responder& Responder::operator=(Responder&& other) noexcept {
  Responder old(std::move(other));
  std::swap(session_, old.session_);
  std::swap(call_, old.call_);
  return *this;
}

Responder::~Responder() {
  if (session_ != nullptr && !in_forked_child()) {
    session_->refuse_call(call_, Errc::no_reply);
    session_->drop_reference();
  }
}

bool Responder::abandoned() const {
  return session_ != nullptr && (in_forked_child() || session_->is_abandoned(call_));
}

Result<OperationId> Responder::reply(Bytes payload, Options&& options) {
  return answer(session_, {.type = wire::RecordType::reply,
                           .size = payload.size(),
                           .bytes = payload,
                           .on_done = &options.on_done,
                           .precondition = &options.precondition,
                           .deadline = options.deadline,
                           .call = call_,
                           .on_host = options.on_host});
}

Status Responder::fail(std::uint32_t application_code, std::string_view text) {
  const Bytes words = as_bytes(text.substr(0, longest_failure_text));
  const Function<void(MutableBytes)> fill = [&](MutableBytes payload) {
    store(payload.data(), application_code);
    copy_bytes(payload.data() + sizeof application_code, words);
  };
  const auto sent = answer(session_, {.type = wire::RecordType::reply,
                                      .size = sizeof application_code + words.size(),
                                      .fill = &fill,
                                      .call = call_,
                                      .status = static_cast<std::uint8_t>(Errc::application)});
  return sent ? Status() : sent.error();
}

}  // namespace railyard
