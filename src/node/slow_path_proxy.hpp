#pragma once

#include <future>

#include "connect/connection_manager.hpp"

namespace railyard {

class SlowPath;

/// The way from other threads to a node's slow path. It outlives the slow path, and then drops what
/// it is given.
class SlowPathProxy final : public SessionControl,
                            public std::enable_shared_from_this<SlowPathProxy> {
 public:
  SlowPathProxy(SlowPath& slow_path, std::shared_ptr<Inbox> inbox);

  [[nodiscard]] PeerTable& table() { return table_; }
  void post(Function<void(SlowPath&)> task);
  /// Waits for the slow path's answer. A worker's callback may ask, since the slow path waits for
  /// no worker.
  template <class Answer>
  Result<Answer> ask(Function<Result<Answer>(SlowPath&)> question) {
    std::promise<Result<Answer>> promise;
    auto future = promise.get_future();
    post([promise = std::move(promise), question = std::move(question)](SlowPath& slow) mutable {
      promise.set_value(question(slow));
    });
    try {
      return future.get();
    } catch (const std::future_error&) {
      return Error(Errc::shut_down);
    }
  }

  void connect(SessionRef session, const Endpoint& endpoint, const Destination& destination,
               Deadline retry_until);
  void on_answer(SessionRef session, LaneId lane) override;
  void on_stalled(SessionRef session, LaneId lane, Duration silence) override;
  void on_silent(SessionRef session, Duration silence) override;
  void on_bulk(SessionRef session) override;
  void on_busy(SessionRef session, LaneId lane) override;
  void on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) override;
  void park(SessionRef session) override;
  void reopen(SessionRef session) override;
  void serve_gpus(SessionRef session, const Gpus& gpus) override;
  void forget(SessionRef session, bool tell_peer) override;

 private:
  /// The task is dropped if the slow path has forgotten the session by then.
  template <class Task>
  void post_to_record(SessionRef session, Task task);

  SlowPath& slow_path_;  ///< valid in tasks, which do not run after it has gone
  std::shared_ptr<Inbox> inbox_;
  PeerTable table_;
};

}  // namespace railyard
