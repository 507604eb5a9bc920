#pragma once

#include <future>
#include <thread>

#include "ib_pmd/sa/cache.hpp"
#include "memory/revoker.hpp"
#include "node/control_socket.hpp"
#include "node/metrics_endpoint.hpp"
#include "node/rail_keeper.hpp"
#include "node/telemetry.hpp"

namespace railyard {

class SlowPath;

/// How other threads reach a node's slow path. It outlives that, and then drops what it is given.
class SlowPathLink final : public SessionControl,
                           public std::enable_shared_from_this<SlowPathLink> {
 public:
  SlowPathLink(SlowPath& slow_path, std::shared_ptr<Inbox> inbox);

  [[nodiscard]] PeerTable& table() { return table_; }
  void post(Function<void(SlowPath&)> task);
  /// Waits for the slow path, which waits for no worker: so a callback may ask.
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

  void connect(SessionRef session, const Endpoint& endpoint, const Destination& destination);
  void on_answer(SessionRef session, LaneId lane) override;
  void on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) override;
  void park(SessionRef session) override;
  void reopen(SessionRef session) override;
  void serve_gpus(SessionRef session, const Gpus& gpus) override;
  void forget(SessionRef session, bool tell_peer) override;

 private:
  SlowPath& slow_path_;  ///< valid in tasks, which do not run after it has gone
  std::shared_ptr<Inbox> inbox_;
  PeerTable table_;
};

/// The one thread for everything slow, and all that it owns. It is put together on the thread that
/// starts the node; after `start`, only tasks from its link may touch it.
class SlowPath : Immovable {
 public:
  static Result<std::unique_ptr<SlowPath>> create(const Settings& settings,
                                                  std::uint64_t incarnation, unsigned workers);
  SlowPath(const Settings& settings, std::uint64_t incarnation, unsigned workers, Topology topology,
           std::unique_ptr<EventLoop> loop, Fd listener);
  ~SlowPath();

  [[nodiscard]] const std::shared_ptr<SlowPathLink>& link() const { return link_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  Status start(std::vector<std::shared_ptr<WorkerCore>> workers, const CpuSet& cpus);
  [[nodiscard]] std::thread::id thread_id() const { return thread_.get_id(); }

  [[nodiscard]] const std::shared_ptr<Registry>& registry() const { return registry_; }
  RailKeeper& rail_keeper() { return rail_keeper_; }
  Discovery& discovery() { return discovery_; }
  Switchboard& switchboard() { return switchboard_; }
  Revoker& revoker() { return revoker_; }
  ib::sa::Cache& path_cache() { return path_cache_; }
  NodeStatus status();
  Config config();

 private:
  NodeCard card(const pmd::Route& route);
  Status open_rails();
  Status open_metrics();

  const Settings& settings_;
  std::uint64_t incarnation_;
  std::unique_ptr<EventLoop> loop_;
  std::shared_ptr<SlowPathLink> link_;
  std::string address_;
  std::uint16_t port_;
  std::vector<std::shared_ptr<WorkerCore>> workers_;
  std::shared_ptr<Registry> registry_;
  ib::sa::Cache path_cache_;
  RailSet rails_;
  Discovery discovery_;
  Switchboard switchboard_;
  RailKeeper rail_keeper_;
  Revoker revoker_;
  std::unique_ptr<ControlSocket> control_socket_;
  std::unique_ptr<MetricsEndpoint> metrics_;
  std::optional<TelemetryEntry> telemetry_;
  const Deadline started_ = Clock::now();
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace railyard
