#pragma once

#include <sys/types.h>

#include "efa_pmd/nic.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard::efa {

/// Finds out that a device has been reset or removed. The kernel's efa driver raises no event for
/// that: it takes the device out of sysfs, and waits for every process to close it. So this also
/// looks from time to time. The slow path owns it.
class DeviceWatch : Immovable {
 public:
  /// `on_defunct` runs once, on the loop, after `Nic::defunct` has been set here or elsewhere.
  DeviceWatch(EventLoop& loop, std::shared_ptr<const Nic> nic, Function<void()> on_defunct);

 private:
  void check();

  EventLoop& loop_;
  std::shared_ptr<const Nic> nic_;
  Function<void()> on_defunct_;
  std::optional<ino_t> sysfs_inode_;
  Subscription events_;
  Subscription timer_;
};

}  // namespace railyard::efa
