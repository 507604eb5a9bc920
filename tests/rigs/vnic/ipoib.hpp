// Shows a program the IPoIB interfaces of its host. They carry no IP traffic.
#pragma once

#include <ifaddrs.h>

#include <array>

namespace vnic::ipoib {

/// A path as it is, unless it is /sys/class/net or leads into an interface ibK.
class SysfsPath {
 public:
  explicit SysfsPath(const char* path);
  SysfsPath(const SysfsPath&) = delete;
  SysfsPath& operator=(const SysfsPath&) = delete;

  [[nodiscard]] const char* get() const { return path_; }

 private:
  const char* path_;
  std::array<char, 512> moved_;
};

/// The added entries are static, which suits glibc's freeifaddrs: it frees only the first.
void append_interfaces(ifaddrs& list);

}  // namespace vnic::ipoib
