#include "files/disk_sink.hpp"

#include <cstdio>
#include <filesystem>

#include "files/acl.hpp"
#include "files/tree.hpp"

namespace railyard::files {
namespace {

constexpr std::size_t many_entries = 16;
/// Each is open from the offer until it is written.
constexpr std::size_t max_adopted = 80;

/// What the top of the copy will be called.
Result<Place> find_goal(const Root& root, const Begin& begin, Kind kind) {
  std::string path = begin.path;
  if (root.open(path, O_PATH | O_DIRECTORY)) {
    path = join_path(path, begin.source_name);
  } else if (path.ends_with('/') && kind == Kind::file) {
    return root.open_error(path);
  }
  path.erase(path.find_last_not_of('/') + 1);
  if (!root.open(path, O_PATH) && errno != ENOENT) {
    return root.open_error(path);
  }
  // The user's own link is followed, where a peer's would be refused.
  if (std::error_code error; !root.is_export() && std::filesystem::is_symlink(path, error)) {
    const std::string target = std::filesystem::canonical(path, error);
    path = error ? path : target;
  }
  const std::string name(name_of(path));
  const std::string parent = path.substr(0, path.size() - name.size());
  Fd directory = root.open(parent, directory_flags);
  if (!directory) {
    return root.open_error(parent);
  }
  if (is_unfinished(name)) {
    return fail(Errc::invalid_argument,
                "names such as {} are for unfinished copies; choose another", quote_path(name));
  }
  return Place{std::make_shared<const Fd>(std::move(directory)), name,
               root.label(name == "." ? parent : path)};
}

/// Whole seconds, since some file systems keep no more. A file with other names is not touched.
bool looks_finished(const Place& place, const struct stat& found, const Entry& entry) {
  const FileStamp stamp = FileStamp::of(found);
  return S_ISREG(found.st_mode) && found.st_nlink == 1 && stamp.size == entry.size &&
         stamp.size > 0 && stamp.modified.seconds == entry.modified.seconds &&
         ::faccessat(place.at(), place.name.c_str(), R_OK, 0) == 0;
}

class DiskSink final : public Sink {
 public:
  DiskSink(Root root, Begin begin, std::stop_token stop)
      : Sink(begin.recursive),
        root_(std::move(root)),
        begin_(std::move(begin)),
        stop_(std::move(stop)) {}

 private:
  Result<std::uint64_t> admit(std::uint32_t index) override {
    const Entry& entry = page()[index];
    if (index == many_entries) {
      committer_.expect_many();
    }
    const auto found = entry.path.empty() ? admit_top(entry) : tree_->admit(entry);
    if (!found) {
      return found.error();
    }
    const bool may_hold = entry.kind == Kind::file && !(tree_ && tree_->in_new_directory());
    return may_hold ? find_held(index, *found) : 0;
  }

  Result<struct stat> admit_top(const Entry& entry) {
    auto goal = find_goal(root_, begin_, entry.kind);
    auto found = goal ? goal->examine() : goal.error();
    if (!found) {
      return found;
    }
    goal_ = std::move(*goal);
    if (entry.kind == Kind::file) {
      const bool fits = found->st_mode == 0 || S_ISREG(found->st_mode);
      return fits ? found : wrong_kind(goal_.label, found->st_mode, "a regular file");
    }
    if (found->st_mode == 0) {
      const Status locked = lock_top(goal_);
      found = locked ? goal_.examine() : locked.error();  // another copy may have made it
    }
    if (!found) {
      return found;
    }
    const Status opened = found->st_mode == 0 ? open_hidden_tree(entry) : open_tree(entry);
    return opened ? found : opened.error();
  }

  /// A new directory gets its name last. Otherwise the same command, given again to resume, would
  /// find it there and copy into it.
  Status open_hidden_tree(const Entry& entry) {
    const Place hidden = goal_.unfinished_tree();
    if (const auto old = hidden.examine();
        old && old->st_mode != 0 && !is_ours(*old, *hidden.directory)) {
      return fail(Errc::in_use, "another user's {} is in the way of {}; have it removed",
                  quote_path(hidden.label), quote_path(goal_.label));
    }
    hidden_ = true;
    const auto admitted = tree_.emplace(hidden, goal_.label, true, committer_).admit(entry);
    return admitted ? Status() : admitted.error();
  }

  Status open_tree(const Entry& entry) {
    const auto admitted = tree_.emplace(goal_, goal_.label, false, committer_).admit(entry);
    const auto inside = admitted ? tree_->place_of("") : admitted.error();
    return inside ? lock_top(*inside) : inside.error();
  }

  /// With a partial file that stays empty, since NFS does not share locks on directories.
  Status lock_top(const Place& place) {
    Status locked = lock(place, top_lock_);
    if (locked) {
      top_lock_->discard();
    }
    return locked;
  }

  Status lock(const Place& place, std::optional<Partial>& into) {
    return wait_for_other_copy(place.label, stop_, [&]() -> Status {
      auto partial = Partial::open(place);
      if (partial) {
        into.emplace(std::move(*partial));
        return {};
      }
      // The other copy may be waiting for a file that this one has.
      const Status released = partial.try_again() ? committer_.commit() : Status();
      return released ? partial.error() : released;
    });
  }

