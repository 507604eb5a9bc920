#pragma once

#include "messages/handlers.hpp"
#include "messages/nacks.hpp"
#include "messages/sender.hpp"
#include "messages/tag_inbox.hpp"

namespace railyard {

/// Hands a session's incoming records to their handlers, and sees that the sender hears of each
/// that was not handled.
class Dispatcher : Immovable {
 public:
  /// Handlers are shown `handle`.
  Dispatcher(Stream& stream, Sender& sender, OpenCalls& calls, Handlers& handlers, TagInbox& tags,
             const Session& handle)
      : stream_(stream),
        sender_(sender),
        calls_(calls),
        handlers_(handlers),
        tags_(tags),
        handle_(handle) {}

  /// Runs the handlers of a `messages` frame whose turn it is.
  void deliver(Bytes records, std::uint32_t frame);
  /// Runs the handler of an offered message, which has been fetched into `block`.
  void deliver(const wire::Offer& offer, std::uint32_t frame, Block& block);
  /// The peer withdrew a message that it had offered.
  void on_withdrawn(const wire::Offer& offer, Errc reason);

  [[nodiscard]] TagInbox& tags() const { return tags_; }
  Nacks& nacks() { return nacks_; }
  [[nodiscard]] const Nacks& nacks() const { return nacks_; }

  /// The node is shutting down, so the peer's new calls are refused.
  void refuse_calls() { refuses_calls_ = true; }
  /// The shutdown is closing the session, after which a handler could pass nothing on.
  void refuse_messages() { shutting_down_ = true; }
  /// A call from one of the node's own workers may be part of a call that it has accepted.
  [[nodiscard]] bool refuses_calls() const {
    return refuses_calls_ && stream_.peer_incarnation() != stream_.worker().memory().incarnation;
  }

  /// Any thread: a responder no longer needs its reference to the session. The worker keeps one
  /// spare for the next call, since a locked instruction would wait for the reply's stores.
  void release_responder();
  void clear();

 private:
  void on_message(wire::Record record, const Message& message);
  const std::byte* on_tagged(wire::Record record, const std::byte* place, const std::byte* end);
  const std::byte* on_other(wire::Record record, const std::byte* place, const std::byte* end);
  void on_other(wire::Record record, std::uint64_t call, const Message& message);
  void on_call(HandlerId id, std::uint64_t call, const Message& message);
  bool count_call();
  bool refuses_messages();
  void on_unhandled(wire::Record record, Errc reason);

  Stream& stream_;
  Sender& sender_;
  OpenCalls& calls_;
  Handlers& handlers_;
  TagInbox& tags_;
  const Session& handle_;
  Nacks nacks_{stream_};
  /// The first unwatched message that was not handled, for the next flush to report.
  std::optional<std::pair<HandlerId, Errc>> missed_;
  // The place of the record that is being handled, which its nack would name.
  std::uint32_t frame_ = 0;
  std::uint16_t index_ = 0;
  bool refuses_calls_ = false;
  bool shutting_down_ = false;
  bool refuses_messages_ = false;
  bool has_spare_reference_ = false;
};

}  // namespace railyard
