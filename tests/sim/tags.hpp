#pragma once

#include "sim/ledger.hpp"

namespace railyard::sim {

struct Mix;

/// The applications' tagged messages and receives, and the ledger that judges them.
class TagWorkload : Immovable {
 public:
  TagWorkload(World& world, const Mix& mix) : world_(world), random_(world.random), mix_(mix) {}

  /// Sends a few messages, or posts a few receives, probes or claims.
  void act(Party& party, bool by_worker);
  /// Tries again the messages that were refused.
  void on_writable(Party& party);
  /// Cancels the send whose buffer is being read at this address, if there is one.
  void give_up(const std::byte* source);
  /// Posts a receive for each message that is left, so that sessions can close.
  void receive_the_rest();
  [[nodiscard]] std::size_t longest() const { return longest_; }

  /// Whether an offer of the party's, or a receive that names its session, has yet to end.
  [[nodiscard]] bool awaits_peer(const Party& party) const;
  /// Null if all that can be waited for has happened.
  [[nodiscard]] const char* unfinished() const;
  /// From now on, the workers may fail any receive.
  void expect_stop() { stopping_ = true; }
  /// Once every receive has ended.
  void check_all() const;

 private:
  struct Posting;

  struct Send {
    [[nodiscard]] bool may_expire() const { return deadline != no_deadline || cancelled; }
    [[nodiscard]] bool is_long_copy() const {
      return !watched && content.size() > small_message_size;
    }
    [[nodiscard]] bool precedes(const Send& later) const {
      return accepted && party == later.party && by_worker == later.by_worker && turn < later.turn;
    }

    std::size_t id = 0;
    Party* party = nullptr;
    Tag tag = 0;
    Bytes content{};
    MutableBytes buffer{};
    bool watched = false;
    bool synchronous = false;
    bool by_worker = true;
    std::size_t turn = 0;  ///< among the accepted
    Deadline deadline = no_deadline;
    OperationId handle{};
    bool accepted = false;
    bool waits_for_room = false;
    bool was_refused = false;
    bool cancelled = false;
    bool ended = false;
    std::optional<Error> error{};
    const Posting* taker = nullptr;
  };

  /// A receive, probe or claim.
  struct Posting {
    [[nodiscard]] bool may_expire() const { return deadline != no_deadline || cancelled; }
    [[nodiscard]] bool matches(const Send& send) const {
      return send.party->other->process == process && ((send.tag ^ tag) & mask) == 0 &&
             (from == nullptr || from == send.party->other);
    }

    std::size_t id = 0;
    Receive::Kind kind{};
    Process* process = nullptr;
    Memory* memory = nullptr;
    Tag tag = 0;
    Tag mask = 0;
    Party* from = nullptr;
    bool of_claim = false;  ///< it receives what a claim has taken, and so matches nothing
    Bytes before{};
    MutableBytes buffer{};
    Deadline deadline = no_deadline;
    ReceiveId handle{};
    bool cancelled = false;
    bool ended = false;
    Send* matched = nullptr;
    bool session_was_safe = false;  ///< that message's, when this ended
  };

  std::size_t draw_size();
  Tag draw_tag();
  Deadline draw_deadline();
  void send(Party& party, bool by_worker);
  void submit(Send& send, bool by_worker);
  static void cancel(Send& send);
  void on_sent(Send& send, const Status& status);

  Posting& draft(Receive::Kind kind, const Party& party, std::size_t size);
  void post_one(Party& party);
  void post(Posting& posting);
  [[nodiscard]] bool posts_by_worker(const Process& process);
  void on_ended(Posting& posting, const Status& status, const Envelope& envelope);
  void on_matched(Posting& posting, const Envelope& envelope);
  void on_claimed(const Posting& claim, ClaimedMessage message);
  void check_buffer(const Posting& posting, const Status& status) const;
  void check_error(const Posting& posting, const Error& error);
  void check_order(const Posting& posting) const;
  [[nodiscard]] static bool is_safe(const Party& party);
  [[nodiscard]] bool is_past_limits(const Send& refused) const;

  World& world_;
  Random& random_;
  const Mix& mix_;
  std::deque<Send> sends_;
  std::deque<Posting> postings_;
  std::size_t turns_ = 0;
  std::size_t longest_ = 0;
  bool stopping_ = false;
  /// All of a process's receives come from one thread, so that they have one order.
  std::map<const Process*, bool> posts_by_worker_;
};

}  // namespace railyard::sim