  /// A partial file, or else a finished one that looks like the source.
  Result<std::uint64_t> find_held(std::uint32_t index, const struct stat& found) {
    const Entry& entry = page()[index];
    const auto place = place_of(index);
    const auto left = place ? place->unfinished_file().examine() : place.error();
    if (!left) {
      return left.error();
    }
    if (left->st_mode != 0) {
      if (FileStamp::of(*left).size < Partial::worth_resuming || adopted_.size() >= max_adopted) {
        return 0;
      }
      // From here on, so that no other copy changes what is compared.
      std::optional<Partial>& partial = adopted_[index];
      const Status locked = lock(*place, partial);
      return locked ? Result<std::uint64_t>(std::min(partial->size(), entry.size)) : locked.error();
    }
    if (tree_ || !looks_finished(*place, found, entry)) {
      return hold_finished(index, *place, found);
    }
    // A tree has its lock already. Without one, another copy could change what is compared.
    const Status locked = lock_top(*place);
    const auto now = locked ? place->examine() : locked.error();
    return now ? Result<std::uint64_t>(hold_finished(index, *place, *now)) : now.error();
  }

  std::uint64_t hold_finished(std::uint32_t index, const Place& place, const struct stat& found) {
    if (!looks_finished(place, found, page()[index])) {
      return 0;
    }
    finished_.emplace(index, found);
    return page()[index].size;
  }

  Status read_held(const Extent& extent, MutableBytes into) override {
    if (const auto adopted = adopted_.find(extent.entry); adopted != adopted_.end()) {
      return adopted->second->read(extent.offset, into);
    }
    const auto place = place_of(extent.entry);
    const auto file = place ? read_finished(*place, extent, into) : place.error();
    return file ? Status() : file.error();
  }

  Result<Fd> read_finished(const Place& place, const Extent& extent, MutableBytes into) {
    Fd file(::openat(place.at(), place.name.c_str(), O_RDONLY | O_NOFOLLOW | file_flags));
    const Status read = file ? read_unchanged(file, FileStamp::of(finished_.at(extent.entry)),
                                              extent.offset, into, place.label)
                             : cannot("open", place.label);
    return read ? Result<Fd>(std::move(file)) : read.error();
  }

  Status begin_file(std::uint32_t index, std::uint64_t kept) override {
    if (auto adopted = adopted_.extract(index)) {
      current_.emplace(std::move(*adopted.mapped()));
      return current_->keep_first(kept);
    }
    const auto place = place_of(index);
    if (!place || kept > 0) {
      return place ? keep_finished(*place, index) : place.error();
    }
    if (!tree_) {
      top_lock_.reset();  // It has the name of the partial file.
    }
    const Status locked = lock(*place, current_);
    return locked ? current_->keep_first(0) : locked;
  }

  /// Whoever wrote it may not have synced it.
  Status keep_finished(const Place& place, std::uint32_t index) {
    const auto file = read_finished(place, {.entry = index}, {});
    if (!file) {
      return file.error();
    }
    const Entry& entry = page()[index];
    const struct stat& found = finished_.at(index);
    const bool alike =
        (found.st_mode & ALLPERMS) == entry.mode && FileStamp::of(found).modified == entry.modified;
    Status set = remove_acl(*file, place.label);
    set = set && !alike ? set_attributes(*file, entry.mode, entry.modified, place.label) : set;
    return set ? committer_.sync(place, *file) : set;
  }

  Status append(Bytes bytes) override { return current_->append(bytes); }

  Status end_file(std::uint32_t index) override {
    if (!current_) {
      return {};
    }
    Partial whole = std::move(*current_);
    current_.reset();
    const Status completed = whole.complete(page()[index]);
    return completed ? committer_.publish(std::move(whole)) : completed;
  }

  Status end_page() override {
    finished_.clear();
    Status status = committer_.commit();
    for (const Entry& entry : page()) {
      if (status && entry.kind == Kind::link) {
        status = tree_->make_link(entry);
      }
    }
    return status && tree_ ? tree_->settle() : status;
  }

  Status end_copy() override {
    if (auto settled = tree_ ? settle_tree() : Status(); !settled) {
      return settled;
    }
    if (hidden_ && ::renameat(goal_.at(), goal_.unfinished_tree().name.c_str(), goal_.at(),
                              goal_.name.c_str()) != 0) {
      return cannot("create", goal_.label);
    }
    top_lock_.reset();
    return sync_to_disk(*goal_.directory, goal_.label);
  }

  Status settle_tree() {
    Status status = tree_->settle_all();
    if (!hidden_) {
      top_lock_.reset();  // which changes the top's time
    }
    status = status ? tree_->settle_top() : status;
    return status ? committer_.flush() : status;
  }

  Result<Place> place_of(std::uint32_t index) {
    return tree_ ? tree_->place_of(page()[index].path) : goal_;
  }

  Root root_;
  Begin begin_;
  std::stop_token stop_;
  Place goal_;
  bool hidden_ = false;
  std::optional<Partial> top_lock_;  ///< the last to go
  Committer committer_;
  std::optional<Tree> tree_;
  // What earlier copies left of this page's files, by entry.
  std::map<std::uint32_t, std::optional<Partial>> adopted_;
  std::map<std::uint32_t, struct stat> finished_;
  std::optional<Partial> current_;  ///< none for a finished file that is kept
};

}  // namespace

std::unique_ptr<Sink> make_disk_sink(const Root& root, const Begin& begin, std::stop_token stop) {
  return std::make_unique<DiskSink>(root, begin, std::move(stop));
}

}  // namespace railyard::files
