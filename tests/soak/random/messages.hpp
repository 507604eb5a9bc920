#pragma once

// Sends, calls and flushes, and what must be true of them: messages arrive whole, in order and at
// most once; success means handled, and "not delivered" means never handled.

#include <deque>
#include <vector>

#include "soak/random/caller.hpp"

namespace railyard::soak {

/// What a call asks the server to do.
enum class Answer : std::uint32_t { at_once, later, never, failure };  // NOLINT(*-enum-size)

/// What the server has handled of one sender's messages. Any thread may use it.
class Inbox {
 public:
  void take(std::uint32_t serial, bool ordered);
  [[nodiscard]] bool has(std::uint32_t serial) const;

 private:
  mutable std::mutex mutex_;
  std::set<std::uint32_t> handled_;
  std::uint32_t last_ordered_ = 0;
};

/// The handlers of one worker, and the calls that it has not answered.
class MessageServer {
 public:
  /// There is an inbox for each sender.
  MessageServer(const Worker& worker, std::span<Inbox> inboxes);
  /// Runs on the worker's thread, between polls.
  void attend_to_calls();

 private:
  std::deque<std::pair<Responder, Bytes>> deferred_;
  std::vector<Responder> unanswered_;
};

/// One thread's messages.
class Sender {
 public:
  Sender(Caller& caller, std::uint32_t index, const Inbox& inbox)
      : caller_(caller), index_(index), inbox_(inbox) {}

  void send();
  void send_without_ending();
  void call();
  void cancel();
  /// True if it has succeeded.
  bool flush();
  /// A notification that must have been handled if `operation` succeeds.
  Notification notify_after(SharedOperation operation);
  /// Judges those that have ended.
  void collect();
  /// Waits for all to end.
  void finish();
  /// Comes after the server has stopped.
  void audit() const;

 private:
  struct Outgoing {
    std::uint32_t serial;
    SharedOperation operation;
    std::vector<std::byte> payload{};
    bool must_fail = false;
  };

  std::vector<std::byte> next_payload(std::size_t largest, Answer answer = Answer::at_once);
  Outgoing& begin(SharedOperation operation, Answer answer = Answer::at_once);
  HandlerId draw_handler();

  Caller& caller_;
  std::uint32_t index_;
  const Inbox& inbox_;
  std::uint32_t serial_ = 0;
  std::deque<Outgoing> under_way_;
  std::vector<std::uint32_t> unflushed_;
  std::set<Errc> errors_for_flush_;
  std::vector<std::uint32_t> undelivered_;
  std::vector<std::pair<std::uint32_t, Payload>> kept_replies_;
};

}  // namespace railyard::soak
