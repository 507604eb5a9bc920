// Shows a program the interfaces of its host's mlx5 ports. They carry no IP traffic.
#pragma once

#include <ifaddrs.h>

#include <array>
#include <optional>
#include <string>

namespace vnic::interfaces {

/// A path as it is, unless it is /sys/class/net or leads into a modelled interface.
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
void append_to(ifaddrs& list);
// None unless it is a modelled interface.
std::optional<unsigned> index_of(const std::string& name);
std::optional<std::string> name_of(unsigned index);

}  // namespace vnic::interfaces
