#include "messages/dispatcher.hpp"

#include <bit>

#include "base/access.hpp"
#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace railyard {
namespace {

[[gnu::noinline]] Error error_of_reply(std::uint8_t status, Bytes payload) {
  const Errc code = errc_from_wire(status);
  if (code == Errc::shut_down) {
    return peer_is_draining();
  }
  if (code != Errc::application) {
    return {code, code == Errc::unknown_handler ? Outcome::not_delivered : Outcome::delivered};
  }
  Decoder decoder(payload);
  const auto number = decoder.get<std::uint32_t>();
  const std::string_view text = as_text(decoder.rest()).substr(0, longest_failure_text);
  return Error(code, printable(text), number).with(Outcome::delivered);
}

}  // namespace

void Dispatcher::deliver(Bytes records, std::uint32_t frame) {
  const std::byte* next = records.data();
  const std::byte* const end = next + records.size();
  frame_ = frame;
  index_ = 0;
  for (;;) {
    const std::ptrdiff_t left = end - next - static_cast<std::ptrdiff_t>(sizeof(wire::Record));
    const auto word = left >= 0 ? load<std::uint64_t>(next) : 0;
    const auto record = std::bit_cast<wire::Record>(word);
    if (record.type == wire::RecordType::message && record.size <= left) [[likely]] {
      const Bytes payload(next + sizeof record, record.size);
      next += sizeof record + round_up(record.size, 8);
      on_message(record, Access::make<Message>(handle_, payload, nullptr));
    } else if (record.type == wire::RecordType::tagged ||
               record.type == wire::RecordType::tag_offer) {
      next = on_tagged(record, next, end);
    } else {
      next = on_other(record, next, end);
    }
    if (next >= end || !stream_.is_open()) {
      return;
    }
    ++index_;
  }
}

void Dispatcher::deliver(const wire::Offer& offer, std::uint32_t frame, Block& block) {
  const auto message = Access::make<Message>(handle_, block.bytes(), &block);
  frame_ = frame;
  index_ = 0;
  if (offer.record.type == wire::RecordType::message) {
    on_message(offer.record, message);
  } else {
    on_other(offer.record, offer.call, message);
  }
}

inline void Dispatcher::on_message(wire::Record record, const Message& message) {
  stream_.inbound().rx_messages.add();
  const auto* const handler = handlers_.message(record.handler);
  if (shutting_down_ && refuses_messages()) [[unlikely]] {
    on_unhandled(record, Errc::shut_down);
  } else if (handler == nullptr) [[unlikely]] {
    on_unhandled(record, Errc::unknown_handler);
  } else if (!stream_.worker().run([&] { (*handler)(message); })) [[unlikely]] {
    on_unhandled(record, Errc::handler_threw);
  }
}

// These two take the record at `place`, which may not fit before `end`, and say where the next
// begins.

[[gnu::noinline, gnu::flatten]] const std::byte* Dispatcher::on_tagged(wire::Record record,
                                                                       const std::byte* place,
                                                                       const std::byte* end) {
  constexpr std::size_t head = record_length({0, 0, wire::RecordType::tagged, 0});
  if (head + record.size > static_cast<std::size_t>(end - place)) [[unlikely]] {
    stream_.listener().protocol_error("a message runs past the end of its frame");
    return end;
  }
  const auto tag = load<Tag>(place + sizeof record);
  const auto data = load<std::uint64_t>(place + sizeof record + sizeof tag);
  stream_.inbound().rx_messages.add();
  if (shutting_down_ && refuses_messages()) [[unlikely]] {
    on_unhandled(record, Errc::shut_down);
  } else if (record.type == wire::RecordType::tagged) {
    tags_.on_message(tag, data, {place + head, record.size});
  } else {
    tags_.on_offer(tag, data, {place + head, record.size});
  }
  return place + head + round_up(record.size, 8);
}

[[gnu::noinline, gnu::flatten]] const std::byte* Dispatcher::on_other(wire::Record record,
                                                                      const std::byte* place,
                                                                      const std::byte* end) {
  stream_.schedule();
  const std::size_t length = record_length(record);
  if (length > static_cast<std::size_t>(end - place)) [[unlikely]] {
    stream_.listener().protocol_error("a message runs past the end of its frame");
    return end;
  }
  on_other(
      record, wire::has_call_number(record.type) ? load<std::uint64_t>(place + sizeof record) : 0,
      Access::make<Message>(handle_, Bytes(place + length - record.size, record.size), nullptr));
  return place + round_up(length, 8);
}

