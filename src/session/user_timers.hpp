#pragma once

#include <atomic>
#include <map>
#include <memory_resource>

#include <railyard/worker.hpp>

#include "stream/context.hpp"

namespace railyard {

/// The timers that the application has started on one worker.
class UserTimers : Immovable {
 public:
  explicit UserTimers(WorkerContext& worker) : worker_(worker) {}

  // Any thread may call these.

  Result<TimerId> start(Deadline when, Completion on_done);
  void cancel(TimerId id);

  /// The worker is stopping: ends every timer, and refuses new ones.
  void stop();

 private:
  struct Entry {
    Entry(UserTimers& all, TimerId identity, Deadline time, Completion callback)
        : timers(all), id(identity), when(time), on_done(std::move(callback)) {}
    void on_time();

    UserTimers& timers;
    const TimerId id;
    const Deadline when;
    Completion on_done;
    bool cancelled = false;
    Timer timer = Timer::calling<&Entry::on_time>(this);
  };

  void add(TimerId id, Deadline when, Completion on_done);
  bool cancel_if_added(TimerId id);
  void end(Entry& entry, const Status& status);

  WorkerContext& worker_;
  std::atomic<std::uint64_t> last_id_ = 0;
  bool stopped_ = false;
  /// Reuses the map's nodes, so that a timer that starts itself again allocates nothing.
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::map<TimerId, Entry> entries_{&nodes_};
};

}  // namespace railyard
