#pragma once

#include <unordered_map>

#include "ib_pmd/connect.hpp"

namespace railyard::ib {

/// Makes RC lanes on InfiniBand without rdma_cm, which needs an IP address on both ports. The two
/// sides exchange their queue pairs' numbers in notes, over discovery. The slow path owns it.
class NoteExchange : Immovable {
 public:
  NoteExchange(std::shared_ptr<LocalEnd> local, pmd::Rail& rail)
      : local_(std::move(local)), rail_(rail), attempts_(std::make_shared<Attempts>()) {}

  /// `node` is the peer's `Route::peer`.
  std::unique_ptr<pmd::Attempt> connect(std::shared_ptr<pmd::Port> port, std::uint64_t node,
                                        const Metadata& peer, Bytes ticket, OnConnection on_done);
  /// Ignores a note that is for another rail.
  void on_note(std::uint64_t node, Bytes bytes);

 private:
  struct Note;
  class NoteAttempt;
  using Attempts = std::unordered_map<std::uint32_t, NoteAttempt*>;  ///< by tag

  Status accept(std::uint64_t node, const Note& request, Bytes ticket);

  std::shared_ptr<LocalEnd> local_;
  pmd::Rail& rail_;
  std::shared_ptr<Attempts> attempts_;
};

}  // namespace railyard::ib
