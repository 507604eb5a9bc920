#pragma once

#include <vector>

#include "session/link.hpp"
#include "session/op.hpp"

namespace railyard {

/// The length of a record with no padding after it.
constexpr std::size_t record_length(const wire::Record& record) {
  return sizeof record + (wire::has_call_number(record.type) ? sizeof(std::uint64_t) : 0) +
         record.size;
}

/// Writes all of a record but its payload, and returns where that goes.
inline std::byte* write_record_head(std::byte* to, const wire::Record& record, std::uint64_t call) {
  store(to, record);
  if (!wire::has_call_number(record.type)) {
    return to + sizeof record;
  }
  store(to + sizeof record, call);
  return to + sizeof record + sizeof call;
}

/// Writes a record that another will follow, and returns where that goes.
inline std::byte* write_padded_record(std::byte* to, const wire::Record& record, std::uint64_t call,
                                      Bytes payload) {
  std::byte* const end = to + round_up(record_length(record), 8);
  store(end - 8, std::uint64_t{0});  // The padding must not carry older bytes.
  copy_bytes(write_record_head(to, record, call), payload);
  return end;
}

/// A session's outgoing messages, calls and replies, in their one order.
class Sender : Immovable {
 public:
  Sender(SessionCore& session, Link& link) : session_(session), link_(link) {}

  [[nodiscard]] bool has_queue() const { return !queued_.empty() || unfilled_ != 0; }
  [[nodiscard]] bool idle() const {
    return queued_.empty() && sent_.empty() && called_.empty() && endings_.empty() &&
           unfilled_ == 0 && !reserves_half_;
  }

  [[nodiscard]] bool has_calls() const;

  /// How a reply ends whose call has been given up.
  static Error nobody_waits();

  void enqueue(Op& op);
  /// The operation's record has left, in the frame with this number.
  void on_transmitted(Op& op, std::uint32_t number);
  /// Sends what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();

  /// Ends what the peer has now handled.
  void review() {
    if (!sent_.empty()) {
      end_delivered();
    }
  }
  /// False if the peer asked for something that it cannot have been offered.
  [[nodiscard]] bool on_pull(std::uint32_t number, Bytes key);
  /// False if it is about a frame that has not been sent.
  [[nodiscard]] bool on_nack(const wire::Nack& nack);
  /// The peer has said goodbye, and handles nothing that had not reached it by then.
  void on_goodbye();
  /// An operation with no callback has failed, which the next flush reports.
  void note_missed(std::uint64_t serial, const Error& reason);
  /// The operation is ending early.
  void abandon(Op& op);
  void fail_all(const Error& reason);

 private:
  struct Ending {
    std::uint32_t offer;
    std::optional<Errc> error;
  };

  /// Operations that failed with no callback to tell: the first's error, and their serials.
  struct Missed {
    Error error;
    std::uint64_t first;
    std::uint64_t last;
  };

  void send_endings();
  void reserve_for_chunks();
  [[nodiscard]] bool may_go(const Op& op) const;
  void fill(Op& op, const Key& key);
  void on_filled(std::uint32_t offer, OperationId message, const Status& status);
  void end_delivered();
  void on_handled(Op& op);
  void report_missed(Op& flush);
  bool may_touch(Op& op, std::optional<KeyTable::Reader>& guard);
  bool refuse_if_too_large(Op& op);
  std::optional<std::size_t> send_batch();
  bool send_offer(Op& op);
  bool stream();

  SessionCore& session_;
  Link& link_;
  List<Op> queued_;
  List<Op> sent_;  ///< by frame number
  List<Op> called_;
  List<Op, OnOffer> offered_;
  List<Op, OnOffer> streaming_;
  std::vector<Ending> endings_;
  std::optional<Missed> missed_;
  unsigned unfilled_ = 0;  ///< offers `by_put`
  bool reserves_half_ = false;
  /// The latest. They are fewer than the credits that requests always have, which leaves one for
  /// puts.
  std::array<std::uint32_t, wire::base_credits / 2 - 1> offers_by_put_{};
};

}  // namespace railyard
