#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "memory/device.hpp"
#include "pmd/remote_memory.hpp"

namespace railyard {

struct MemoryDomain;

/// Operations' permission to use local memory, which any thread can end, even while their worker is
/// not polled. A worker touches the memory only inside a `KeyTable::Reader`, and only after it has
/// seen there that the token is valid.
class AccessToken : Immovable {
 public:
  [[nodiscard]] bool valid() const { return state_ != State::ended; }
  /// Notes that a worker has taken an operation on. It fails if the token has ended already.
  [[nodiscard]] bool begin();

  // A worker calls these before it lets a lane or a device reach the memory.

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
