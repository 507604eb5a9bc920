// RDMA writes that a device has acknowledged, and that are still on their way to memory.
#pragma once

#include "core/chance.hpp"
#include "core/engine.hpp"
#include "core/objects.hpp"

namespace vnic {

/// One for each device of a process. A write lands when its time is up, or when something comes
/// that InfiniBand or PCIe orders behind it.
class PostedWrites {
 public:
  /// A range that a key grants for writing.
  struct Target {
    const Pd* pd;
    std::uint32_t key;
    std::uint64_t address;
  };

  PostedWrites(Engine& engine, const Settings& settings, Place place, DeviceState& device);

  void post(std::uint32_t qp, Target target, Bytes payload);
  /// Before a completion on this QP, or a change of its state.
  void flush(std::uint32_t qp);
  /// A read pushes only the writes that share its path, which leads to the host or to a GPU.
  void flush_for_read(const Pd& pd, std::uint32_t key);
  /// Before a key is given up.
  void flush_all();

 private:
  struct Write {
    std::uint32_t qp;
    Target target;
    bool to_gpu;
    std::vector<std::byte> payload;
  };
  /// By the time at which each is due.
  using Queue = std::multimap<Engine::Clock::time_point, Write>;

  static void store(Target target, Bytes payload);
  Queue::iterator land(Queue::iterator write);
  void land_if(const std::function<bool(const Write&)>& chosen);

  Engine& engine_;
  DeviceState& device_;
  Chance chance_;
  Queue writes_;
  std::size_t bytes_ = 0;
};

}  // namespace vnic
