#pragma once

#include <memory>

#include "base/immovable.hpp"
#include "files/listing.hpp"

namespace railyard::files {

/// The end of a copy that is read. It works through its listing a page at a time.
class Source : Immovable {
 public:
  explicit Source(Listing listing) : listing_(std::move(listing)) {}
  virtual ~Source() = default;

  [[nodiscard]] Totals totals() const { return listing_.totals(); }
  [[nodiscard]] const Page& page() const { return page_; }
  /// Goes on to the next page, and returns it as it travels.
  Result<Buffer> list();
  /// The bytes that the file had when it was listed, or an error. `extent` lies within the page.
  virtual Status read(const Extent& extent, MutableBytes into) = 0;

 protected:
  [[nodiscard]] FileStamp stamp_of(std::size_t entry) const {
    return {page_[entry].size, page_[entry].modified, inodes_[entry]};
  }

 private:
  Listing listing_;
  Page page_;
  std::vector<Inode> inodes_;
};

Result<std::unique_ptr<Source>> open_disk_source(const Root& root, const Begin& begin,
                                                 const std::stop_token& stop);

}  // namespace railyard::files