void Dispatcher::on_other(wire::Record record, std::uint64_t call, const Message& message) {
  if (record.type == wire::RecordType::call) {
    stream_.inbound().rx_messages.add();
    on_call(record.handler, call, message);
  } else if (record.type == wire::RecordType::reply) {
    stream_.inbound().rx_messages.add();
    const bool failed = record.status != 0 && !is_watched(record);
    const bool awaited =
        failed ? sender_.on_reply(call, error_of_reply(record.status, message.payload()))
               : sender_.on_reply(call, message);
    if (!awaited && is_watched(record)) {
      on_unhandled(record, Errc::cancelled);
    }
  } else if (record.type == wire::RecordType::cancel) {
    // The caller keeps room for a call until its reply comes, so it gets one now.
    if (calls_.abandon(call)) {
      sender_.send_own(wire::RecordType::reply, call, Errc::cancelled);
    }
  } else if (record.type == wire::RecordType::tag_taken) {
    sender_.on_taken(call, record.status);
  } else if (record.type == wire::RecordType::tag_withdrawn) {
    tags_.on_withdrawn(call);
  } else if (record.type != wire::RecordType::barrier) {
    stream_.listener().protocol_error("a message is of an unknown type");
  } else if (is_watched(record) && missed_) {
    const auto [handler, reason] = *std::exchange(missed_, std::nullopt);
    nacks_.add({frame_, index_, handler, record.type, static_cast<std::uint8_t>(reason)});
  }
}

bool Dispatcher::count_call() {
  const bool allowed = calls_.on_call();
  if (!allowed) [[unlikely]] {
    stream_.listener().protocol_error("too many calls are open");
  }
  return allowed;
}

inline void Dispatcher::on_call(HandlerId id, std::uint64_t call, const Message& message) {
  if (!count_call()) {
    return;
  }
  calls_.begin_handler(call);
  if (refuses_calls()) [[unlikely]] {
    sender_.refuse_call(call, Errc::shut_down);
  } else if (const auto* const handler = handlers_.call(id)) {
    if (!std::exchange(has_spare_reference_, false)) {
      stream_.listener().add_reference();
    }
    stream_.worker().run(
        [&] { (*handler)(message, Access::make<Responder>(Access::core(handle_), call)); });
  } else {
    stream_.inbound().unhandled_messages.add();
    sender_.refuse_call(call, Errc::unknown_handler);
  }
  calls_.end_handler();
}

void Dispatcher::release_responder() {
  if (!stream_.worker().owner().is_caller() || !stream_.is_open() ||
      std::exchange(has_spare_reference_, true)) {
    stream_.listener().drop_reference();
  }
}

void Dispatcher::on_withdrawn(const wire::Offer& offer, Errc reason) {
  if (offer.record.type == wire::RecordType::reply) {
    sender_.on_reply(offer.call, Error(reason == Errc::mapping_failed ? reason : Errc::no_reply,
                                       Outcome::delivered));
  } else if (offer.record.type == wire::RecordType::call && count_call()) {
    sender_.send_own(wire::RecordType::reply, offer.call, Errc::cancelled);
  }
}

/// Messages are still taken while they may be part of the answer to a call of our own.
[[gnu::noinline]] bool Dispatcher::refuses_messages() {
  refuses_messages_ = refuses_messages_ || (refuses_calls() && !sender_.has_calls());
  return refuses_messages_;
}

[[gnu::noinline]] void Dispatcher::on_unhandled(wire::Record record, Errc reason) {
  stream_.schedule();
  if (reason == Errc::unknown_handler) {
    stream_.inbound().unhandled_messages.add();
    if (const std::uint64_t count = handlers_.count_miss(); std::has_single_bit(count)) {
      log(LogLevel::warning,
          "dropped a message from {} for handler {}, which worker {} lacks ({} so far); set it "
          "with on_message",
          stream_.listener().info().peer, record.handler, stream_.worker().index(), count);
    }
  }
  if (is_watched(record)) {
    nacks_.add({frame_, index_, record.handler, record.type, static_cast<std::uint8_t>(reason)});
  } else if (!missed_) {
    missed_.emplace(record.handler, reason);
  }
}

void Dispatcher::clear() {
  nacks_.clear();
  calls_.clear();
  if (std::exchange(has_spare_reference_, false)) {
    stream_.listener().drop_reference();
  }
}

}  // namespace railyard
