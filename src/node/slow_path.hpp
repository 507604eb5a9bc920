#pragma once

#include <thread>

#include "connect/hotplug.hpp"
#include "memory/revoker.hpp"
#include "monitor/control_socket.hpp"
#include "monitor/metrics_endpoint.hpp"
#include "monitor/telemetry.hpp"
#include "node/slow_path_proxy.hpp"
#include "path_cache/cache.hpp"

namespace railyard {

/// The one thread for everything slow, and all that it owns. It is put together on the thread that
/// starts the node. After `start`, only tasks from its proxy may touch it.
class SlowPath : Immovable {
 public:
  static Result<std::unique_ptr<SlowPath>> create(const Settings& settings,
                                                  std::uint64_t incarnation, unsigned workers);
  SlowPath(const Settings& settings, std::uint64_t incarnation, unsigned workers, Topology topology,
           std::unique_ptr<EventLoop> loop, Fd listener);
  ~SlowPath();

  [[nodiscard]] const std::shared_ptr<SlowPathProxy>& proxy() const { return proxy_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  Status start(std::vector<std::shared_ptr<WorkerCore>> workers, const CpuSet& cpus);
  [[nodiscard]] std::thread::id thread_id() const { return thread_.get_id(); }

  [[nodiscard]] const std::shared_ptr<Registry>& registry() const { return registry_; }
  RailManager& rail_manager() { return rail_manager_; }
  Discovery& discovery() { return discovery_; }
  ConnectionManager& connections() { return connections_; }
  Revoker& revoker() { return revoker_; }
  path_cache::Cache& path_cache() { return path_cache_; }
  NodeStatus status();
  Config config();

 private:
  NodeInfo node_info(const pmd::Route& route);
  Status open_rails();
  Status open_metrics();

  const Settings& settings_;
  std::uint64_t incarnation_;
  std::unique_ptr<EventLoop> loop_;
  std::shared_ptr<SlowPathProxy> proxy_;
  std::string address_;
  std::uint16_t port_;
  std::vector<std::shared_ptr<WorkerCore>> workers_;
  std::shared_ptr<Registry> registry_;
  path_cache::Cache path_cache_;
  RailSet rails_;
  Discovery discovery_;
  ConnectionManager connections_;
  RailManager rail_manager_;
  Hotplug hotplug_;
  Revoker revoker_;
  std::unique_ptr<ControlSocket> control_socket_;
  std::unique_ptr<MetricsEndpoint> metrics_;
  std::optional<TelemetryEntry> telemetry_;
  const Deadline started_ = Clock::now();
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace railyard
