#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include <railyard/pages.hpp>

#include "memory/key.hpp"

namespace railyard {

/// Finds a page by its index among runs of equal pages. The runs name their regions or keys by
/// their places in a list of the owner's.
class PageTable {
 public:
  struct Page {
    std::size_t memory;
    std::uint64_t offset;
    std::size_t size;
  };

  [[nodiscard]] std::size_t size() const { return size_; }
  /// Appends `count` pages that begin with `first`, if they fit in `memory_size` bytes.
  Status append(const Page& first, std::size_t count, std::uint64_t memory_size);

  /// `index` is less than `size()`.
  [[nodiscard]] Page at(PageIndex index) const {
    const Run& run = run_length_ != 0
                         ? runs_[index / run_length_]
                         : *(std::ranges::upper_bound(runs_, index, {}, &Run::start) - 1);
    return {run.first.memory, run.first.offset + (index - run.start) * run.first.size,
            run.first.size};
  }
  [[nodiscard]] Error lacks(PageIndex index) const;

 private:
  struct Run {
    PageIndex start;
    Page first;
  };

  std::vector<Run> runs_;
  PageIndex size_ = 0;
  PageIndex run_length_ = 0;  ///< 0 unless all runs have the same, which spares a search
};

/// A `PageList`'s state.
struct LocalPages {
  /// Keeps one of the regions for a transfer or lease. It fails if that has been destroyed.
  [[nodiscard]] Result<std::shared_ptr<RegionCore>> lock(std::size_t memory) const;

  PageTable table;
  std::vector<std::weak_ptr<RegionCore>> regions;  ///< each once
};

/// A `RemotePageList`'s state.
struct RemotePages {
  PageTable table;
  std::vector<KeyFields> keys;
};

const LocalPages& pages_of(const PageList& list);
const RemotePages& pages_of(const RemotePageList& list);

}  // namespace railyard
