#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "memory/device.hpp"
#include "pmd/remote_memory.hpp"

namespace railyard {

struct MemoryDomain;

/// Lets any thread take local memory back from the operations that use it, even while their worker
/// is not polled. A worker touches such memory only inside a `KeyTable::Reader`, and only after it
/// has seen there that the loan stands.
class Loan : Immovable {
 public:
  [[nodiscard]] bool stands() const { return state_ != State::ended; }
  /// A worker has taken an operation on. False if the loan has ended already.
  [[nodiscard]] bool begin();

  // For a worker, before it lets something else reach the memory.

  void share_with(const std::shared_ptr<pmd::Gate>& gate);
  void share_with(const std::shared_ptr<Device>& device);

  /// On return no worker, device or lane touches the memory again. It waits for a peer on this host
  /// that is in the middle of a read, up to `fence-timeout`. Says whether `begin` had been called.
  bool end(const MemoryDomain& domain);

 private:
  enum class State : std::uint8_t { offered, begun, ended };

  std::atomic<State> state_ = State::offered;
  std::mutex mutex_;
  std::vector<std::weak_ptr<pmd::Gate>> gates_;
  std::vector<std::weak_ptr<Device>> devices_;
};

}  // namespace railyard
