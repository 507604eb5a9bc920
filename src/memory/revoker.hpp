#pragma once

#include <list>
#include <memory>
#include <vector>

#include "memory/key_table.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard {

/// The wait for peers to stop using a key. It ends when it is destroyed, however that comes about:
/// whoever has not confirmed by then is fenced, and `on_done` runs.
class Revocation : Immovable {
 public:
  explicit Revocation(Function<void()> on_done) : on_done_(std::move(on_done)) {}
  ~Revocation();

  /// Stops the peers that have been told of a key, which must have left its table.
  void recall(const KeyEntry& entry);
  [[nodiscard]] bool confirmed() const;

 private:
  struct PendingRevocation {
    std::shared_ptr<pmd::Gate> gate;
    Confirmation confirmation;
  };

  std::vector<PendingRevocation> pending_;
  Function<void()> on_done_;
};

/// Keeps revocations until they are confirmed or their time is up. The slow path owns it.
class Revoker : Immovable {
 public:
  Revoker(EventLoop& loop, Duration timeout) : loop_(loop), timeout_(timeout) {}

  void add(std::unique_ptr<Revocation> revocation);

 private:
  struct Entry {
    std::unique_ptr<Revocation> revocation;
    Deadline deadline;
  };

  void review();

  EventLoop& loop_;
  Duration timeout_;
  std::list<Entry> pending_;
  Subscription timer_;
};

}  // namespace railyard
