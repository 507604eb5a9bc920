#pragma once

#include <deque>
#include <stop_token>

#include "files/root.hpp"

namespace railyard::files {

/// All that a source will send, found before it sends anything: so the total is known, most
/// errors come first, and a directory can be copied into itself.
class Listing {
 public:
  struct EncodedPage {
    Encoder entries;
    std::vector<Inode> inodes;  ///< one for each entry
  };

  /// Depth first, and each directory in the order of its names.
  static Result<Listing> scan(const Root& root, const Begin& begin, const std::stop_token& stop);

  Status add(const Entry& entry, const Inode& inode = {});
  [[nodiscard]] Totals totals() const { return totals_; }
  /// Empty after the last.
  EncodedPage take_page();

 private:
  std::deque<EncodedPage> pages_;
  Totals totals_;
  std::size_t size_ = 0;
};

}  // namespace railyard::files
