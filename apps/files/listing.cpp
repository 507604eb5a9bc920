#include "files/listing.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>

#include "files/acl.hpp"
#include "files/partial.hpp"

namespace railyard::files {
namespace {

constexpr std::size_t full_page_size = max_packet_size / 2;
constexpr std::size_t max_listing_size = 256 * mib;

class Scanner {
 public:
  Scanner(const Root& root, const Begin& begin, Listing& listing)
      : root_(root), top_(begin.path), follow_links_(begin.follow_links), listing_(listing) {}

  Status run(const struct stat& top, const std::stop_token& stop) {
    Status status = add("", top, Via::link);
    while (status && !stack_.empty()) {
      if (stop.stop_requested()) {
        return Error(Errc::cancelled);
      }
      if (Directory& directory = stack_.back(); directory.next < directory.names.size()) {
        status = visit(join_path(directory.path, directory.names[directory.next++]));
      } else {
        stack_.pop_back();
        open_.reset();
      }
    }
    return status;
  }

 private:
  /// How an entry is reached. The top counts as a link, since it may be one.
  enum class Via : std::uint8_t { name, link };

  struct Directory {
    std::string path;
    dev_t device;
    ino_t inode;
    /// The size of the part of `path` that ends with the last link followed.
    std::size_t link_end;
    std::vector<std::string> names{};
    std::size_t next = 0;

    [[nodiscard]] bool is(const struct stat& found) const {
      return found.st_dev == device && found.st_ino == inode;
    }
  };

  /// Only one is open at a time, so depth costs no descriptors. A link that has taken the place of
  /// a directory meanwhile must not lead the scan out of the copy.
  Status reopen_directory() {
    const Directory& directory = stack_.back();
    open_ = root_.open(whole(directory.path), directory_flags);
    struct stat found{};
    if (!open_ || ::fstat(open_.get(), &found) != 0) {
      return root_.open_error(whole(directory.path));
    }
    return directory.is(found)
               ? Status()
               : fail(Errc::system, "{} changed during the copy; copy it when nothing changes it",
                      quote_path(label(directory.path)));
  }

  [[nodiscard]] Result<Fd> open_entry(const std::string& path, int flags, Via via) const {
    const std::string name(name_of(path));
    const std::string from_root = whole(path);
    Fd file = via == Via::link ? root_.open(from_root, flags)
                               : Fd(::openat(open_.get(), name.c_str(), flags | O_NOFOLLOW));
    return file ? Result<Fd>(std::move(file)) : root_.open_error(from_root);
  }

  Status visit(const std::string& path) {
    const std::string name(name_of(path));
    if (is_unfinished(name)) {
      return {};
    }
    if (whole(path).size() >= PATH_MAX) {
      return cannot("copy", label(path), ENAMETOOLONG);
    }
    if (auto opened = open_ ? Status() : reopen_directory(); !opened) {
      return opened;
    }
    struct stat found{};
    if (::fstatat(open_.get(), name.c_str(), &found, AT_SYMLINK_NOFOLLOW) != 0) {
      const int number = errno;
      return cannot("examine", label(path), number);
    }
    return S_ISLNK(found.st_mode) ? add_link(path, name, found) : add(path, found, Via::name);
  }

  Status add(const std::string& path, const struct stat& found, Via via) {
    if (S_ISDIR(found.st_mode)) {
      return add_directory(path, via);
    }
    if (!S_ISREG(found.st_mode)) {
      return leave_out(path, "it is a special file");
    }
    const auto file = open_entry(path, O_RDONLY | file_flags, via);
    const auto mode = file ? mode_without_acl(*file, found.st_mode, label(path)) : file.error();
    const FileStamp stamp = FileStamp::of(found);
    return mode ? listing_.add({Kind::file, *mode, stamp.size, stamp.modified, path}, stamp.inode)
                : mode.error();
  }

  Status add_directory(const std::string& path, Via via) {
    auto opened = open_entry(path, directory_flags, via);
    struct stat found{};
    if (!opened || ::fstat(opened->get(), &found) != 0) {
      return opened ? root_.open_error(whole(path)) : opened.error();
    }
    const std::size_t link_end = via == Via::link ? path.size() : stack_.back().link_end;
    const auto is_it = [&](const Directory& above) { return above.is(found); };
    if (link_end > 0 && std::ranges::any_of(stack_, is_it)) {
      return leave_out(path, "links lead from it back to itself");
    }
    const auto mode = mode_without_acl(*opened, found.st_mode, label(path));
    auto names = mode ? names_in(*opened, label(path)) : mode.error();
    if (!names) {
      return names.error();
    }
    stack_.push_back({path, found.st_dev, found.st_ino, link_end, std::move(*names)});
    open_ = std::move(*opened);
    return listing_.add({Kind::directory, *mode, 0, FileStamp::of(found).modified, path});
  }

