#include "base/file.hpp"

#include <fcntl.h>
#include <pwd.h>

#include <array>
#include <cstdlib>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {

Result<std::string> read_small_file(const std::string& path, std::size_t limit) {
  const std::string action = "read " + quote(path);
  std::string content(limit + 1, '\0');
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  for (std::size_t size = 0; size <= limit;) {
    const ssize_t count = file ? ::read(file.get(), &content[size], content.size() - size) : -1;
    if (count == 0) {
      return content.substr(0, size);
    }
    if (count < 0 && (!file || errno != EINTR)) {
      return system_error(action);
    }
    size += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  }
  return fail(Errc::too_large, "{} is larger than {}", quote(path), format_size(limit));
}

std::filesystem::path home_folder() {
  if (const char* const home = std::getenv("HOME"); home != nullptr && *home == '/') {
    return home;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4 * kib> room{};
  ::getpwuid_r(::geteuid(), &entry, room.data(), room.size(), &found);
  return found != nullptr ? found->pw_dir : "/nonexistent";
}

std::string absolute_path(std::string_view path, const std::filesystem::path& folder) {
  if (path.empty()) {
    return {};
  }
  const auto named = path.starts_with("~/") ? home_folder() / path.substr(2) : folder / path;
  std::error_code error;
  const auto whole = std::filesystem::absolute(named, error);
  return error ? named : whole;
}

}  // namespace railyard
