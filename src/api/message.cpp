// The public `Message`, `Payload` and `Responder`.

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

/// Has `send` submit the reply, and lets go of the session unless that can be tried again.
template <class Send>
Result<OperationId> answer(SessionCore*& session, std::uint64_t call, const Send& send) {
  if (in_forked_child()) [[unlikely]] {
    return forked_child_error();
  }
  if (session == nullptr) [[unlikely]] {
    return fail(Errc::invalid_argument, "the call has been answered already");
  }
  Result<OperationId> sent = send(session->sender());
  if (sent.failed()) [[unlikely]] {
    session->sender().refuse_call(call, sent.error().code());
  }
  if (!sent.try_again()) {
    std::exchange(session, nullptr)->dispatcher().release_responder();
  }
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
      payload_.size(), core.receive_account().charge(sizeof(Block) + payload_.size()));
  if (!copy) {
    return Error(Errc::no_memory);
  }
  copy_bytes(copy->bytes().data(), payload_);
  return Access::make<Payload>(copy.release());
}

Responder& Responder::operator=(Responder&& other) noexcept {
  Responder old(std::move(other));
  std::swap(session_, old.session_);
  std::swap(call_, old.call_);
  return *this;
}

Responder::~Responder() {
  if (session_ != nullptr && !in_forked_child()) {
    session_->sender().refuse_call(call_, Errc::no_reply);
    session_->dispatcher().release_responder();
  }
}

bool Responder::abandoned() const {
  return session_ != nullptr && (in_forked_child() || session_->is_abandoned(call_));
}

Result<OperationId> Responder::reply(Bytes payload, Options&& options) {
  return answer(session_, call_,
                [&](Sender& sender) { return sender.reply(call_, payload, options); });
}

Status Responder::fail(std::uint32_t application_code, std::string_view text) {
  const Bytes words = as_bytes(text.substr(0, longest_failure_text));
  const Function<void(MutableBytes)> fill = [&](MutableBytes payload) {
    store(payload.data(), application_code);
    copy_bytes(payload.data() + sizeof application_code, words);
  };
  const auto sent = answer(session_, call_, [&](Sender& sender) {
    return sender.submit({.type = wire::RecordType::reply,
                          .size = sizeof application_code + words.size(),
                          .fill = &fill,
                          .call = call_,
                          .status = static_cast<std::uint8_t>(Errc::application)});
  });
  return sent ? Status() : sent.error();
}

}  // namespace railyard
