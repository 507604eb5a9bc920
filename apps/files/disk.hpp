#pragma once

// The system calls that both ends of a copy make, with errors in words. Every call can block.
// A `label` names a file in errors.

#include <fcntl.h>
#include <sys/stat.h>

#include <string>
#include <vector>

#include "base/fd.hpp"
#include "files/protocol.hpp"

namespace railyard::files {

/// Should a FIFO have taken a file's place, opening it must not wait.
inline constexpr int file_flags = O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
inline constexpr int directory_flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;

/// What tells that a file has changed, beyond the size and time that a listing gives.
struct Inode {
  Time changed{};
  ino_t number = 0;
  std::uint32_t links = 0;
  mode_t mode = 0;
};

/// What tells that a file has changed.
struct FileStamp {
  std::uint64_t size = 0;
  Time modified{};
  Inode inode{};

  static FileStamp of(const struct stat& file);
  /// Whether the file is as it was at `before`, but for hard links that it has gained or lost.
  [[nodiscard]] bool matches(const FileStamp& before) const;
};

/// As `quote`, but of a long path it keeps the end.
std::string quote_path(std::string_view path);
std::string join_path(std::string_view directory, std::string_view rest);

Error cannot(std::string_view verb, std::string_view label, int number = errno);
/// Says what `mode` is instead of `wanted`.
Error wrong_kind(std::string_view label, mode_t mode, std::string_view wanted);

/// Fails unless the file is still as `stamp` says after all the bytes were read, and ends there.
Status read_unchanged(const Fd& file, const FileStamp& stamp, std::uint64_t offset,
                      MutableBytes into, std::string_view label);
/// Sorted, and without `.` and `..`.
Result<std::vector<std::string>> names_in(const Fd& directory, std::string_view label);
/// Passes over a refusal: some file systems have no modes or times, and the contents matter more.
Status set_attributes(const Fd& file, mode_t mode, Time modified, std::string_view label);
Status sync_to_disk(const Fd& file, std::string_view label);

}  // namespace railyard::files
