#pragma once

#include <string>

#include "files/disk.hpp"

namespace railyard::files {

/// Where the paths of one end of a copy begin.
class Root {
 public:
  /// The working directory, from which every path may be taken.
  Root() = default;
  /// An export. The kernel keeps paths beneath it, so there is no race. Both must outlive this.
  Root(const Fd& directory, std::string_view name) : directory_(&directory), name_(name) {}

  [[nodiscard]] bool is_export() const { return directory_ != nullptr; }
  /// Leaves the reason for a failure in errno, for `open_error`.
  [[nodiscard]] Fd open(const std::string& path, int flags) const;
  [[nodiscard]] Error open_error(std::string_view path) const;
  /// Follows links. False, with the reason in errno, if there is nothing to examine.
  [[nodiscard]] bool examine(const std::string& path, struct stat& found) const;
  [[nodiscard]] std::string label(std::string_view path) const { return join_path(name_, path); }

 private:
  const Fd* directory_ = nullptr;
  std::string_view name_;
};

}  // namespace railyard::files
