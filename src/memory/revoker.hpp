#pragma once

#include <list>
#include <memory>
#include <vector>

#include "memory/borrower.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard {

/// The wait for peers to stop using a key. It ends when it is destroyed, however that comes about:
/// whoever has not confirmed by then is fenced, and `on_done` runs.
class Revocation : Immovable {
 public:
  explicit Revocation(Function<void()> on_done) : on_done_(std::move(on_done)) {}
  ~Revocation();

  void recall_from(const std::shared_ptr<Borrower>& borrower, pmd::GroupMask groups);
  [[nodiscard]] bool confirmed() const;

 private:
  struct Debtor {
    std::shared_ptr<pmd::Gate> gate;
    Confirmation confirmation;
  };

  std::vector<Debtor> debtors_;
  Function<void()> on_done_;
};

/// Keeps revocations until they are confirmed or their time is up. The slow path owns it.
class Revoker : Immovable {
 public:
  Revoker(EventLoop& loop, Duration patience) : loop_(loop), patience_(patience) {}

  void add(std::unique_ptr<Revocation> revocation);

 private:
  struct Pending {
    std::unique_ptr<Revocation> revocation;
    Deadline give_up;
  };

  void review();

  EventLoop& loop_;
  Duration patience_;
  std::list<Pending> pending_;
  Subscription timer_;
};

}  // namespace railyard
