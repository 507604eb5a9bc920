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
  for (std::uint16_t index = 0; !records.empty() && stream_.is_open(); ++index) {
    const auto record = records.size() >= sizeof(wire::Record) ? load<wire::Record>(records.data())
                                                               : wire::Record{};
    const std::size_t length = record_length(record);
    if (length > records.size()) [[unlikely]] {
      stream_.listener().protocol_error("a message runs past the end of its frame");
      return;
    }
    const auto call =
        wire::has_call_number(record.type) ? load<std::uint64_t>(&records[sizeof record]) : 0;
    const Bytes payload = records.first(length).last(record.size);
    records = records.subspan(std::min(round_up(length, 8), records.size()));
    dispatch(record, {frame, index}, call, Access::make<Message>(handle_, payload, nullptr));
  }
}

void Dispatcher::deliver(const wire::Offer& offer, std::uint32_t frame, Block& block) {
  dispatch(offer.record, {frame, 0}, offer.call,
           Access::make<Message>(handle_, block.bytes(), &block));
}

inline void Dispatcher::dispatch(wire::Record record, Place place, std::uint64_t call,
                                 const Message& message) {
  if (record.type != wire::RecordType::message) {
    on_other(record, place, call, message);
    return;
  }
  stream_.inbound().rx_messages.add();
  const MessageHandler* const handler = handlers_.message(record.handler);
  if (shutting_down_ && refuses_messages()) [[unlikely]] {
    on_unhandled(record, place, Errc::shut_down);
  } else if (handler == nullptr) [[unlikely]] {
    on_unhandled(record, place, Errc::unknown_handler);
  } else if (!stream_.worker().run([&] { (*handler)(message); })) [[unlikely]] {
    on_unhandled(record, place, Errc::handler_threw);
  }
}

[[gnu::noinline]] void Dispatcher::on_other(wire::Record record, Place place, std::uint64_t call,
                                            const Message& message) {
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
      on_unhandled(record, place, Errc::cancelled);
    }
  } else if (record.type == wire::RecordType::cancel) {
    // The caller keeps room for a call until its reply comes, so it gets one now.
    if (calls_.abandon(call)) {
      sender_.send_own(wire::RecordType::reply, call, Errc::cancelled);
    }
  } else if (record.type != wire::RecordType::barrier) {
    stream_.listener().protocol_error("a message is of an unknown type");
  } else if (is_watched(record) && missed_) {
    const auto [handler, reason] = *std::exchange(missed_, std::nullopt);
    nacks_.add({place.frame, place.index, handler, record.type, static_cast<std::uint8_t>(reason)});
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
  } else if (const CallHandler* const handler = handlers_.call(id)) {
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

[[gnu::noinline]] void Dispatcher::on_unhandled(wire::Record record, Place place, Errc reason) {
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
    nacks_.add(
        {place.frame, place.index, record.handler, record.type, static_cast<std::uint8_t>(reason)});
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
