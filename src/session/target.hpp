#pragma once

#include <memory>
#include <vector>

#include "memory/borrower.hpp"
#include "session/link.hpp"
#include "session/parcels.hpp"

namespace railyard {

/// Serves the peer's puts, gets and key look-ups, in order. A request keeps its credits until it
/// has been answered, which bounds the queue. Keys are checked again for each slice that is moved.
class Target : Immovable {
 public:
  Target(SessionCore& session, Link& link) : session_(session), link_(link) {}

  [[nodiscard]] bool idle() const { return jobs_.empty() && recall_groups_ == 0; }

  /// `get`, `put_from` or `look_up`.
  void on_request(const Arrival& arrival);
  /// A `put` frame has landed, or failed to.
  void on_put(const Landing& landing, bool last, unsigned credits);
  void on_recalled();
  /// Answers what credits and room allow. True if it stopped only to keep the poll short.
  bool pump();
  /// The last lane has closed, so the peer can reach nothing any more.
  void on_all_fenced();
  void clear() { jobs_.clear(); }

 private:
  class LaneBorrower;

  struct Job : Parcel {  // `bytes` is what is left of the request's pieces, or the key to look up
    wire::Kind kind = wire::Kind::put;
    std::uint64_t operation = 0;
    std::uint64_t lane = 0;
    unsigned credits = 0;
    bool last = false;
    bool began = false;
    bool resend = false;
    std::optional<Errc> refusal;
    std::size_t offset = 0;  ///< into the first piece
  };

  Job* add(wire::Kind kind, Bytes bytes, unsigned credits);
  std::optional<std::size_t> send_piece(Job& job);
  std::size_t read_pieces(Job& job);
  bool answer(Job& job);
  bool send_grant(const wire::LookUp& question);

  SessionCore& session_;
  Link& link_;
  Parcels<Job> jobs_;

  // One recall is on its way at a time; the next gathers here.
  pmd::GroupMask recall_groups_ = 0;
  std::vector<Confirmation> to_recall_;
  std::optional<std::vector<Confirmation>> recalling_;
};

}  // namespace railyard
