#include "files/source.hpp"

namespace railyard::files {
namespace {

class DiskSource final : public Source {
 public:
  DiskSource(Listing listing, Root root, std::string top)
      : Source(std::move(listing)), root_(std::move(root)), top_(std::move(top)) {}

  Status read(const Extent& extent, MutableBytes into) override {
    const Entry& entry = page()[extent.entry];
    const std::string path = join_path(top_, entry.path);
    if (!file_ || path != open_path_) {
      open_path_ = path;
      file_ = root_.open(path, O_RDONLY | file_flags);
      if (!file_) {
        return root_.open_error(path);
      }
      if (entry.size > max_batch_size) {
        (void)::posix_fadvise(file_.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
      }
    }
    return read_unchanged(file_, stamp_of(extent.entry), extent.offset, into, root_.label(path));
  }

 private:
  Root root_;
  std::string top_;
  std::string open_path_;
  Fd file_;
};

}  // namespace

Result<Buffer> Source::list() {
  Listing::EncodedPage next = listing_.take_page();
  Buffer encoded = encode_page(next.inodes.size(), next.entries.bytes());
  auto page = decode_page(encoded);
  if (!page) {
    return page.error();
  }
  page_ = std::move(*page);
  inodes_ = std::move(next.inodes);
  return encoded;
}

Result<std::unique_ptr<Source>> open_disk_source(const Root& root, const Begin& begin,
                                                 const std::stop_token& stop) {
  auto listing = Listing::scan(root, begin, stop);
  if (!listing) {
    return listing.error();
  }
  return std::make_unique<DiskSource>(std::move(*listing), root, begin.path);
}

}  // namespace railyard::files
