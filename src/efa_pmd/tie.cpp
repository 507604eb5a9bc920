#include "efa_pmd/tie.hpp"

#include "efa_pmd/link.hpp"

namespace railyard::efa {

void Tie::tell_lane(Notice notice) const {
  notice.token = token;
  mailroom->post(std::move(notice));
}

void Tie::tell_link(Function<void(Link&)> task) const {
  slow_path_->post([link = link_, task = std::move(task)] {
    if (const auto live = link.lock()) {
      task(*live);
    }
  });
}

void Tie::fence(bool both_ways) {
  door->fence(pass, both_ways);
  tell_lane(
      {.kind = Notice::Kind::ended,
       .reason = Error(Errc::closed,
                       "the lane was fenced, to take back memory that the peer could reach")});
  // Not through the lane, whose worker may not be polled.
  tell_link([](Link& link) { link.say_farewell({}); });
}

}  // namespace railyard::efa
