#pragma once

#include "messages/dispatcher.hpp"
#include "messages/landings.hpp"
#include "stream/frame_list.hpp"

namespace railyard {

/// What the receivers of one worker share about its `receive-budget`.
struct ReceiveBudget {
  /// The sessions whose next message fits only as the overdraft, in their turn.
  List<Receiver> overdraft_queue;
  /// Rations the log's lines, since a spent budget may hold up thousands of sessions.
  Deadline next_warning{};
  Landings landings;
};

/// Keeps a session's incoming messages in order. It holds frames back, with their credits, while an
/// offered message is fetched or the budget is spent.
class Receiver : public ListHook<> {
 public:
  Receiver(Stream& stream, Dispatcher& dispatcher, ReceiveBudget& budget);

  /// The account that retained payloads are charged to. Any thread may ask.
  [[nodiscard]] Account& account() const { return *account_; }

  [[nodiscard]] bool idle() const { return waiting_.empty() && cleared_.empty(); }
  [[nodiscard]] bool has_work() const { return !idle() || !dispatcher_.nacks().idle(); }
  /// Whether only a release of retained payloads, which no event reports, lets it go on.
  [[nodiscard]] bool awaits_budget() const { return !waiting_.empty() && cleared_.empty(); }

  void on_messages(Bytes records);
  void on_offer(const Arrival& arrival);
  void on_withdrawn(const wire::Withdrawn& withdrawn);
  void on_filled(std::uint32_t number);
  /// Where bytes of a pulled message go.
  MutableBytes place(const DataFrame& chunk);
  void on_chunk(const DataFrame& chunk);

  /// Fetches and delivers what it can. True if it stopped only to keep the poll short.
  bool advance();
  void clear();

 private:
  enum class Fetch : std::uint8_t { none, read, ask, pull, withdrawn };

  struct Held : FrameBuffer {
    std::uint32_t number = 0;
    unsigned credits = 0;
    std::optional<wire::Offer> offer;
    Fetch fetch = Fetch::none;
    bool by_put = false;
    bool by_read = false;
    BlockPtr body;
    std::unique_ptr<Landing> landing;  ///< holds `body`, for that put
    Errc withdrawn_for = Errc::cancelled;
    std::size_t fetched = 0;
    bool has_hole = false;  ///< a tombstone came in place of some bytes
  };

  Held* hold(Bytes bytes, unsigned credits);
  Held* find_pulled(std::uint64_t number);
  void clear_waiting();
  [[nodiscard]] pmd::Lane* driver_for(const Held& held) const;
  bool make_room(Held& held);
  void note_stall(std::size_t size);
  void end_stall();
  void ask();
  bool send_pull(Held& held);
  std::size_t read(Held& held);
  void deliver(Held& held);
  void note_delivered();
  [[nodiscard]] WorkerContext& worker() const { return stream_.worker(); }

  Stream& stream_;
  Dispatcher& dispatcher_;
  const std::shared_ptr<Account> account_;
  FrameList<Held> cleared_;  ///< the budget has let these in
  FrameList<Held> waiting_;
  ReceiveBudget& budget_;
  std::size_t assembling_ = 0;
  unsigned unasked_ = 0;
  bool stalled_ = false;    ///< by the budget
  Deadline fetch_began_{};  ///< when the first of `cleared_` became the first
  Deadline warns_at_ = no_deadline;
};

}  // namespace railyard
