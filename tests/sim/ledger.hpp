#pragma once

// The record of all that the applications asked for and saw, which judges it by the promises.

#include <deque>

#include "sim/memory.hpp"

namespace railyard::sim {

struct Operation;

/// The application at one end of a session.
struct Party {
  std::uint32_t number = 0;  ///< of the session
  Process* process = nullptr;
  Memory* memory = nullptr;
  Party* other = nullptr;
  std::uint64_t peer_incarnation = 0;
  Session session{};
  bool down = false;
  bool awaits_writable = false;
  bool draining = false;         ///< its node is shutting down
  bool may_miss_tagged = false;  ///< a flush may report that a receive of the other's timed out
  /// Until this, the session's end is no excuse for a failure. Faults of rails never move it.
  Deadline safe_until = no_deadline;
  /// What it has sent and the other has not seen. The worker's thread has an order of its own.
  std::array<std::deque<Operation*>, 4> in_order{};
  /// The other's words for its atomics, likewise.
  std::array<Tally*, 2> tallies{};
};

struct Operation {
  enum class Kind : std::uint8_t { send, call, reply, flush, put, get, atomic };

  [[nodiscard]] bool is_transfer() const { return kind == Kind::put || kind == Kind::get; }
  [[nodiscard]] bool may_expire() const { return deadline != no_deadline || cancelled; }

  HandlerId id = 0;
  Kind kind{};
  Party* party = nullptr;
  bool by_worker = true;
  bool watched = true;  ///< it has a callback
  Bytes message{};      ///< or notification
  MutableBytes buffer{};
  bool has_handler = true;
  bool reported = false;  ///< by a flush, as not handled
  Deadline deadline = no_deadline;
  OperationId handle{};
  std::uint64_t failovers_before = 0;  ///< on both sides, when it was accepted

  Window* window = nullptr;
  std::vector<std::size_t> pages{};
  std::size_t first_key = 0;
  Bytes content{};  ///< of a put
  bool notifies = false;
  bool key_was_dead = false;
  Region region{};  ///< of `buffer`, if it has one to itself
  bool lost_region = false;

  Operation* partner = nullptr;  ///< a call's reply, or a reply's call
  Responder responder{};
  std::optional<Errc> refusal{};  ///< what the callee did instead of replying

  bool accepted = false;
  bool cancelled = false;
  bool given_up_in_read = false;
  bool delivered = false;
  bool landed = false;
  bool ended = false;
  std::optional<Error> error{};
};

class Ledger : Immovable {
 public:
  explicit Ledger(World& world) : world_(world) {}

  [[nodiscard]] std::size_t room() const { return most_operations - operations_.size(); }
  Operation& add(Operation::Kind kind, Party& party, bool by_worker);
  /// The open operation in whose buffer this lies; null if there is none.
  Operation* lender_of(const std::byte* address);
  Operation& operator[](HandlerId id) { return operations_.at(id); }

  void on_accepted(Operation& op);
  void on_refused(Operation& op, const Error& reason);
  void on_cancel(Operation& op);
  void on_delivered(Operation& op, const Message& message);
  void on_ended(Operation& op, const Status& status);
  void on_reply(Operation& call, const Result<Message>& reply);
  void on_fetched(Operation& atomic, const Result<std::uint64_t>& old);
  void on_down(Party& party);

  /// Null if all that can be waited for has happened.
  const Operation* first_open();

 private:
  void check_order(Operation& op);
  void check_error(const Operation& op, const Error& error);
  void check_punctual(const Operation& op);
  void check_flush(const Operation& flush);
  bool report_unhandled(const Party& party);
  void check_landed(Operation& op);
  void end_transfer(Operation& op);

  World& world_;
  std::deque<Operation> operations_;
  std::size_t first_open_ = 0;
};

}  // namespace railyard::sim

template <>
struct fmt::formatter<railyard::sim::Operation> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const railyard::sim::Operation& op, format_context& context) {
    constexpr std::array kinds = {"send", "call", "reply", "flush", "put", "get", "atomic"};
    return fmt::format_to(context.out(), "{}'s {} {}", op.party->process->name(),
                          kinds.at(static_cast<std::size_t>(op.kind)), op.id);
  }
};
