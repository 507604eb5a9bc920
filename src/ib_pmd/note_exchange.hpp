#pragma once

#include "ib_pmd/connect.hpp"
#include "ib_pmd/note.hpp"
#include "ib_pmd/scout.hpp"

namespace railyard::ib {

/// Makes RC lanes without rdma_cm. The two sides exchange their queue pairs' numbers in notes, over
/// discovery: first those of two scouts, and once a packet has passed between these, the lane's.
/// The slow path owns it.
class NoteExchange : Immovable {
 public:
  NoteExchange(LocalEnd& local, pmd::Handshakes& handshakes)
      : local_(local), handshakes_(handshakes) {}

  Status add_carrier(pmd::Request& request, const Metadata& peer);
  /// Ignores a note that is for another rail.
  void on_note(std::uint64_t node, Bytes bytes);

 private:
  Status answer_scout(std::uint64_t node, const Note& request, Bytes ticket);
  pmd::MadeLane accept(std::uint64_t node, const Note& request, const pmd::Admission& admission);

  LocalEnd& local_;
  pmd::Handshakes& handshakes_;
  /// The scouts that answer peers', by their rail and tag.
  WaitingList<std::pair<std::uint64_t, std::uint32_t>, Scout> scouts_{
      local_.context.loop, local_.context.connect_timeout};
};

}  // namespace railyard::ib
