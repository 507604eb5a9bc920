#include "files/listing.hpp"

#include <array>
#include <climits>

#include "files/partial.hpp"

namespace railyard::files {
namespace {

constexpr std::size_t full_page_size = max_packet_size / 2;
constexpr std::size_t max_listing_size = 256 * mib;

class Scanner {
 public:
  Scanner(const Root& root, const std::string& top, Listing& listing)
      : root_(root), top_(top), listing_(listing) {}

  Status run(const struct stat& top, const std::stop_token& stop) {
    Status status = add("", top);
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
  struct Directory {
    std::string path;
    std::vector<std::string> names{};
    std::size_t next = 0;
  };

  /// Only one is open at a time, so depth costs no descriptors.
  Status open_directory() {
    const std::string& path = stack_.back().path;
    open_ = root_.open(whole(path), directory_flags | (path.empty() ? 0 : O_NOFOLLOW));
    return open_ ? Status() : root_.open_error(whole(path));
  }

  Status visit(const std::string& path) {
    const std::string name(name_of(path));
    if (is_unfinished(name)) {
      return {};
    }
    if (whole(path).size() >= PATH_MAX) {
      return cannot("copy", label(path), ENAMETOOLONG);
    }
    if (auto opened = open_ ? Status() : open_directory(); !opened) {
      return opened;
    }
    struct stat found{};
    if (::fstatat(open_.get(), name.c_str(), &found, AT_SYMLINK_NOFOLLOW) != 0) {
      const int number = errno;
      return cannot("examine", label(path), number);
    }
    return S_ISLNK(found.st_mode) ? add_link(path, name, found) : add(path, found);
  }

  Status add(const std::string& path, const struct stat& found) {
    const Stamp stamp = Stamp::of(found);
    if (S_ISREG(found.st_mode)) {
      return listing_.add({Kind::file, found.st_mode, stamp.size, stamp.modified, path},
                          stamp.changed);
    }
    if (!S_ISDIR(found.st_mode)) {
      return leave_out(path, "it is a special file");
    }
    stack_.push_back({path});
    const Status opened = open_directory();
    auto names = opened ? names_in(open_, label(path)) : opened.error();
    if (!names) {
      return names.error();
    }
    stack_.back().names = std::move(*names);
    return listing_.add({Kind::directory, found.st_mode, 0, stamp.modified, path});
  }

  Status add_link(const std::string& path, const std::string& name, const struct stat& link) {
    std::array<char, PATH_MAX> buffer;
    const ssize_t size = ::readlinkat(open_.get(), name.c_str(), buffer.data(), buffer.size());
    if (size < 0) {
      const int number = errno;
      return cannot("read", label(path), number);
    }
    const std::string target(buffer.data(), static_cast<std::size_t>(size));
    if (stays_inside(path, target)) {
      return listing_.add({Kind::link, 0, 0, Stamp::of(link).modified, path, target});
    }
    struct stat found{};
    if (!root_.examine(whole(path), found)) {
      return leave_out(path, errno == EXDEV ? "it is a link that leads out of the export"
                                            : "it is a link that fails: " + errno_text(errno));
    }
    return S_ISREG(found.st_mode)
               ? add(path, found)
               : leave_out(path, "it is a link out of the copy, and not to a regular file");
  }

  Status leave_out(const std::string& path, std::string reason) {
    return listing_.add({.kind = Kind::left_out, .path = path, .text = std::move(reason)});
  }

  [[nodiscard]] std::string whole(std::string_view path) const { return join_path(top_, path); }
  [[nodiscard]] std::string label(std::string_view path) const { return root_.label(whole(path)); }

  const Root& root_;
  const std::string& top_;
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
  const Status scanned = Scanner(root, begin.path, listing).run(top, stop);
  return scanned ? Result<Listing>(std::move(listing)) : scanned.error();
}

Status Listing::add(const Entry& entry, Time changed) {
  if (pages_.empty() || pages_.back().change_times.size() == max_page_entries ||
      pages_.back().entries.bytes().size() >= full_page_size) {
    size_ += pages_.empty() ? 0 : pages_.back().entries.bytes().size();
    if (size_ >= max_listing_size) {
      return fail(Errc::too_large, "the list of files takes more than {}; copy a part at a time",
                  format_size(max_listing_size));
    }
    pages_.emplace_back();
  }
  append_entry(pages_.back().entries, entry);
  pages_.back().change_times.push_back(changed);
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
