#pragma once

#include <mutex>

#include "verbs/device.hpp"

namespace railyard::verbs {

/// Has a NIC read one byte of local memory, by sending it to a queue pair that drops it. On PCIe a
/// read pushes the same NIC's earlier writes ahead of it. Any thread may use it.
class Loopback : Immovable {
 public:
  explicit Loopback(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  /// Returns when the NIC's writes to the device that holds `address` have arrived.
  void flush_writes(const std::byte* address, std::uint32_t key);

 private:
  struct Queues {
    std::unique_ptr<ibv_ah, Deleter<ibv_destroy_ah>> self{};
    CompletionQueue completions{};
    QueuePair pair{};
  };

  [[nodiscard]] Result<std::unique_ptr<Queues>> open() const;
  Status read(const std::byte* address, std::uint32_t key, Deadline deadline);

  const std::shared_ptr<Device> device_;
  std::mutex mutex_;
  std::unique_ptr<Queues> queues_;  ///< made at the first flush, and again after an error
  std::uint64_t reads_ = 0;
  bool warned_ = false;
};

}  // namespace railyard::verbs
