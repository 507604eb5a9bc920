#include "soak/random/messages.hpp"

#include <algorithm>
#include <stdexcept>

#include "soak/protocol.hpp"
#include "soak/random/contents.hpp"

namespace railyard::soak {
namespace {

constexpr HandlerId ordered_handler = 1;
constexpr HandlerId notified_handler = 2;
constexpr HandlerId throwing_handler = 3;
constexpr HandlerId missing_handler = 4;
constexpr std::size_t largest_message = largest_transfer / 2;

/// The front of every message. Its noise follows.
struct Header {
  std::uint32_t sender;
  std::uint32_t serial;
  std::uint32_t size;
  Answer answer;
};

Bytes reply_to(std::uint32_t serial) {
  return noise(~serial, 0, Dice(serial).size(largest_message));
}

Header deliver(const Message& message, std::span<Inbox> inboxes, bool ordered) {
  const Bytes payload = message.payload();
  const auto header = value_in<Header>(payload.first(std::min(payload.size(), sizeof(Header))));
  require(
      header.sender < inboxes.size() && header.size <= largest_message &&
          std::ranges::equal(payload.subspan(sizeof header), noise(header.serial, 0, header.size)),
      "a message arrived cut or changed");
  inboxes[header.sender].take(header.serial, ordered);
  return header;
}

/// With a callback the payload is borrowed, so the reply cannot be told to try again. It can fail
/// only with its call, which the caller judges.
void reply(Responder& responder, Bytes payload) {
  std::ignore = responder.reply(payload, {.on_done = [](const Status&) {}});
}

Errc error_of(HandlerId handler) {
  return handler == throwing_handler ? Errc::handler_threw : Errc::unknown_handler;
}

void check_reply(Bytes payload, std::uint32_t serial) {
  require(std::ranges::equal(payload, reply_to(serial)), "a reply is changed, or another call's");
}

}  // namespace

void Inbox::take(std::uint32_t serial, bool ordered) {
  const std::lock_guard lock(mutex_);
  require(handled_.insert(serial).second, "a message arrived twice");
  require(!ordered || std::exchange(last_ordered_, serial) < serial, "a message was overtaken");
}

bool Inbox::has(std::uint32_t serial) const {
  const std::lock_guard lock(mutex_);
  return handled_.contains(serial);
}

MessageServer::MessageServer(const Worker& worker, std::span<Inbox> inboxes) {
  worker.on_message(ordered_handler, [=](const Message& each) { deliver(each, inboxes, true); });
  worker.on_message(notified_handler, [=](const Message& each) { deliver(each, inboxes, false); });
  worker.on_message(throwing_handler, [=](const Message& each) {
    deliver(each, inboxes, true);
    throw std::runtime_error("as the test asked");
  });
  worker.on_call(ordered_handler, [this, inboxes](const Message& request, Responder responder) {
    const Header header = deliver(request, inboxes, true);
    switch (header.answer) {
      case Answer::at_once:
        reply(responder, reply_to(header.serial));
        break;
      case Answer::later:
        deferred_.emplace_back(std::move(responder), reply_to(header.serial));
        break;
      case Answer::never:
        unanswered_.push_back(std::move(responder));
        break;
      case Answer::failure:
        std::ignore = responder.fail(header.serial, "as the test asked");
        break;
    }
  });
}

void MessageServer::attend_to_calls() {
  // A drain waits for these, and so hangs unless the server learns that their callers have gone.
  std::erase_if(unanswered_, [](const Responder& responder) { return responder.abandoned(); });
  for (; !deferred_.empty(); deferred_.pop_back()) {
    reply(deferred_.back().first, deferred_.back().second);
  }
}

std::vector<std::byte> Sender::next_payload(std::size_t largest, Answer answer) {
  const auto size = static_cast<std::uint32_t>(caller_.dice.size(largest) - 1);
  const Header header{index_, ++serial_, size, answer};
  std::vector<std::byte> payload(sizeof header + size);
  std::ranges::copy(bytes_of(header), payload.begin());
  write_noise(std::span(payload).subspan(sizeof header), serial_);
  return payload;
}

Sender::Outgoing& Sender::begin(SharedOperation operation, Answer answer) {
  auto payload = next_payload(caller_.dice.pick({small_message_size, largest_message}), answer);
  operation->on_end([bytes = MutableBytes(payload)](const Status&) { spoil(bytes); });
  return under_way_.emplace_back(Outgoing{serial_, std::move(operation), std::move(payload)});
}

HandlerId Sender::draw_handler() {
  return caller_.dice.one_in(8) ? caller_.dice.pick({throwing_handler, missing_handler})
                                : ordered_handler;
}

void Sender::send() {
  Outgoing& message = begin(caller_.new_operation("a send"));
  Operation& operation = *message.operation;
  const HandlerId handler = draw_handler();
  message.must_fail = handler != ordered_handler;
  if (message.must_fail) {
    operation.expected_errors.insert(error_of(handler));
  }
  const Session& session = caller_.session;
  const Bytes payload = message.payload;
  if (caller_.dice.one_in(4)) {
    operation.end(session.send_and_wait(handler, payload, operation.deadline));
    return;
  }
  const std::size_t cut = caller_.dice.below(payload.size());
  const std::array parts = {payload.first(cut), payload.subspan(cut)};
  caller_.submit(operation, [&, gathers = caller_.dice.one_in(3)] {
    Options options{completion_of(message.operation), operation.deadline};
    return gathers ? session.send_gather(handler, parts, std::move(options))
                   : session.send(handler, payload, std::move(options));
  });
}

void Sender::send_without_ending() {
  // On a shared session, the failure would go to whichever thread flushes next.
  const HandlerId handler = caller_.own_worker ? draw_handler() : ordered_handler;
  const auto payload = next_payload(caller_.dice.pick({small_message_size, largest_message}));
  Status sent;
  caller_.wait_until([&] { return !(sent = caller_.session.send(handler, payload)).try_again(); });
  if (!sent) {
    require(caller_.stage != Stage::running, "a send was refused: " + sent.error().message());
    undelivered_.push_back(serial_);
  } else if (handler == ordered_handler) {
    unflushed_.push_back(serial_);
  } else {
    errors_for_flush_.insert(error_of(handler));
  }
}

void Sender::call() {
  SharedOperation shared = caller_.new_operation("a call");
  Operation& operation = *shared;
  const Answer answer =
      operation.deadline != no_deadline && caller_.dice.one_in(2)
          ? Answer::never
          : caller_.dice.pick({Answer::at_once, Answer::at_once, Answer::later, Answer::failure});
  Outgoing& request = begin(shared, answer);
  request.must_fail = answer == Answer::never || answer == Answer::failure;
  if (answer == Answer::failure) {
    operation.expected_errors.insert(Errc::application);
  }
  const Session& session = caller_.session;
  if (caller_.dice.one_in(3)) {
    auto reply = session.call_and_wait(ordered_handler, request.payload, operation.deadline);
    operation.end(reply ? Status() : reply.error());
    if (reply) {
      kept_replies_.emplace_back(serial_, std::move(*reply));
    }
    return;
  }
  const auto on_reply = [shared, serial = serial_](const Result<Message>& reply) {
    if (reply) {
      check_reply(reply->payload(), serial);
    }
    shared->end(reply ? Status() : reply.error());
  };
  caller_.submit(operation, [&] {
    return session.call(ordered_handler, request.payload, on_reply, {operation.deadline});
  });
}

void Sender::cancel() {
  if (!under_way_.empty()) {
    caller_.cancel(*under_way_.back().operation);
  }
}

bool Sender::flush() {
  Operation flush("a flush", no_deadline);
  flush.expected_errors = std::exchange(errors_for_flush_, {});
  flush.end(caller_.session.flush_and_wait());
  if (!flush.verdict(caller_.stage)) {
    return false;
  }
  require(flush.expected_errors.empty(), "a flush succeeded after a message that no handler took");
  for (const std::uint32_t serial : std::exchange(unflushed_, {})) {
    require(inbox_.has(serial), "a flush succeeded before an earlier send was handled");
  }
  return true;
}

Notification Sender::notify_after(SharedOperation operation) {
  auto payload = next_payload(small_message_size - sizeof(Header));
  under_way_.push_back({serial_, std::move(operation), std::move(payload)});
  return {notified_handler, under_way_.back().payload};
}

void Sender::collect() {
  std::erase_if(under_way_, [this](const Outgoing& message) {
    if (!message.operation->ended()) {
      return false;
    }
    const Status& status = message.operation->verdict(caller_.stage);
    require(!status || !message.must_fail, "a message succeeded that its handler had not taken");
    require(!status || inbox_.has(message.serial), "a message succeeded before it was handled");
    if (!status && status.error().outcome() == Outcome::not_delivered) {
      undelivered_.push_back(message.serial);
    }
    return true;
  });
}

void Sender::finish() {
  caller_.wait_until([this] {
    collect();
    return under_way_.empty();
  });
}

void Sender::audit() const {
  for (const std::uint32_t serial : undelivered_) {
    require(!inbox_.has(serial), "a message that was \"not delivered\" has been handled");
  }
  for (const auto& [serial, reply] : kept_replies_) {
    check_reply(reply.bytes(), serial);
  }
}

}  // namespace railyard::soak
