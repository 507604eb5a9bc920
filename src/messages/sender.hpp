#pragma once

#include "messages/offers.hpp"
#include "messages/open_calls.hpp"
#include "messages/records.hpp"
#include "messages/tag_outbox.hpp"

namespace railyard {

/// A session's outgoing messages, calls and replies, in their one order. Each that fits a frame
/// leaves by `transmit`: at once if nothing is ahead of it, and otherwise from the queue.
class Sender : Immovable {
 public:
  Sender(Operations& ops, OpenCalls& calls) : stream_(ops.stream()), ops_(ops), calls_(calls) {}

  // Any thread may call these.

  /// Sends a short message that is known to be the host's, with no call but the one into the
  /// driver. False if it did nothing, because the window is closed.
  bool send_now(HandlerId handler, Bytes payload, bool promised_host) {
    if (!fits_window({.size = payload.size(), .bytes = payload, .on_host = promised_host},
                     Admission::no_calls)) [[unlikely]] {
      return false;
    }
    const OutgoingMessage message{handler, payload};
    transmit(&message, &message + 1);
    return true;
  }
  /// The same for a tagged message.
  bool send_now(Tag tag, std::uint64_t data, Bytes payload, bool promised_host) {
    const SendRequest request{.type = wire::RecordType::tagged,
                              .size = payload.size(),
                              .bytes = payload,
                              .on_host = promised_host};
    if (!fits_window(request, Admission::no_calls) || tags_.is_paused()) [[unlikely]] {
      return false;
    }
    const Outgoing message{request.record(), tag, payload, nullptr, true, data};
    transmit(&message, &message + 1);
    return true;
  }
  Result<OperationId> submit(const SendRequest& request);
  // These are `submit`, compiled for the commonest requests. Each hands a copy of its request to
  // `submit` if it must, so that its own stays in registers.
  Status send(HandlerId handler, Bytes payload, bool promised_host);
  Result<OperationId> call(HandlerId handler, Bytes request, ReplyHandler& on_reply,
                           CallOptions& options);
  Result<OperationId> reply(std::uint64_t call, Bytes payload, Options& options);
  /// Takes messages from the front, and says how many; or why it took none.
  Result<std::size_t> send_burst(std::span<const OutgoingMessage> messages, bool promised_host);
  /// Fails a call of the peer's for a reason that needs no words.
  void refuse_call(std::uint64_t call, Errc reason);

  // Only the worker may call these.

  [[nodiscard]] bool has_queue() const {
    return !queued_.empty() || offers_.blocks_queue() || ops_.has_waiting();
  }
  [[nodiscard]] bool has_backlog() const { return queued_.front() != queued_.back(); }
  /// Whether `pump` has anything to do.
  [[nodiscard]] bool has_work() const { return !queued_.empty() || !offers_.idle(); }
  /// Tagged offers that wait for their receives do not count.
  [[nodiscard]] bool idle() const { return !has_work() && sent_.empty() && called_.empty(); }
  [[nodiscard]] bool has_calls() const;
  Offers& offers() { return offers_; }
  TagOutbox& tags() { return tags_; }
  [[nodiscard]] const TagOutbox& tags() const { return tags_; }

  /// Queues an operation that has just been admitted.
  void start(Op& op);
  void enqueue(Op& op);
  /// Queues a record with no payload, which no limit on the application holds back, unless the
  /// session is over.
  void send_own(wire::RecordType type, std::uint64_t call, Errc status = {});
  /// Sends what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();

  /// Ends what the peer has now handled.
  void on_delivered() {
    while (!sent_.empty() && stream_.was_delivered(sent_.front()->frame_number)) {
      on_handled(*sent_.front());
    }
  }
  /// Runs a call's reply handler. False if the call had been given up.
  bool on_reply(std::uint64_t call, const Result<Message>& reply);
  /// Returns false if the nack is about a frame that has not been sent.
  [[nodiscard]] bool on_nack(const wire::Nack& nack);
  /// The peer has finished with a tagged offer. `status` is 0 or an `Errc`.
  void on_taken(std::uint64_t operation, std::uint8_t status);
  /// Returns false if the peer was not entitled to say so.
  [[nodiscard]] bool on_tag_pause(bool paused);
  /// The peer has said goodbye, and handles nothing that had not reached it by then.
  void on_goodbye();
  /// Completes an operation that has failed.
  void abandon(Op& op);
  void fail_all(const Error& reason);

 private:
  using Sent = std::optional<OperationId>;

