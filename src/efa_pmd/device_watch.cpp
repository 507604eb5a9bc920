#include "efa_pmd/device_watch.hpp"

#include <sys/stat.h>

namespace railyard::efa {
namespace {

// Sessions move their traffic long before, when the lanes fall silent.
constexpr auto device_check_interval = std::chrono::seconds(1);

/// A device that comes back under the same name has another inode.
std::optional<ino_t> sysfs_inode_of(const verbs::Device& device) {
  struct stat folder{};
  const auto* const path = static_cast<const char*>(device.context()->device->dev_path);
  return ::stat(path, &folder) == 0 ? std::optional(folder.st_ino) : std::nullopt;
}

}  // namespace

DeviceWatch::DeviceWatch(EventLoop& loop, std::shared_ptr<const Nic> nic,
                         Function<void()> on_defunct)
    : loop_(loop),
      nic_(std::move(nic)),
      on_defunct_(std::move(on_defunct)),
      sysfs_inode_(sysfs_inode_of(*nic_->device)),
      events_(loop.watch(nic_->device->event_fd(), EPOLLIN, [this](std::uint32_t) { check(); })),
      timer_(loop.after(device_check_interval, [this] { check(); })) {}

void DeviceWatch::check() {
  const verbs::Device& device = *nic_->device;
  bool fatal = false;
  while (const auto event = device.next_event()) {
    fatal = fatal || event->event_type == IBV_EVENT_DEVICE_FATAL;
  }
  if (!fatal && !nic_->defunct && sysfs_inode_of(device) == sysfs_inode_ && device.port(1)) {
    timer_ = loop_.after(device_check_interval, [this] { check(); });
    return;
  }
  nic_->defunct = true;
  events_.reset();
  timer_.reset();
  on_defunct_();
}

}  // namespace railyard::efa
