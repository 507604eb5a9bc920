#pragma once

#include <memory>
#include <string>

#include "files/disk.hpp"

namespace railyard::files {

/// Where the paths of one end of a copy begin.
class Root {
 public:
  /// The working directory, from which every path may be taken.
  Root() = default;
  /// An export. The kernel keeps paths beneath it, so there is no race.
  Root(Fd directory, std::string name)
      : directory_(std::make_shared<const Fd>(std::move(directory))), name_(std::move(name)) {}

  [[nodiscard]] bool is_export() const { return directory_ != nullptr; }
  /// Leaves the reason for a failure in errno, for `open_error`.
  [[nodiscard]] Fd open(const std::string& path, int flags) const;
  [[nodiscard]] Error open_error(std::string_view path) const;
  /// Follows links. False, with the reason in errno, if there is nothing to examine.
  [[nodiscard]] bool examine(const std::string& path, struct stat& found) const;
  [[nodiscard]] std::string label(std::string_view path) const { return join_path(name_, path); }

 private:
  std::shared_ptr<const Fd> directory_;
  std::string name_;
};

}  // namespace railyard::files
