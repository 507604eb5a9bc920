#pragma once

#include <map>

#include "ib_pmd/connect.hpp"
#include "ib_pmd/note.hpp"
#include "ib_pmd/scout.hpp"

namespace railyard::ib {

/// Makes RC lanes without rdma_cm. The two sides exchange their queue pairs' numbers in notes, over
/// discovery: first those of two scouts, and once a packet has passed between these, the lane's.
/// The slow path owns it.
class NoteExchange : Immovable {
 public:
  /// Connects through rdma_cm, and reports to its argument.
  using ConnectByCm = Function<std::unique_ptr<pmd::Attempt>(OnConnection)>;

  NoteExchange(std::shared_ptr<LocalEnd> local, pmd::Rail& rail)
      : local_(std::move(local)), rail_(rail), attempts_(std::make_shared<Attempts>()) {}

  /// Tries `by_cm` first, unless it is empty, and uses notes if that finds the peer unreachable.
  std::unique_ptr<pmd::Attempt> connect(std::shared_ptr<pmd::Port> port, const pmd::Route& route,
                                        const Metadata& peer, Bytes ticket,
                                        const ConnectByCm& by_cm, OnConnection on_done);
  /// Ignores a note that is for another rail.
  void on_note(std::uint64_t node, Bytes bytes);

 private:
  class NoteAttempt;
  using Attempts = std::map<std::uint32_t, NoteAttempt*>;  ///< by tag
  /// The scout that answers a peer's.
  struct Answering {
    Scout scout;
    Subscription expiry;
  };

  Status answer_scout(std::uint64_t node, const Note& request);
  Status accept(std::uint64_t node, const Note& request, Bytes ticket);

  std::shared_ptr<LocalEnd> local_;
  pmd::Rail& rail_;
  std::shared_ptr<Attempts> attempts_;
  std::map<std::pair<std::uint64_t, std::uint32_t>, Answering> answering_;  ///< by rail and tag
};

}  // namespace railyard::ib
