#pragma once

#include <ext/stdio_filebuf.h>
#include <fcntl.h>

#include <filesystem>
#include <istream>

namespace railyard {

/// Like `std::ifstream`, whose descriptor would reach any program that another thread starts.
class InputFile : public std::istream {
 public:
  explicit InputFile(const std::filesystem::path& path)
      : std::istream(nullptr), buffer_(::open(path.c_str(), O_RDONLY | O_CLOEXEC), std::ios::in) {
    rdbuf(&buffer_);
  }

 private:
  __gnu_cxx::stdio_filebuf<char> buffer_;
};

}  // namespace railyard
