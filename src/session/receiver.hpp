#pragma once

#include "session/link.hpp"
#include "session/nacks.hpp"
#include "session/parcels.hpp"

namespace railyard {

/// A session's incoming messages, calls and replies. It hands them over in order, and holds frames
/// back, with their credits, while a large message is fetched or the budget is spent.
class Receiver : public ListHook<AwaitsOverdraft> {
 public:
  Receiver(SessionCore& session, Link& link) : session_(session), link_(link) {}

  [[nodiscard]] bool idle() const { return waiting_.empty() && cleared_.empty(); }
  /// Whether only a release of retained payloads, which no event reports, lets it go on.
  [[nodiscard]] bool awaits_budget() const { return !waiting_.empty() && cleared_.empty(); }

  void on_messages(const Arrival& arrival);
  /// Runs the handlers of a `messages` frame whose turn it is.
  void deliver_records(Bytes records);
  void on_offer(const Arrival& arrival);
  void on_withdrawn(const wire::Withdrawn& withdrawn);
  void on_filled(std::uint32_t number);
  /// Where bytes of a pulled message go. Empty, if they do not fit it.
  MutableBytes place_chunk(const wire::Data& where, std::size_t size);
  void on_chunk(const Landing& landing);

  /// Fetches and delivers what it can. True if it stopped only to keep the poll short.
  bool advance();
  void clear();

  /// Whether the peer has yet to learn of a message that was not handled.
  [[nodiscard]] bool has_nacks() const { return !nacks_.idle(); }
  [[nodiscard]] bool has_nacks_to_send() const { return nacks_.has_unsent(); }
  void review_nacks();
  void send_nacks() { nacks_.pump(); }

 private:
  enum class Fetch : std::uint8_t { none, read, ask, pull, withdrawn };

  struct Held : Parcel {
    std::uint32_t number = 0;
    unsigned credits = 0;
    std::optional<wire::Offer> offer;
    Fetch fetch = Fetch::none;
    bool by_put = false;
    BlockPtr body;
    Region region;  ///< of `body`, for that put
    Errc withdrawn_for = Errc::cancelled;
    std::size_t fetched = 0;
    bool has_hole = false;  ///< a tombstone came in place of some bytes
  };

  Held* hold(const Arrival& arrival, Bytes bytes);
  Held* find_pulled(std::uint64_t number);
  void clear_waiting();
  bool make_room(Held& held);
  void note_stall(std::size_t size);
  void end_stall();
  void ask();
  bool send_pull(Held& held);
  std::size_t read(Held& held);
  void deliver(Held& held);
  void deliver_each(Bytes records);
  void dispatch(const wire::Record& record, std::uint16_t index, std::uint64_t call, Bytes payload,
                Block* block);
  void on_unhandled(wire::Record record, std::uint16_t index, Errc reason);
  void note_delivered();

  SessionCore& session_;
  Link& link_;
  Parcels<Held> cleared_;  ///< the budget has let these in
  Parcels<Held> waiting_;
  Nacks nacks_{link_};
  /// The first unwatched message that was not handled, for the next flush to report.
  std::optional<std::pair<HandlerId, Errc>> missed_;
  std::size_t assembling_ = 0;
  unsigned unasked_ = 0;
  bool stalled_ = false;  ///< by the budget
  Deadline warns_at_ = no_deadline;
};

}  // namespace railyard
