#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/list.hpp"
#include "ib_pmd/cached_path.hpp"
#include "ib_pmd/queue_pair.hpp"
#include "slowpath/inbox.hpp"
#include "verbs/cm.hpp"

namespace railyard::ib {

/// A connected queue pair and its rdma_cm id, if it has one. Threads share it. Events point to it,
/// so it is always destroyed on the slow path, whoever lets go of it last.
///
/// The id belongs to the queue pair and not to a session: it is how each end hears at once that the
/// other has stopped, or died.
class ConnectedQp final : public verbs::CmUser, public ListHook<> {
 public:
  static std::shared_ptr<ConnectedQp> create(std::unique_ptr<QueuePair> pair, verbs::CmId id,
                                             std::shared_ptr<Inbox> slow_path);
  ConnectedQp(std::unique_ptr<QueuePair> pair, verbs::CmId id);

  [[nodiscard]] const QueuePair& pair() const { return *pair_; }
  [[nodiscard]] rdma_cm_id* id() const { return id_.get(); }

  // For any thread.

  /// Moves the queue pair to its error state, and tells the peer and the workers that use it.
  void stop();
  /// Stops the queue pair, and keeps the first reason that it is given.
  void fail(Error reason);
  /// The peer has stopped answering, so the next connection should take another path.
  void report_path_failure() const {
    if (path_) {
      path_->report_failure();
    }
  }

  [[nodiscard]] bool stopped() const { return stopped_; }
  /// Whether the stopped queue pair has taken its last buffer from the shared receive queue.
  [[nodiscard]] bool receives_ended() const { return receives_ended_; }
  [[nodiscard]] std::optional<Error> reason() const;

  // For the slow path.

  /// The waker is woken when the queue pair stops.
  void add_waker(const std::shared_ptr<verbs::Waker>& waker);
  void set_path(CachedPath path) { path_ = std::move(path); }
  void on_cm_event(verbs::CmEvent& event) override;
  void on_device_event(ibv_event_type type);
  void on_peer_closed();

  /// Called once, with whether the peer has completed a connection that this side accepted.
  Function<void(bool)> on_established;
  /// Without an rdma_cm id, this tells the peer that the queue pair has stopped, from any thread.
  Function<void()> send_closed;
  /// Without an rdma_cm id, the peer names the queue pair by this tag when it closes its own.
  std::uint32_t peer_tag = 0;

 private:
  void follow(rdma_cm_event_type event);

  verbs::CmId id_;
  std::unique_ptr<QueuePair> pair_;
  std::optional<CachedPath> path_;  ///< set on the side that connected
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<verbs::Waker>> wakers_;
  std::optional<Error> reason_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> receives_ended_ = false;
};

}  // namespace railyard::ib
