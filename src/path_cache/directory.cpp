#include "path_cache/directory.hpp"

#include <algorithm>
#include <random>

#include "base/random.hpp"

namespace railyard::path_cache {
namespace {

const Directory::Entry* entry_for(const Directory::Listing& listing, const Gid& source) {
  for (const Directory::Entry& entry : listing.entries) {
    if (std::memcmp(&entry.source, &source, sizeof source) == 0) {  // This is inlined, unlike ==.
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

Directory::Directory(Owner& owner, std::shared_ptr<Inbox> inbox)
    : owner_(&owner), inbox_(std::move(inbox)), tie_breaker_(random_value<std::uint32_t>()) {}

Result<PathRecord> Directory::find(const Gid& source, const Gid& destination, std::uint16_t pkey) {
  const DoubleBuffered<Listing>::Reader listing(listing_);
  const Entry* const entry = entry_for(*listing, source);
  if (entry != nullptr && entry->table) {
    const PathLookup lookup = listing->lookup;
    const std::uint32_t draw = lookup == PathLookup::random ? quick_draw() : tie_breaker_;
    if (const PathRecord* const path = entry->table->choose(destination, pkey, lookup, draw)) {
      entry->counters->hits.fetch_add(1, std::memory_order_relaxed);
      return *path;
    }
  }
  return no_path(*listing, entry, source);
}

Status Directory::for_each(const Gid& source, const Gid& destination,
                           const Function<void(const PathRecord&)>& visit) {
  std::shared_ptr<const PathTable> table;
  {
    const DoubleBuffered<Listing>::Reader listing(listing_);
    const Entry* const entry = entry_for(*listing, source);
    if (entry == nullptr || !entry->table || entry->table->paths_to(destination).empty()) {
      return no_path(*listing, entry, source);
    }
    entry->counters->hits.fetch_add(1, std::memory_order_relaxed);
    table = entry->table;
  }
  for (const PathRecord& path : table->paths_to(destination)) {
    visit(path);
  }
  return {};
}

Error Directory::no_path(const Listing& listing, const Entry* entry, const Gid& source) {
  if (entry != nullptr ? entry->state == PathCacheReport::State::idle : listing.has_room) {
    // Only one request is posted at a time, however fast readers try again.
    if (!asking_.exchange(true)) {
      post_to_owner([this, source](Owner& owner) {
        owner.on_need(source);
        asking_ = false;
      });
    }
    return Errc::try_again;
  }
  if (entry != nullptr && entry->state == PathCacheReport::State::filling) {
    return Errc::try_again;
  }
  if (entry != nullptr) {
    entry->counters->misses.fetch_add(1, std::memory_order_relaxed);
  }
  static const Error miss(Errc::unreachable,
                          "the cache has no such path; see `railyard paths`, or ask the SA");
  return miss;
}

void Directory::report_failure(const PathRecord& path) {
  const DoubleBuffered<Listing>::Reader listing(listing_);
  if (const Entry* const entry = entry_for(*listing, path.sgid); entry != nullptr && entry->table) {
    entry->table->penalize(path);
    post_to_owner([path](Owner& owner) { owner.on_failure(path.sgid, path.dgid); });
  }
}

void Directory::on_port_event(std::string port) {
  post_to_owner([port = std::move(port)](Owner& owner) { owner.on_port_event(port); });
}

void Directory::post_to_owner(Function<void(Owner&)> task) {
  inbox_->post([this, alive = weak_from_this(), task = std::move(task)] {
    if (const auto self = alive.lock(); self && owner_ != nullptr) {
      task(*owner_);
    }
  });
}

void Directory::close() {
  owner_ = nullptr;
  publish({});
}

}  // namespace railyard::path_cache
