#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "base/immovable.hpp"

namespace railyard::test {

/// A temporary folder.
class Scratch : Immovable {
 public:
  Scratch() : path_(std::filesystem::temp_directory_path() / "railyard-test-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) {
      throw std::runtime_error("cannot make a temporary folder");
    }
  }
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Replaces the folder's one file, and returns its path.
  [[nodiscard]] std::string file_with(std::string_view content) const {
    std::ofstream(path_ + "/file", std::ios::binary) << content;
    return path_ + "/file";
  }

 private:
  std::string path_;
};

}  // namespace railyard::test
