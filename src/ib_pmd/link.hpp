#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "base/list.hpp"
#include "ib_pmd/cached_path.hpp"
#include "ib_pmd/queues.hpp"
#include "slowpath/inbox.hpp"
#include "verbs/cm.hpp"

namespace railyard::ib {

/// The part of a lane that threads share: its queue pair and its rdma_cm id. Events point to it, so
/// whoever lets go of it last, it is destroyed on the slow path.
class Link final : public verbs::CmUser, public ListHook<> {
 public:
  static std::shared_ptr<Link> create(std::unique_ptr<QueuePair> pair, verbs::CmId id,
                                      std::shared_ptr<Inbox> slow_path);
  Link(std::unique_ptr<QueuePair> pair, verbs::CmId id);

  [[nodiscard]] const QueuePair& pair() const { return *pair_; }
  [[nodiscard]] rdma_cm_id* id() const { return id_.get(); }

  // For any thread.

  /// Moves the queue pair to its error state, and tells the peer and the port's worker.
  void stop();
  /// Also stops. The first reason stays.
  void fail(Error reason);
  /// Also stops. Says that the lane has gone, attached or not.
  void abandon();
  /// The peer has stopped answering, so the next connection should take another path.
  void blame_path() const {
    if (path_) {
      path_->report_failure();
    }
  }

  [[nodiscard]] bool stopped() const { return stopped_; }
  [[nodiscard]] bool abandoned() const { return abandoned_; }
  /// Whether the stopped queue pair has taken its last buffer from the shared receive queue.
  [[nodiscard]] bool receives_ended() const { return receives_ended_; }
  [[nodiscard]] std::optional<Error> reason() const;

  // For the slow path.

  void set_path(CachedPath path) { path_ = std::move(path); }
  void on_cm_event(verbs::CmEvent& event) override;
  void on_device_event(ibv_event_type type);

 private:
  verbs::CmId id_;
  std::unique_ptr<QueuePair> pair_;
  std::optional<CachedPath> path_;  ///< on the side that connected
  mutable std::mutex mutex_;
  std::optional<Error> reason_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> abandoned_ = false;
  std::atomic<bool> receives_ended_ = false;
};

}  // namespace railyard::ib
