#pragma once

#include <memory>
#include <string>

#include "files/disk.hpp"

namespace railyard::files {

/// A name in a directory that is open for reading.
struct Place {
  std::shared_ptr<const Fd> directory;
  std::string name;
  std::string label;

  [[nodiscard]] int at() const { return directory->get(); }
  /// Does not follow a link. The mode is 0 if nothing has the name.
  [[nodiscard]] Result<struct stat> examine() const;
  /// Where a file or a directory lies until it is whole, in this copy and in any later one.
  [[nodiscard]] Place unfinished_file() const;
  [[nodiscard]] Place unfinished_tree() const;
};

/// Whether it is such a name.
bool is_unfinished(std::string_view name);
/// False if this user cannot have made it: in a shared directory, others can foresee such names.
bool is_ours(const struct stat& found, const Fd& directory);

/// The file that will take a place when it is whole. It is locked, so only one copy has it.
/// Unless it is published, it stays behind for a later copy if it is worth resuming.
class Partial {
 public:
  static constexpr std::uint64_t worth_resuming = mib;

  /// Creates it, or takes over what an earlier copy left. "Try again" while another copy has it.
  static Result<Partial> open(Place goal);

  Partial(Partial&&) = default;
  Partial& operator=(Partial&&) = delete;
  Partial(const Partial&) = delete;
  Partial& operator=(const Partial&) = delete;
  ~Partial();

  [[nodiscard]] const Place& goal() const { return goal_; }
  [[nodiscard]] const Fd& file() const { return file_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }

  Status read(std::uint64_t offset, MutableBytes into) const;

  // A failure of these discards it: after a lost write, the cache would show what the disk lacks.
  Status keep_first(std::uint64_t size);
  Status append(Bytes bytes);
  /// Gives it the entry's mode and time. Until it is published, its owner can still open it.
  Status complete(const Entry& entry);
  /// Renames it, which must wait until it is on disk. True if its mode changed then.
  Result<bool> publish();

  /// It will be removed, whatever its size.
  void discard() { discarded_ = true; }

 private:
  Partial(Place goal, std::string name, Fd file, std::uint64_t size)
      : goal_(std::move(goal)), name_(std::move(name)), file_(std::move(file)), size_(size) {}

  Status write_behind();
  Error failed(int number = errno);

  Place goal_;
  std::string name_;  ///< empty once it is published
  Fd file_;
  std::uint64_t size_;
  std::uint64_t flushing_ = 0;  ///< up to here the disk has been told to write
  mode_t mode_ = 0;
  bool discarded_ = false;
};

}  // namespace railyard::files
