#include "files/partial.hpp"

#include <sys/file.h>

#include <cstdio>

#include "files/acl.hpp"
#include "files/packet.hpp"

namespace railyard::files {
namespace {

constexpr std::string_view unfinished_prefix = ".railyard-";
constexpr std::string_view file_suffix = ".part";
constexpr std::string_view tree_suffix = ".tree";
constexpr std::size_t hash_digits = 16;
constexpr mode_t owner_only = S_IRUSR | S_IWUSR;

constexpr std::uint64_t flush_step = 8 * mib;
constexpr std::uint64_t max_dirty = 64 * mib;

/// A hash, since the name itself may have no room for more.
Place beside(const Place& goal, std::string_view suffix) {
  std::string name = fmt::format("{}{:0{}x}{}", unfinished_prefix,
                                 checksum(as_bytes(goal.name)).front(), hash_digits, suffix);
  std::string label = join_path(goal.name == "." ? goal.label : parent_of(goal.label), name);
  return {goal.directory, std::move(name), std::move(label)};
}

}  // namespace

Result<struct stat> Place::examine() const {
  struct stat found{};
  if (::fstatat(at(), name.c_str(), &found, AT_SYMLINK_NOFOLLOW) != 0 && errno != ENOENT) {
    return cannot("examine", label);
  }
  return found;
}

Place Place::unfinished_file() const { return beside(*this, file_suffix); }
Place Place::unfinished_tree() const { return beside(*this, tree_suffix); }

bool is_unfinished(std::string_view name) {
  return name.size() == unfinished_prefix.size() + hash_digits + file_suffix.size() &&
         name.starts_with(unfinished_prefix) &&
         name.find_first_not_of("0123456789abcdef", unfinished_prefix.size()) ==
             unfinished_prefix.size() + hash_digits &&
         (name.ends_with(file_suffix) || name.ends_with(tree_suffix));
}

bool is_ours(const struct stat& found, const Fd& directory) {
  // Some file systems give every file the same owner.
  struct stat parent{};
  return found.st_uid == ::geteuid() ||
         (::fstat(directory.get(), &parent) == 0 && found.st_uid == parent.st_uid);
}

Result<Partial> Partial::open(Place goal) {
  Place own = goal.unfinished_file();
  constexpr int flags = O_RDWR | O_NOFOLLOW | file_flags;
  Fd file(::openat(own.at(), own.name.c_str(), flags | O_CREAT | O_EXCL, owner_only));
  const bool created = static_cast<bool>(file);
  if (!created && errno != EEXIST) {
    return cannot("create", goal.label);
  }
  const auto in_the_way = [&] {
    return fail(Errc::in_use, "{} is in the way of {}; remove it, unless a copy is writing it",
                quote_path(own.label), quote_path(goal.label));
  };
  if (!created) {
    file.reset(::openat(own.at(), own.name.c_str(), flags));
    if (!file) {
      return errno == ENOENT ? Error(Errc::try_again) : in_the_way();
    }
  }
  // Where there are no locks, having created it must do.
  if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !created)) {
    return errno == EWOULDBLOCK ? Error(Errc::try_again) : in_the_way();
  }
  struct stat opened{};
  if (::fstat(file.get(), &opened) != 0) {
    return cannot("examine", own.label);
  }
  // Whoever had the lock before may have published or removed it.
  const auto named = own.examine();
  if (!named || named->st_mode == 0 || named->st_ino != opened.st_ino) {
    return named ? Error(Errc::try_again) : named.error();
  }
  if (!created &&
      (!S_ISREG(opened.st_mode) || opened.st_nlink > 1 || !is_ours(opened, *own.directory))) {
    return in_the_way();
  }
  return Partial(std::move(goal), std::move(own.name), std::move(file), FileStamp::of(opened).size);
}

Partial::~Partial() {
  if (file_ && !name_.empty() && (discarded_ || size_ < worth_resuming)) {
    ::unlinkat(goal_.at(), name_.c_str(), 0);
  }
}

Status Partial::read(std::uint64_t offset, MutableBytes into) const {
  struct stat found{};
  return ::fstat(file_.get(), &found) == 0
             ? read_unchanged(file_, FileStamp::of(found), offset, into, goal_.label)
             : cannot("examine", goal_.label);
}

Status Partial::keep_first(std::uint64_t size) {
  if (size != size_ && ::ftruncate(file_.get(), static_cast<off_t>(size)) != 0) {
    return failed();
  }
  size_ = flushing_ = size;
  return {};
}

Status Partial::append(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(size_)));
    if (count <= 0) {
      return failed(count == 0 ? EIO : errno);
    }
    size_ += static_cast<std::size_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return size_ - flushing_ >= flush_step ? write_behind() : Status();
}

/// The disk works while the network does, and dirty pages never fill memory.
Status Partial::write_behind() {
  const auto flush = [this](std::uint64_t begin, std::uint64_t end, unsigned flags) {
    // A lost write is reported only once, so fsync would not tell of it again.
    return ::sync_file_range(file_.get(), static_cast<off_t>(begin),
                             static_cast<off_t>(end - begin), flags) == 0 ||
           errno == ENOSYS || errno == EINVAL || errno == EOPNOTSUPP;
  };
  const std::uint64_t begin = std::exchange(flushing_, size_);
  const bool flushed = flush(begin, size_, SYNC_FILE_RANGE_WRITE) &&
                       (begin < max_dirty ||
                        flush(begin - max_dirty, size_ - max_dirty, SYNC_FILE_RANGE_WAIT_BEFORE));
  return flushed ? Status() : failed();
}

Status Partial::complete(const Entry& entry) {
  mode_ = entry.mode;
  const Status plain = remove_acl(file_, goal_.label);
  return plain ? set_attributes(file_, mode_ | owner_only, entry.modified, goal_.label) : plain;
}

Result<bool> Partial::publish() {
  if (::renameat(goal_.at(), name_.c_str(), goal_.at(), goal_.name.c_str()) != 0) {
    return failed();
  }
  name_.clear();
  return (mode_ & owner_only) != owner_only && ::fchmod(file_.get(), mode_) == 0;
}

Error Partial::failed(int number) {
  discard();
  return cannot("write", goal_.label, number);
}

}  // namespace railyard::files
