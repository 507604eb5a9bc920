#include "path_cache/directory.hpp"

#include <algorithm>
#include <random>

#include "base/random.hpp"

namespace railyard::path_cache {
namespace {

const Directory::Entry* entry_for(const Directory::Listing& listing, const Gid& source) {
  for (const Directory::Entry& entry : listing.entries) {
    if (std::memcmp(&entry.source, &source, sizeof source) == 0) {  // inlined, unlike ==
      return &entry;
    }
  }
  return nullptr;
}

std::uint32_t quick_draw() {
  using Generator =
      std::linear_congruential_engine<std::uint64_t, 6364136223846793005U, 1442695040888963407U, 0>;
  thread_local Generator generator(random_value<std::uint64_t>());
  return static_cast<std::uint32_t>(generator() >> 32U);
}

}  // namespace

Directory::Directory(Keeper& keeper, std::shared_ptr<Inbox> inbox)
    : keeper_(&keeper), inbox_(std::move(inbox)), tie_breaker_(random_value<std::uint32_t>()) {}

Result<PathRecord> Directory::find(const Gid& source, const Gid& destination, std::uint16_t pkey) {
  const Published<Listing>::Reader listing(listing_);
  const Entry* const entry = entry_for(*listing, source);
  if (entry != nullptr && entry->table) {
    const PathLookup lookup = listing->lookup;
    const std::uint32_t draw = lookup == PathLookup::random ? quick_draw() : tie_breaker_;
    if (const PathRecord* const path = entry->table->choose(destination, pkey, lookup, draw)) {
      entry->tally->hits.fetch_add(1, std::memory_order_relaxed);
      return *path;
    }
  }
  return no_path(*listing, entry, source);
}

Status Directory::for_each(const Gid& source, const Gid& destination,
                           const Function<void(const PathRecord&)>& visit) {
  std::shared_ptr<const PathTable> table;
  {
    const Published<Listing>::Reader listing(listing_);
    const Entry* const entry = entry_for(*listing, source);
    if (entry == nullptr || !entry->table || entry->table->paths_to(destination).empty()) {
      return no_path(*listing, entry, source);
    }
    entry->tally->hits.fetch_add(1, std::memory_order_relaxed);
    table = entry->table;
  }
  for (const PathRecord& path : table->paths_to(destination)) {
    visit(path);
  }
  return {};
}

Error Directory::no_path(const Listing& listing, const Entry* entry, const Gid& source) {
  if (entry != nullptr ? entry->state == PathCacheReport::State::idle : listing.has_room) {
    // One request at a time, however fast readers try again.
    if (!asking_.exchange(true)) {
      tell_keeper([this, source](Keeper& keeper) {
        keeper.on_need(source);
        asking_ = false;
      });
    }
    return Errc::try_again;
  }
  if (entry != nullptr && entry->state == PathCacheReport::State::filling) {
    return Errc::try_again;
  }
  if (entry != nullptr) {
    entry->tally->misses.fetch_add(1, std::memory_order_relaxed);
  }
  static const Error miss(Errc::unreachable,
                          "the cache has no such path; see `railyard paths`, or ask the SA");
  return miss;
}

void Directory::report_failure(const PathRecord& path) {
  const Published<Listing>::Reader listing(listing_);
  if (const Entry* const entry = entry_for(*listing, path.sgid); entry != nullptr && entry->table) {
    entry->table->bench(path);
    tell_keeper([path](Keeper& keeper) { keeper.on_failure(path.sgid, path.dgid); });
  }
}

void Directory::on_port_event(std::string port) {
  tell_keeper([port = std::move(port)](Keeper& keeper) { keeper.on_port_event(port); });
}

void Directory::tell_keeper(Function<void(Keeper&)> news) {
  inbox_->post([this, alive = weak_from_this(), news = std::move(news)] {
    if (const auto self = alive.lock(); self && keeper_ != nullptr) {
      news(*keeper_);
    }
  });
}

void Directory::close() {
  keeper_ = nullptr;
  publish({});
}

}  // namespace railyard::path_cache
