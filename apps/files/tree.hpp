#pragma once

#include <optional>
#include <set>

#include "files/committer.hpp"

namespace railyard::files {

/// The directories and links that a sink makes. No link in it is ever followed, so nothing outside
/// it can be reached, whatever it held before.
class Tree : Immovable {
 public:
  /// A `hidden` tree is one that only copies have written, and ends up with only what is listed.
  Tree(Place top, std::string label, bool hidden, Committer& committer)
      : top_(std::move(top)), label_(std::move(label)), hidden_(hidden), committer_(committer) {}

  /// Takes each entry of the listing in turn, and makes it if it is a directory. Returns what has
  /// its place, with a mode of 0 if nothing does.
  Result<struct stat> admit(const Entry& entry);
  /// Whether this copy made the directory of the entry that was admitted last.
  [[nodiscard]] bool in_new_directory() const { return open_.back().is_new; }
  /// For the empty path, `.` in the top.
  Result<Place> place_of(const std::string& path);
  Status make_link(const Entry& entry);

  // These give directories their modes and times, so the files in them must have their names.

  /// Those that the listing has left.
  Status settle();
  /// Those beneath the top.
  Status settle_all();
  Status settle_top();

 private:
  struct Directory {
    Entry entry;
    bool is_new = false;
    std::set<std::string, std::less<>> unlisted{};
  };

  Result<std::shared_ptr<const Fd>> open_directory(std::string_view path);
  Status enter(const Entry& entry, const Place& place, const struct stat& found);
  Status restrict_access(Directory& directory, const Place& inside, const struct stat& found) const;
  [[nodiscard]] bool is_copy(const Entry& entry) const;
  void leave_last();
  Status settle(const Directory& directory);

  Place top_;
  std::string label_;
  bool hidden_;
  Committer& committer_;
  std::vector<Directory> open_;  ///< from the top to where the listing is
  std::vector<Directory> left_;
  std::shared_ptr<const Fd> top_directory_;
  std::shared_ptr<const Fd> last_directory_;
  std::string last_path_;
};

}  // namespace railyard::files
