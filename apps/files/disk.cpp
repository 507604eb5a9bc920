#include "files/disk.hpp"

#include <dirent.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/text.hpp"

namespace railyard::files {
namespace {

constexpr std::size_t longest_quoted_path = 300;
constexpr std::size_t max_names = 2'000'000;

}  // namespace

FileStamp FileStamp::of(const struct stat& file) {
  return {static_cast<std::uint64_t>(file.st_size),
          {file.st_mtim.tv_sec, file.st_mtim.tv_nsec},
          {{file.st_ctim.tv_sec, file.st_ctim.tv_nsec},
           file.st_ino,
           static_cast<std::uint32_t>(file.st_nlink),
           file.st_mode}};
}

bool FileStamp::matches(const FileStamp& before) const {
  // A copy itself takes a link from its source when it replaces a file that `cp -al` made.
  const bool relinked =
      inode.links > 0 && inode.number == before.inode.number && inode.mode == before.inode.mode;
  return size == before.size && modified == before.modified &&
         (inode.links == before.inode.links ? inode.changed == before.inode.changed : relinked);
}

std::string quote_path(std::string_view path) {
  const std::size_t cut = path.size() - std::min(path.size(), longest_quoted_path);
  return fmt::format("'{}{}'", cut > 0 ? "..." : "", printable(path.substr(cut)));
}

std::string join_path(std::string_view directory, std::string_view rest) {
  const bool joined = directory.empty() || rest.empty() || directory.ends_with('/');
  return std::string(directory).append(joined ? "" : "/").append(rest);
}

Error cannot(std::string_view verb, std::string_view label, int number) {
  const std::string action = fmt::format("{} {}", verb, quote_path(label));
  if (number == ENOSPC || number == EDQUOT) {
    return fail(Errc::system, "cannot {}: {}; make room there", action, errno_text(number));
  }
  return system_error(action, number);
}

Error wrong_kind(std::string_view label, mode_t mode, std::string_view wanted) {
  std::string_view kind = "a special file";
  if (S_ISDIR(mode)) {
    kind = "a directory";
  } else if (S_ISLNK(mode)) {
    kind = "a symbolic link";
  } else if (S_ISREG(mode)) {
    kind = "a file";
  }
  return fail(Errc::invalid_argument, "{} is {}, not {}; name another path", quote_path(label),
              kind, wanted);
}

Status read_unchanged(const Fd& file, const FileStamp& stamp, std::uint64_t offset,
                      MutableBytes into, std::string_view label) {
  for (ssize_t count = 1; count > 0 && !into.empty();) {
    count = TEMP_FAILURE_RETRY(
        ::pread(file.get(), into.data(), into.size(), static_cast<off_t>(offset)));
    if (count < 0) {
      return cannot("read", label);
    }
    offset += static_cast<std::size_t>(count);
    into = into.subspan(static_cast<std::size_t>(count));
  }
  std::byte beyond{};
  const ssize_t excess =
      offset == stamp.size
          ? TEMP_FAILURE_RETRY(::pread(file.get(), &beyond, 1, static_cast<off_t>(offset)))
          : 0;
  struct stat found{};
  if (excess < 0 || ::fstat(file.get(), &found) != 0) {
    return cannot("read", label);
  }
  if (const FileStamp now = FileStamp::of(found); !now.matches(stamp)) {
    return fail(Errc::system, "{} {} during the copy; copy it when nothing changes it",
                quote_path(label), now.size < stamp.size ? "shrank" : "changed");
  }
  if (excess > 0 || !into.empty()) {
    return fail(Errc::invalid_argument,
                "{} does not have the {} bytes that its size says, like the files of /proc and "
                "/sys; save it to an ordinary file first",
                quote_path(label), stamp.size);
  }
  return {};
}

Result<std::vector<std::string>> names_in(const Fd& directory, std::string_view label) {
  std::vector<std::string> names;
  alignas(dirent64) std::array<char, 32 * kib> records;
  while (const ssize_t size = ::getdents64(directory.get(), records.data(), records.size())) {
    if (size < 0) {
      return cannot("list", label);
    }
    for (const char* place = records.data(); place < records.data() + size;) {
      const std::string_view name = place + offsetof(dirent64, d_name);
      if (name != "." && name != "..") {
        names.emplace_back(name);
      }
      place += load<std::uint16_t>(
          reinterpret_cast<const std::byte*>(place + offsetof(dirent64, d_reclen)));
    }
    if (names.size() > max_names) {
      return fail(Errc::too_large, "{} has more than {} entries; pack them in archives",
                  quote_path(label), max_names);
    }
  }
  std::ranges::sort(names);
  return names;
}

Status set_attributes(const Fd& file, mode_t mode, Time modified, std::string_view label) {
  const auto done = [](int result) { return result == 0 || errno == EPERM || errno == EOPNOTSUPP; };
  const std::array<timespec, 2> times{{{0, UTIME_OMIT}, {modified.seconds, modified.nanoseconds}}};
  return done(::fchmod(file.get(), mode)) && done(::futimens(file.get(), times.data()))
             ? Status()
             : cannot("set the mode and time of", label);
}

Status sync_to_disk(const Fd& file, std::string_view label) {
  // EINVAL: the file system has no such thing, as some have not for directories.
  return ::fsync(file.get()) == 0 || errno == EINVAL ? Status() : cannot("write", label);
}

}  // namespace railyard::files