  Status add_link(const std::string& path, const std::string& name, const struct stat& link) {
    std::array<char, PATH_MAX> buffer;
    const ssize_t size = ::readlinkat(open_.get(), name.c_str(), buffer.data(), buffer.size());
    if (size < 0) {
      const int number = errno;
      return cannot("read", label(path), number);
    }
    const std::string target(buffer.data(), static_cast<std::size_t>(size));
    // Above a link that was followed, `..` leads elsewhere in the copy than in the source.
    const std::size_t link_end = stack_.back().link_end;
    if (stays_inside(path.substr(link_end == 0 ? 0 : link_end + 1), target)) {
      return listing_.add({Kind::link, 0, 0, FileStamp::of(link).modified, path, target});
    }
    struct stat found{};
    if (!root_.examine(whole(path), found)) {
      return leave_out(path, errno == EXDEV ? "it is a link that leads out of the export"
                                            : "it is a link that fails: " + errno_text(errno));
    }
    // All that an export holds is on offer anyway, which is not so for the user's own files.
    if (follow_links_ ||
        (S_ISREG(found.st_mode) && (root_.is_export() || is_in_copy(path, found)))) {
      return add(path, found, Via::link);
    }
    return leave_out(path, S_ISREG(found.st_mode) || S_ISDIR(found.st_mode)
                               ? "it is a link that leads out of the copy; follow it with -L"
                               : "it is a link to a special file");
  }

  /// Whether the local link at `path`, which led to `found`, ends within the copy after all, as an
  /// absolute one can.
  [[nodiscard]] bool is_in_copy(const std::string& path, const struct stat& found) const {
    std::error_code error;
    const std::string top = std::filesystem::canonical(top_, error) / "";
    const std::string target = error ? "" : std::filesystem::canonical(whole(path), error);
    struct stat there{};
    return !error && target.starts_with(top) && ::lstat(target.c_str(), &there) == 0 &&
           there.st_dev == found.st_dev && there.st_ino == found.st_ino;
  }

  Status leave_out(const std::string& path, std::string reason) {
    return listing_.add({.kind = Kind::left_out, .path = path, .text = std::move(reason)});
  }

  [[nodiscard]] std::string whole(std::string_view path) const { return join_path(top_, path); }
  [[nodiscard]] std::string label(std::string_view path) const { return root_.label(whole(path)); }

  const Root& root_;
  const std::string& top_;
  bool follow_links_;
  Listing& listing_;
  std::vector<Directory> stack_;
  Fd open_;  ///< the last of `stack_`, or closed
};

}  // namespace

Result<Listing> Listing::scan(const Root& root, const Begin& begin, const std::stop_token& stop) {
  struct stat top{};
  if (!root.examine(begin.path, top)) {
    return root.open_error(begin.path);
  }
  if (S_ISDIR(top.st_mode) && !begin.recursive) {
    return fail(Errc::invalid_argument, "{} is a directory; copy it with -r",
                quote_path(root.label(begin.path)));
  }
  if (!S_ISDIR(top.st_mode) && !S_ISREG(top.st_mode)) {
    return wrong_kind(root.label(begin.path), top.st_mode, "a regular file");
  }
  Listing listing;
  const Status scanned = Scanner(root, begin, listing).run(top, stop);
  return scanned ? Result<Listing>(std::move(listing)) : scanned.error();
}

Status Listing::add(const Entry& entry, const Inode& inode) {
  if (pages_.empty() || pages_.back().inodes.size() == max_page_entries ||
      pages_.back().entries.bytes().size() >= full_page_size) {
    size_ += pages_.empty() ? 0 : pages_.back().entries.bytes().size();
    if (size_ >= max_listing_size) {
      return fail(Errc::too_large, "the list of files takes more than {}; copy a part at a time",
                  format_size(max_listing_size));
    }
    pages_.emplace_back();
  }
  append_entry(pages_.back().entries, entry);
  pages_.back().inodes.push_back(inode);
  totals_.bytes += entry.size;
  totals_.files += entry.kind == Kind::file ? 1 : 0;
  return {};
}

Listing::EncodedPage Listing::take_page() {
  if (pages_.empty()) {
    return {};
  }
  EncodedPage page = std::move(pages_.front());
  pages_.pop_front();
  return page;
}

}  // namespace railyard::files