  /// A record and its payload, whatever they come from.
  struct Outgoing {
    wire::Record record;
    std::uint64_t call = 0;
    Bytes payload{};
    const Function<void(MutableBytes)>* fill = nullptr;
    bool may_share = true;  ///< a frame with the records before it
    std::uint64_t data = 0;
    std::uint8_t flags = 0;  ///< for its frame
  };

  // A copy would pass through the stack, which costs calls a fifth of their rate.
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no caller passes a temporary
  static const Outgoing& outgoing(const Outgoing& message) { return message; }
  static Outgoing outgoing(const OutgoingMessage& message) {
    const auto size = static_cast<std::uint32_t>(message.payload.size());
    return {{size, message.handler, wire::RecordType::message, 0},
            0,
            message.payload,
            nullptr,
            message.payload.size() <= small_message_size};
  }
  static Outgoing outgoing(const Op& op) {
    return {op.record,
            op.call,
            op.payload,
            nullptr,
            !op.held_back() && !op.goes_by_put() && !op.token &&
                op.record.type != wire::RecordType::tag_offer,
            op.data};
  }

  /// Sends one frame with the first message and as many more as may share it. Says how many that
  /// is; 0 if there is no room.
  template <class Iterator>
  std::size_t transmit(Iterator first, Iterator last) {
    std::size_t size = record_length(outgoing(*first).record);
    std::size_t count = 1;
    const std::size_t longest = stream_.longest_batch();
    for (Iterator next = first; ++next != last; ++count) {
      const std::size_t longer = round_up(size, 8) + record_length(outgoing(*next).record);
      if (longer > longest || !outgoing(*next).may_share) {
        break;
      }
      size = longer;
    }
    const Stream::Room room = stream_.begin(wire::Kind::messages, size);
    if (!room) {
      return 0;
    }
    std::byte* place = room.body;
    std::uint8_t flags = 0;
    unsigned messages = 0;
    for (std::size_t left = count; left-- != 0; ++first) {
      const Outgoing& message = outgoing(*first);
      std::byte* const end = place + round_up(record_length(message.record), 8);
      if (left != 0) {
        store(end - 8, std::uint64_t{0});  // The padding must not carry older bytes.
      }
      std::byte* const payload =
          write_record_head(place, message.record, message.call, message.data);
      if (message.fill != nullptr) {
        fill_in_place(*message.fill, {payload, message.record.size});
      } else {
        stream_.fill(payload, message.payload);
      }
      place = end;
      flags |= is_watched(message.record) ? wire::flag::ack_now : std::uint8_t{0};
      flags |= message.flags;
      messages += wire::reaches_handler(message.record.type) ? 1 : 0;
    }
    stream_.commit(room, wire::Kind::messages, size, flags, messages);
    return count;
  }

  /// The window is open only while the session is, and no message is queued.
  [[nodiscard]] bool fits_window(const SendRequest& request, Admission least) const {
    const WorkerContext& worker = stream_.worker();
    return worker.owner().may_transmit() && request.size <= short_copy_size &&
           !request.is_held_back() && (request.on_host || worker.is_known_host(request.bytes)) &&
           ops_.admits(least) && stream_.fits_window(record_length(request.record()));
  }
  [[nodiscard]] bool may_go_now(const SendRequest& request) const;
  Sent send_at_once(const SendRequest& request);
  [[nodiscard]] bool may_send_now() const {
    return stream_.worker().owner().may_transmit() && stream_.may_send() && !has_queue();
  }
  [[nodiscard]] bool fits_a_frame(const wire::Record& record) const {
    return record.size <= small_message_size || record_length(record) <= stream_.longest_body();
  }
  Error refuse(std::size_t size, Admission least) const;
  Result<OperationId> submit_later(const SendRequest& request);
  Result<OperationId> submit_tagged(SendRequest request, const DevicePlace& place);
  void fill_in_place(const Function<void(MutableBytes)>& fill, MutableBytes payload);
  std::optional<std::size_t> send_from_queue();
  void offer_if_paused(Op& op) const;
  std::optional<std::size_t> send_tag_offer(Op& op);
  void await_ending(Op& op, std::uint32_t frame, std::size_t index);
  void on_handled(Op& op);

  Stream& stream_;
  Operations& ops_;
  OpenCalls& calls_;
  List<Op> queued_;
  List<Op> sent_;  ///< by frame number
  List<Op> called_;
  Offers offers_{ops_};
  TagOutbox tags_{ops_};
  unsigned abandoned_calls_ = 0;  ///< whose replies have yet to come
};

}  // namespace railyard
