#pragma once

#include <mutex>

#include <railyard/node.hpp>

#include "node/slow_path.hpp"

namespace railyard {

/// Puts a node together, and takes it apart. Any thread may use it.
class NodeCore : Immovable {
 public:
  static Result<std::unique_ptr<NodeCore>> start(const Config& config);
  explicit NodeCore(Settings settings);

  [[nodiscard]] const std::string& name() const { return settings_.name; }
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] std::uint64_t incarnation() const { return incarnation_; }
  [[nodiscard]] const std::vector<std::shared_ptr<WorkerCore>>& workers() const { return workers_; }
  [[nodiscard]] const std::shared_ptr<const MemoryDomain>& memory() const { return memory_; }
  [[nodiscard]] SlowPathProxy& proxy() const { return *proxy_; }
  [[nodiscard]] const PathCache& paths() const { return *paths_; }
  [[nodiscard]] const Worker& handle(unsigned index) const { return handles_.at(index); }
  /// Whether the caller is inside one of the library's callbacks, where it must not wait.
  [[nodiscard]] bool in_callback() const { return WorkerCore::in_callback() || on_slow_path(); }
  [[nodiscard]] bool on_slow_path() const { return std::this_thread::get_id() == slow_thread_; }

  Result<Worker> attach(Pinning pinning);
  Status launch(const Function<void(const Worker&)>& setup, Pinning pinning);
  Status shutdown(Deadline deadline);

  [[nodiscard]] Result<ClusterKeys> read_keys() const;
  /// Must run on the slow path, which alone reads the keys.
  void use_keys(const ClusterKeys& keys) { settings_.discovery.keys = keys; }

 private:
  Status assemble(bool lcores_from_eal);
  void stop_workers(Deadline deadline);
  void await_workers(Deadline limit, const Function<bool(const WorkerCore&)>& is_done);

  Settings settings_;
  std::uint64_t incarnation_;
  std::string address_;
  std::shared_ptr<const MemoryDomain> memory_;
  std::shared_ptr<SlowPathProxy> proxy_;
  std::optional<PathCache> paths_;
  std::vector<std::shared_ptr<WorkerCore>> workers_;
  std::vector<Worker> handles_;  ///< of `workers_`, so that giving one out allocates nothing
  std::thread::id slow_thread_;

  std::mutex mutex_;  ///< for launching and shutting down
  std::unique_ptr<SlowPath> slow_path_;
  std::vector<std::unique_ptr<LcoreThread>> threads_;
};

}  // namespace railyard
