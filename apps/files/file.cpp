#include "files/file.hpp"

#include <sys/stat.h>

#include <cstdio>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace railyard::files {
namespace {

Error not_regular(std::string_view label, mode_t mode) {
  const std::string_view kind = S_ISLNK(mode) ? "a symbolic link" : "not a regular file";
  return fail(Errc::invalid_argument, "{} is {}; name a regular file", quote(label),
              S_ISDIR(mode) ? "a directory" : kind);
}

Error cannot(std::string_view verb, std::string_view label) {
  const int number = errno;
  if (number == ENOSPC || number == EDQUOT) {
    return fail(Errc::system, "cannot {} {}: {}; make room there", verb, quote(label),
                errno_text(number));
  }
  return system_error(fmt::format("{} {}", verb, quote(label)), number);
}

class Reader final : public File {
 public:
  Reader(Fd file, std::string label, Attributes attributes)
      : File(std::move(label), attributes), file_(std::move(file)) {}

  Status finish() override {
    struct stat now{};
    if (::fstat(file_.get(), &now) != 0) {
      return cannot("examine", label());
    }
    return static_cast<std::uint64_t>(now.st_size) < attributes().size ? shrank() : Status();
  }

 private:
  Status read_range(std::uint64_t offset, MutableBytes into) override {
    while (!into.empty()) {
      const ssize_t count = TEMP_FAILURE_RETRY(
          ::pread(file_.get(), into.data(), into.size(), static_cast<off_t>(offset)));
      if (count <= 0) {
        return count == 0 ? shrank() : cannot("read", label());
      }
      offset += static_cast<std::size_t>(count);
      into = into.subspan(static_cast<std::size_t>(count));
    }
    return {};
  }

  [[nodiscard]] Error shrank() const {
    return fail(Errc::system, "{} shrank while it was read; copy it when nothing changes it",
                quote(label()));
  }

  Fd file_;
};

class Replacement final : public File {
 public:
  Replacement(Fd directory, std::string name, std::string label, Attributes attributes)
      : File(std::move(label), attributes),
        directory_(std::move(directory)),
        name_(std::move(name)) {}
  ~Replacement() override {
    if (named_) {
      ::unlinkat(directory_.get(), temporary_name_.c_str(), 0);
    }
  }

  /// Without a name where the file system can, so that even SIGKILL leaves nothing.
  Status create() {
    constexpr int flags = O_WRONLY | O_CLOEXEC;
    if (::access("/proc/self/fd", X_OK) == 0) {
      file_.reset(::openat(directory_.get(), ".", flags | O_TMPFILE, 0600));
    }
    if (!file_) {
      file_.reset(
          ::openat(directory_.get(), temporary_name_.c_str(), flags | O_CREAT | O_EXCL, 0600));
      named_ = static_cast<bool>(file_);
    }
    return file_ ? Status() : cannot("create", label());
  }

  Status finish() override {
    if (auto whole = check_all_written(); !whole) {
      return whole;
    }
    // Some file systems have no modes, and the contents matter more.
    const bool moded = ::fchmod(file_.get(), attributes().mode & permission_bits) == 0 ||
                       errno == EPERM || errno == EOPNOTSUPP;
    if (!moded || ::fsync(file_.get()) != 0 || !link() ||
        ::renameat(directory_.get(), temporary_name_.c_str(), directory_.get(), name_.c_str()) !=
            0) {
      return cannot("write", label());
    }
    named_ = false;
    return ::fsync(directory_.get()) == 0 || errno == EINVAL
               ? Status()
               : cannot("sync the directory of", label());
  }

 private:
  Status write_range(std::uint64_t offset, Bytes bytes) override {
    for (Bytes rest = bytes; !rest.empty();) {
      const auto position = static_cast<off_t>(offset + (bytes.size() - rest.size()));
      const ssize_t count =
          TEMP_FAILURE_RETRY(::pwrite(file_.get(), rest.data(), rest.size(), position));
      if (count < 0) {
        return cannot("write", label());
      }
      rest = rest.subspan(static_cast<std::size_t>(count));
    }
    // A hint: the disk works while the network does, and little is left for fsync.
    ::sync_file_range(file_.get(), static_cast<off_t>(offset), static_cast<off_t>(bytes.size()),
                      SYNC_FILE_RANGE_WRITE);
    return {};
  }

  /// A link cannot replace a file, so it takes a temporary name too.
  bool link() {
    const std::string self = fmt::format("/proc/self/fd/{}", file_.get());
    named_ = named_ || ::linkat(AT_FDCWD, self.c_str(), directory_.get(), temporary_name_.c_str(),
                                AT_SYMLINK_FOLLOW) == 0;
    return named_;
  }

  Fd directory_;
  std::string name_;
  std::string temporary_name_ = fmt::format(".railyard-{:016x}", random_value<std::uint64_t>());
  Fd file_;
  bool named_ = false;
};

}  // namespace

Status File::read(std::uint64_t offset, MutableBytes into) {
  const Status inside = check_range(offset, into.size());
  return inside ? read_range(offset, into) : inside;
}

Status File::write(std::uint64_t offset, Bytes bytes) {
  if (auto inside = check_range(offset, bytes.size()); !inside) {
    return inside;
  }
  if (offset != written_) {
    return fail(Errc::protocol, "the write to {} is at byte {}, where {} was due", quote(label_),
                offset, written_);
  }
  Status done = write_range(offset, bytes);
  written_ += done ? bytes.size() : 0;
  return done;
}

Status File::check_all_written() const {
  if (written_ != attributes_.size) {
    return fail(Errc::protocol, "only {} of the {} bytes of {} were written", written_,
                attributes_.size, quote(label_));
  }
  return {};
}

Status File::check_range(std::uint64_t offset, std::size_t size) const {
  if (offset > attributes_.size || size > attributes_.size - offset) {
    return fail(Errc::out_of_range, "the range lies outside the {} bytes of {}", attributes_.size,
                quote(label_));
  }
  return {};
}

Status File::read_range(std::uint64_t /*offset*/, MutableBytes /*into*/) {
  return fail(Errc::access_denied, "{} is not open for reading", quote(label_));
}

Status File::write_range(std::uint64_t /*offset*/, Bytes /*bytes*/) {
  return fail(Errc::access_denied, "{} is not open for writing", quote(label_));
}

OpenFile read_file(Fd file, std::string label) {
  struct stat found{};
  if (::fstat(file.get(), &found) != 0) {
    return cannot("examine", label);
  }
  if (!S_ISREG(found.st_mode)) {
    return not_regular(label, found.st_mode);
  }
  const Attributes attributes{static_cast<std::uint64_t>(found.st_size),
                              found.st_mode & permission_bits};
  return std::make_unique<Reader>(std::move(file), std::move(label), attributes);
}

OpenFile replace_file(Fd directory, std::string name, std::string label, Attributes attributes) {
  struct stat old{};
  if (::fstatat(directory.get(), name.c_str(), &old, AT_SYMLINK_NOFOLLOW) != 0) {
    if (errno != ENOENT) {
      return cannot("create", label);
    }
  } else if (!S_ISREG(old.st_mode)) {
    return not_regular(label, old.st_mode);
  }
  auto file = std::make_unique<Replacement>(std::move(directory), std::move(name), std::move(label),
                                            attributes);
  if (auto created = file->create(); !created) {
    return created.error();
  }
  return file;
}

}  // namespace railyard::files
