#pragma once

#include "efa_pmd/door.hpp"
#include "slowpath/inbox.hpp"

namespace railyard::efa {

class Link;

/// What a lane's two halves share: the `Lane` on its worker, and the `Link` on the slow path.
/// Either may go first. Any thread may use it.
class Tie final : public pmd::Gate {
 public:
  Tie(std::uint32_t own_token, std::shared_ptr<Mailroom> port_mailroom,
      std::shared_ptr<Door> port_door, std::shared_ptr<Inbox> slow_path, std::weak_ptr<Link> link)
      : token(own_token),
        mailroom(std::move(port_mailroom)),
        door(std::move(port_door)),
        slow_path_(std::move(slow_path)),
        link_(std::move(link)) {}

  void tell_lane(Notice notice) const;
  void tell_link(Function<void(Link&)> task) const;

  /// An rkey serves every peer, and lasts as long as its registration.
  bool withdraw(pmd::GroupMask /*groups*/) override { return false; }
  void fence() override { fence(false); }
  void fence_both_ways() override { fence(true); }

  const std::uint32_t token;
  const std::shared_ptr<Mailroom> mailroom;
  const std::shared_ptr<Door> door;
  Door::Pass pass;
  std::atomic<Deadline> last_use{};

 private:
  void fence(bool both_ways);

  std::shared_ptr<Inbox> slow_path_;
  std::weak_ptr<Link> link_;
};

}  // namespace railyard::efa
