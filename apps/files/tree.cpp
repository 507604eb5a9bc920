#include "files/tree.hpp"

#include <array>
#include <cstdio>

#include "base/random.hpp"
#include "files/acl.hpp"

namespace railyard::files {
namespace {

/// An earlier copy may have made the directory read-only. If this fails, so will what follows.
void make_writable(const Place& place, mode_t mode) {
  if ((mode & S_IRWXU) != S_IRWXU) {
    (void)::fchmodat(place.at(), place.name.c_str(), (mode & ALLPERMS) | S_IRWXU,
                     AT_SYMLINK_NOFOLLOW);
  }
}

Result<std::shared_ptr<const Fd>> open_without_following(const Place& place) {
  Fd directory(::openat(place.at(), place.name.c_str(), directory_flags | O_NOFOLLOW));
  if (!directory) {
    return cannot("open", place.label);
  }
  return std::make_shared<const Fd>(std::move(directory));
}

Status remove_all(const Place& place) {
  const auto found = place.examine();
  if (!found || found->st_mode == 0) {
    return found ? Status() : found.error();
  }
  const bool is_directory = S_ISDIR(found->st_mode);
  if (is_directory) {
    make_writable(place, found->st_mode);
    const auto directory = open_without_following(place);
    const auto names = directory ? names_in(**directory, place.label) : directory.error();
    if (!names) {
      return names.error();
    }
    for (const std::string& name : *names) {
      if (auto removed = remove_all({*directory, name, join_path(place.label, name)}); !removed) {
        return removed;
      }
    }
  }
  return ::unlinkat(place.at(), place.name.c_str(), is_directory ? AT_REMOVEDIR : 0) == 0
             ? Status()
             : cannot("remove", place.label);
}

/// What both allow. The sticky bit forbids, so either one can set it.
mode_t narrower_of(mode_t first, mode_t second) {
  return (first & second & ACCESSPERMS) | ((first | second) & S_ISVTX);
}

/// Bits such as an inherited set-group-ID stay.
Status set_directory_attributes(const Place& inside, mode_t mode, Time modified) {
  const auto found = inside.examine();
  return found ? set_attributes(*inside.directory,
                                (found->st_mode & ALLPERMS & ~permission_bits) | mode, modified,
                                inside.label)
               : found.error();
}

bool may_replace(Kind kind, mode_t mode) {
  return mode == 0 || (kind == Kind::directory ? S_ISDIR(mode) : S_ISREG(mode) || S_ISLNK(mode));
}

}  // namespace

Result<struct stat> Tree::admit(const Entry& entry) {
  const bool is_top = open_.empty();
  while (!is_top && open_.back().entry.path != parent_of(entry.path)) {
    leave_last();
  }
  const auto place = is_top ? top_ : place_of(entry.path);
  if (!place) {
    return place.error();
  }
  const struct stat nothing{};
  if (entry.kind == Kind::left_out) {
    return nothing;
  }
  auto found = !is_top && in_new_directory() ? nothing : place->examine();
  if (found && !may_replace(entry.kind, found->st_mode)) {
    const std::string_view wanted =
        entry.kind == Kind::directory ? "a directory" : "a regular file";
    const Status removed =
        hidden_ ? remove_all(*place) : wrong_kind(place->label, found->st_mode, wanted);
    found = removed ? Result<struct stat>(nothing) : removed.error();
  }
  if (!is_top) {
    open_.back().unlisted.erase(place->name);
  }
  if (!found || entry.kind != Kind::directory) {
    return found;
  }
  const Status entered = enter(entry, *place, *found);
  return entered ? found : entered.error();
}

Status Tree::enter(const Entry& entry, const Place& place, const struct stat& found) {
  Directory& directory = open_.emplace_back(Directory{entry, found.st_mode == 0});
  if (directory.is_new && ::mkdirat(place.at(), place.name.c_str(), S_IRWXU) != 0) {
    return cannot("create", join_path(label_, entry.path));
  }
  if (!directory.is_new && place.name != ".") {
    make_writable(place, found.st_mode);
  }
  const auto opened = open_directory(entry.path);
  if (!opened) {
    return opened.error();
  }
  if (hidden_ && !directory.is_new) {
    const auto names = names_in(**opened, place.label);
    if (!names) {
      return names.error();
    }
    directory.unlisted.insert(names->begin(), names->end());
  }
  const Place inside{*opened, ".", place.label};
  const Status restricted = is_copy(entry) ? restrict_access(directory, inside, found) : Status();
  return restricted ? committer_.prepare(inside) : restricted;
}

/// Group and others get their final rights before any file arrives. So no file is ever more exposed
/// than in the source, and a copy that is resumed does not find its own directories closed.
Status Tree::restrict_access(Directory& directory, const Place& inside,
                             const struct stat& found) const {
  Entry& entry = directory.entry;
  if (!directory.is_new && !hidden_) {
    entry.mode = narrower_of(entry.mode, found.st_mode);
  } else if (auto plain = remove_acl(*inside.directory, inside.label); !plain) {
    return plain;
  }
  return hidden_ ? Status()
                 : set_directory_attributes(inside, entry.mode | S_IRWXU, entry.modified);
}

/// A directory that only takes the source's contents is not a copy of it.
bool Tree::is_copy(const Entry& entry) const { return !entry.path.empty() || top_.name != "."; }

void Tree::leave_last() {
  left_.push_back(std::move(open_.back()));
  open_.pop_back();
}

Result<Place> Tree::place_of(const std::string& path) {
  const auto directory = open_directory(parent_of(path));
  if (!directory) {
    return directory.error();
  }
  return Place{*directory, path.empty() ? "." : std::string(name_of(path)),
               join_path(label_, path)};
}

/// A name at a time, from the directory that was wanted last if that is on the way.
Result<std::shared_ptr<const Fd>> Tree::open_directory(std::string_view path) {
  if (!top_directory_) {
    auto top = open_without_following(top_);
    if (!top) {
      return top;
    }
    top_directory_ = last_directory_ = *top;
  }
  if (path != last_path_ && !path.starts_with(last_path_ + '/')) {
    last_directory_ = top_directory_;
    last_path_.clear();
  }
  while (last_path_.size() < path.size()) {
    const std::string_view next = path.substr(0, path.find('/', last_path_.size() + 1));
    auto opened = open_without_following(
        {last_directory_, std::string(name_of(next)), join_path(label_, next)});
    if (!opened) {
      return opened;
    }
    last_directory_ = *opened;
    last_path_ = next;
  }
  return last_directory_;
}

Status Tree::make_link(const Entry& entry) {
  const auto place = place_of(entry.path);
  if (!place) {
    return place.error();
  }
  const int at = place->at();
  const char* const name = place->name.c_str();
  if (::symlinkat(entry.text.c_str(), at, name) != 0) {
    if (errno != EEXIST) {
      return cannot("create", place->label);
    }
    // Only a rename replaces what is there in one step.
    const Place spare =
        Place{place->directory, std::to_string(random_value<std::uint64_t>()), place->label}
            .unfinished_file();
    if (::symlinkat(entry.text.c_str(), at, spare.name.c_str()) != 0 ||
        ::renameat(at, spare.name.c_str(), at, name) != 0) {
      const int number = errno;
      ::unlinkat(at, spare.name.c_str(), 0);
      return cannot("replace", place->label, number);
    }
  }
  const std::array<timespec, 2> times{
      {{0, UTIME_OMIT}, {entry.modified.seconds, entry.modified.nanoseconds}}};
  (void)::utimensat(at, name, times.data(), AT_SYMLINK_NOFOLLOW);  // not every file system can
  return {};
}

Status Tree::settle() {
  for (const Directory& directory : std::exchange(left_, {})) {
    if (auto settled = settle(directory); !settled) {
      return settled;
    }
  }
  return {};
}

Status Tree::settle_all() {
  while (open_.size() > 1) {
    leave_last();
  }
  return settle();
}

Status Tree::settle_top() { return settle(open_.front()); }

Status Tree::settle(const Directory& directory) {
  const Entry& entry = directory.entry;
  const std::string label = join_path(label_, entry.path);
  const auto opened = open_directory(entry.path);
  if (!opened) {
    return opened.error();
  }
  for (const std::string& name : directory.unlisted) {
    if (auto removed = remove_all({*opened, name, join_path(label, name)}); !removed) {
      return removed;
    }
  }
  const Place place{*opened, ".", label};
  const Status set =
      is_copy(entry) ? set_directory_attributes(place, entry.mode, entry.modified) : Status();
  return set ? committer_.sync(place, **opened) : set;
}

}  // namespace railyard::files
