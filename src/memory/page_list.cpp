#include "memory/page_list.hpp"

#include <unordered_map>

#include "base/errors.hpp"
#include "memory/region.hpp"

namespace railyard {
namespace {

template <class Pages, class List>
const Pages& pages_or_none(const List& list) {
  static const Pages none;
  return Access::is_empty(list) ? none : Access::shared<Pages>(list);
}

}  // namespace

Status PageTable::append(const Page& first, std::size_t count, std::uint64_t memory_size) {
  if (first.size == 0) {
    return fail(Errc::invalid_argument, "a run of pages needs a page_size");
  }
  if (first.offset > memory_size || count > (memory_size - first.offset) / first.size) {
    return fail(Errc::out_of_range, "{} pages of {} bytes at offset {} do not fit in {} bytes",
                count, first.size, first.offset, memory_size);
  }
  if (count > UINT32_MAX - size_) {
    return fail(Errc::too_large, "a list can have {} pages; make several", UINT32_MAX);
  }
  if (count != 0) {
    run_length_ = runs_.empty() || count == run_length_ ? static_cast<PageIndex>(count) : 0;
    runs_.push_back({size_, first});
    size_ += static_cast<PageIndex>(count);
  }
  return {};
}

Error PageTable::lacks(PageIndex index) const {
  return fail(Errc::out_of_range, "a list of {} pages has no page {}", size_, index);
}

Result<std::shared_ptr<RegionCore>> LocalPages::lock(std::size_t memory) const {
  std::shared_ptr<RegionCore> region = regions[memory].lock();
  if (!region || !region->token().valid()) {
    return fail(Errc::invalid_argument,
                "a page's region has been destroyed; keep the regions of a list while it is used");
  }
  return region;
}

const LocalPages& pages_of(const PageList& list) { return pages_or_none<LocalPages>(list); }

const RemotePages& pages_of(const RemotePageList& list) { return pages_or_none<RemotePages>(list); }

Result<PageList> PageList::create(std::span<const PageRun> runs) {
  const auto pages = std::make_shared<LocalPages>();
  std::unordered_map<const RegionCore*, std::size_t> places;
  for (const PageRun& run : runs) {
    RegionCore* const region = run.region != nullptr ? Access::core(*run.region) : nullptr;
    if (region == nullptr || &region->domain() != &Access::core(*runs.front().region)->domain()) {
      return fail(Errc::invalid_argument, "each run of pages needs a region, and all of one node");
    }
    const auto [place, is_new] = places.try_emplace(region, pages->regions.size());
    if (is_new) {
      pages->regions.push_back(region->enter_page_list());
    }
    if (const Status added = pages->table.append({place->second, run.offset, run.page_size},
                                                 run.count, region->bytes().size());
        !added) {
      return added.error();
    }
  }
  return Access::share<PageList>(pages);
}

std::size_t PageList::size() const noexcept { return pages_of(*this).table.size(); }

Result<RemotePageList> RemotePageList::create(std::span<const RemotePageRun> runs) {
  const auto pages = std::make_shared<RemotePages>();
  const Key* previous = nullptr;
  for (const RemotePageRun& run : runs) {
    if (run.key == nullptr || fields_of(*run.key).version != KeyFields::current_version) {
      return fail(Errc::bad_key, "a run of pages has no key; decode one that the peer has sent");
    }
    const KeyFields key = fields_of(*run.key);
    if (key.incarnation != fields_of(*runs.front().key).incarnation) {
      return fail(Errc::stale_key, "the keys of a list must all be from one run of one node");
    }
    if (previous == nullptr || *previous != *run.key) {
      pages->keys.push_back(key);
    }
    previous = run.key;
    if (const Status added = pages->table.append(
            {pages->keys.size() - 1, run.offset, run.page_size}, run.count, key.size);
        !added) {
      return added.error();
    }
  }
  return Access::share<RemotePageList>(pages);
}

std::size_t RemotePageList::size() const noexcept { return pages_of(*this).table.size(); }

}  // namespace railyard
