#pragma once

#include <filesystem>

namespace railyard::ib {

/// What a port's link can carry.
struct LinkWidth {
  /// `port` and `interface` are folders of sysfs, and `interface` may be empty.
  static LinkWidth read(const std::filesystem::path& port, const std::filesystem::path& interface);

  /// How many queue pairs it takes to fill the link.
  [[nodiscard]] unsigned lanes() const;

  unsigned member_gbits = 0;  ///< 0 if it is unknown
  unsigned members = 1;       ///< those of a bond that send at the same time
};

}  // namespace railyard::ib
