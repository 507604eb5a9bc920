#pragma once

#include "messages/receiver.hpp"
#include "rma/rma.hpp"
#include "session/host.hpp"

namespace railyard {

/// A session's parts, and the routing of frames and operations to them. `SessionCore` adds the
/// lifecycle. The worker owns it.
///
/// Application code runs only from `serve` and from the lanes' calls, never from a part's `pump`.
/// What it asks for there never ends the session before it returns.
class Datapath : public StreamListener, OpRouter {
 public:
  // Any thread may use these as far as their own comments say.

  [[nodiscard]] SessionHost& host() const { return *host_; }
  [[nodiscard]] Stream& stream() { return stream_; }
  [[nodiscard]] Operations& ops() { return ops_; }
  [[nodiscard]] Sender& sender() { return sender_; }
  [[nodiscard]] Dispatcher& dispatcher() { return dispatcher_; }
  [[nodiscard]] TagInbox& tag_inbox() { return tag_inbox_; }
  [[nodiscard]] Account& receive_account() const { return receiver_.account(); }

  /// Any thread: starts a put or get.
  Result<OperationId> transfer(Transfer::Direction direction, std::span<const Range> ranges,
                               TransferOptions& options,
                               const std::shared_ptr<AccessToken>& token = {}) {
    if (ranges.size() == 1 && host_->owner().is_caller() && rma_ && !options.notify &&
        !options.precondition && ops_.admits(Admission::no_calls) &&
        (!options.on_done || ops_.has_room()) &&
        (direction == Transfer::Direction::put
             ? rma_->initiator.copy_now<Transfer::Direction::put>(ranges[0])
             : rma_->initiator.copy_now<Transfer::Direction::get>(ranges[0]))) {
      return options.on_done ? ops_.complete_later(options.on_done) : OperationId::none;
    }
    return ops_.submit(direction, ranges, options, token);
  }
  /// Any thread: whether a reply to this call of the peer's would reach nobody.
  [[nodiscard]] bool is_abandoned(std::uint64_t call) const {
    return !ops_.admits(Admission::replies) || calls_.is_abandoned(call);
  }

  Rma& rma() { return rma_ ? *rma_ : *(rma_ = std::make_unique<Rma>(ops_)); }
  /// Fails the transfers whose local region has been destroyed.
  void fail_lost_transfers();

  void on_messages(Bytes records) final { receiver_.on_messages(records); }
  MutableBytes place(DataFrame& frame, const KeyTable::Reader& keys) final;
  void on_delivered() final { sender_.on_delivered(); }
  bool has_lost_memory(SourceOwner& operation) final {
    return static_cast<Op&>(operation).lost_memory(host_->memory());
  }
  void on_copied(LaneState& lane, std::uint64_t cookie) final;

 protected:
  Datapath(std::shared_ptr<SessionHost> host, bool connector)
      : host_(std::move(host)), stream_(*host_, *this, connector) {}

  /// Gives a frame to its part. False if it is malformed, or no part takes its kind.
  bool route(const Arrival& frame);
  /// Delivers what was held back, and runs callbacks. True if it stopped to keep the poll short.
  bool serve();
  /// Sends what the parts have ready. True if it stopped only to keep the poll short.
  bool pump();
  void announce(SessionEvent event);

  /// Whether a put, get or atomic is under way.
  [[nodiscard]] bool has_transfers() const { return rma_ && rma_->flushes.must_wait(); }
  /// Whether an operation of this side's has yet to end.
  [[nodiscard]] bool has_operations() const {
    return !sender_.idle() || has_offers() || ops_.has_waiting() || has_transfers();
  }
  /// Whether anything that this side has accepted has yet to end.
  [[nodiscard]] bool unfinished() const { return is_busy() || has_offers(); }
  /// Whether a tagged offer or a directed receive waits for the peer's application. That needs no
  /// lane, but must end if the peer dies.
  [[nodiscard]] bool awaits_match() const { return has_offers() || tag_inbox_.awaits_peer(); }
  /// Whether the session could do without lanes.
  [[nodiscard]] bool quiet() const;
  /// Fails every operation, and lets go of all that the peer has sent.
  void clear(const Error& reason);

  const std::shared_ptr<SessionHost> host_;
  Stream stream_;
  Operations ops_{stream_, host_->ops(), *this};
  OpenCalls calls_{host_->counters().deferred_calls};
  Sender sender_{ops_, calls_};
  Session self_;  ///< what handlers are shown, and the worker's reference
  TagInbox tag_inbox_{ops_, sender_, host_->receives(), self_};
  Dispatcher dispatcher_{stream_, sender_, calls_, host_->handlers(), tag_inbox_, self_};
  Receiver receiver_{stream_, dispatcher_, host_->receive_budget()};
  std::unique_ptr<Rma> rma_;

 private:
  void start(Op& op) final;
  void start_message(Op& op) final { sender_.enqueue(op); }
  void resume(Op& op) final { rma_->initiator.resume(op); }
  void abandon(Op& op) final;
  void fence(const Op& op) final { rma_->initiator.fence(op); }
  void kick() final;

  bool on_answer(wire::Kind kind, Decoder& body);
  bool pump_rma();
  [[nodiscard]] bool is_busy() const;
  [[nodiscard]] bool has_offers() const { return !sender_.tags().offers().empty(); }
  [[nodiscard]] bool has_tag_frames() const {
    return tag_inbox_.has_unsent() || sender_.tags().has_unsent();
  }
};

}  // namespace railyard
