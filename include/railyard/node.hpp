#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <railyard/config.hpp>
#include <railyard/memory.hpp>
#include <railyard/paths.hpp>
#include <railyard/rails.hpp>
#include <railyard/status.hpp>
#include <railyard/worker.hpp>

namespace railyard {

class NodeCore;

enum class Pinning : std::uint8_t { pin, leave };

/// One dataplane: rails, workers and the slow path. Any thread may use it, and the handles that it
/// gives out may outlive it.
///
/// The first node initialises EAL, unless the application has. A node never exits the process, and
/// leaves its signal handlers, its standard output and the caller's CPU affinity alone. In a forked
/// child its handles can be destroyed, and every other use of them fails.
class RAILYARD_API Node {
 public:
  static Result<Node> start(const Config& config = {});
  static Result<Node> start(int argc, const char* const* argv);

  Node(Node&& other) noexcept;
  Node& operator=(Node&& other) noexcept;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  /// Shuts down, with one second to drain.
  ~Node();

  /// The address that peers can connect to.
  [[nodiscard]] const std::string& address() const noexcept;
  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] std::uint64_t incarnation() const noexcept;
  [[nodiscard]] unsigned worker_count() const noexcept;

  /// Gives the calling thread the next unused worker, or else a detached one, which it must then
  /// poll until it detaches it or ends. A thread may have several. One that is pinned already gets
  /// the worker of its CPU, if there is one; and an lcore of the application's is never moved.
  Result<Worker> attach(Pinning pinning = Pinning::pin);
  /// Runs every worker that no thread has on a thread of its own, after calling `setup` there, one
  /// at a time. Returns once they all poll. With `Pinning::leave` the threads take no lcore, and
  /// the scheduler places them. The caller's own affinity never changes.
  Status launch(const Function<void(const Worker&)>& setup = {}, Pinning pinning = Pinning::pin);
  /// Throws `std::out_of_range` unless `index` is below `worker_count()`.
  [[nodiscard]] Worker worker(unsigned index) const;

  /// Makes a region of memory that must outlive it. `rights` are those of the region's own key, and
  /// the most that a further key can have; a get into the region needs none. Memory that cannot
  /// honour them is refused: read-only memory needs `Rights::read`, and cannot take a get.
  Result<Region> register_memory(MutableBytes memory, Rights rights = Rights::read_write);
  /// Registers memory on a helper thread, where `on_done` also runs.
  void register_memory(MutableBytes memory, Rights rights, Function<void(Result<Region>)> on_done);
  /// Allocates zeroed memory that peers on this host can map, which makes a put or get one
  /// `memcpy`.
  Result<Region> allocate(std::size_t size, Rights rights = Rights::read_write);
  /// Allocates memory on a device such as `cuda:0`, and does not zero it. `copy_memory` reads and
  /// writes it.
  Result<Region> allocate_on(std::string_view device, std::size_t size,
                             Rights rights = Rights::read_write);

  /// Pings a peer's discovery port. It blocks, and needs no worker.
  Result<PeerInfo> discover(std::string_view address);
  [[nodiscard]] Result<NodeStatus> status() const;
  /// The settings that would start a node like this one, as it is now: with its name, its port, and
  /// the rails that it has come to have.
  [[nodiscard]] Result<Config> config() const;
  /// Reads the key file again. A connected peer that holds none of its keys is soon lost. After an
  /// error the old keys stay.
  Status reload_cluster_keys();
  /// Blocks until the change is made, and polls the caller's workers and detached ones meanwhile.
  Status change_rails(const RailChange& change);
  /// The cache of InfiniBand path records, which the node's own connections use.
  [[nodiscard]] PathCache path_cache() const;

  /// Refuses peers' new sessions and calls, and goes on as usual until the calls that it has
  /// accepted are answered. Then it refuses new operations and messages, lets the others end, and
  /// stops. What is left at `deadline` fails, and only then does it give `Errc::timed_out`.
  Status shutdown(Deadline deadline);

 private:
  RAILYARD_LOCAL explicit Node(std::unique_ptr<NodeCore> core) noexcept;

  std::unique_ptr<NodeCore> core_;
};

}  // namespace railyard
