#include "operations/segments.hpp"

#include <algorithm>

#include "base/access.hpp"
#include "base/errors.hpp"
#include "memory/page_list.hpp"
#include "memory/region.hpp"

namespace railyard {
namespace {

Error no_right_to(Rights needed) {
  return fail(Errc::access_denied, "the key has no right to {}; ask its owner for one that has",
              needed == Rights::write ? "write" : "read");
}

Error cannot_take_a_get() {
  return fail(Errc::access_denied, "the local region is read-only; get into writable memory");
}

Status check(const Range& range, Rights needed, const MemoryDomain& domain) {
  if (range.local == nullptr || Access::core(*range.local) == nullptr || range.remote == nullptr ||
      &Access::core(*range.local)->domain() != &domain) {
    return fail(Errc::invalid_argument, "a range needs a key, and a region of the session's node");
  }
  const KeyFields key = fields_of(*range.remote);
  const std::size_t local_size = Access::core(*range.local)->bytes().size();
  if (key.version != KeyFields::current_version) {
    return fail(Errc::bad_key, "the key is empty; decode one that the peer has sent");
  }
  if (!allows(key.rights, needed)) {
    return no_right_to(needed);
  }
  if (needed == Rights::read && Access::core(*range.local)->read_only()) {
    return cannot_take_a_get();
  }
  if (!within(range.local_offset, range.size, local_size)) {
    return fail(Errc::out_of_range, "{} bytes at offset {} do not fit in the local region's {}",
                range.size, range.local_offset, local_size);
  }
  if (!within(range.remote_offset, range.size, key.size)) {
    return fail(Errc::out_of_range, "{} bytes at offset {} do not fit in the remote key's {}",
                range.size, range.remote_offset, key.size);
  }
  return {};
}

}  // namespace

Segments::~Segments() { std::destroy(all().begin(), all().end()); }

Status Segments::assign(const Ranges& ranges, Rights needed, const MemoryDomain& domain,
                        BlockPtr storage) {
  storage_ = std::move(storage);
  ended_tokens_ = domain.ended_tokens;
  if (ranges.pages != nullptr) {
    return assign(*ranges.pages, needed, domain);
  }
  for (const Range& range : ranges.list) {
    if (Status checked = check(range, needed, domain); !checked) {
      return checked;
    }
    const KeyFields key = fields_of(*range.remote);
    if (count_ != 0 && key.incarnation != incarnation_) {
      return Error(Errc::stale_key);
    }
    incarnation_ = key.incarnation;
    RegionCore& region = *Access::core(*range.local);
    append(region.bytes().subspan(range.local_offset, range.size),
           count_ != 0 && all().back().region == &region ? nullptr : region.shared_from_this(), key,
           range.remote_offset);
  }
  return {};
}

/// The lists have checked that their pages fit, and that their keys are of one incarnation.
Status Segments::assign(const PagePairs& pages, Rights needed, const MemoryDomain& domain) {
  if (pages.local == nullptr || pages.remote == nullptr ||
      pages.local_indices.size() != pages.remote_indices.size()) {
    return fail(Errc::invalid_argument,
                "pairs of pages need two lists, and as many indices of each");
  }
  const LocalPages& ours = pages_of(*pages.local);
  const RemotePages& theirs = pages_of(*pages.remote);
  std::size_t memory = 0;
  const RegionCore* region = nullptr;
  for (std::size_t pair = 0; pair < pages.local_indices.size(); ++pair) {
    const PageIndex local_index = pages.local_indices[pair];
    const PageIndex remote_index = pages.remote_indices[pair];
    if (local_index >= ours.table.size() || remote_index >= theirs.table.size()) {
      return local_index >= ours.table.size() ? ours.table.lacks(local_index)
                                              : theirs.table.lacks(remote_index);
    }
    const PageTable::Page local = ours.table.at(local_index);
    const PageTable::Page remote = theirs.table.at(remote_index);
    const KeyFields& key = theirs.keys[remote.memory];
    if (local.size != remote.size) {
      return fail(Errc::invalid_argument,
                  "local page {} has {} bytes and remote page {} has {}; pair pages of one size",
                  local_index, local.size, remote_index, remote.size);
    }
    if (!allows(key.rights, needed)) {
      return no_right_to(needed);
    }
    std::shared_ptr<RegionCore> keep_alive;
    if (region == nullptr || local.memory != memory) {
      auto locked = ours.lock(local.memory);
      if (!locked) {
        return locked.error();
      }
      keep_alive = std::move(*locked);
      region = keep_alive.get();
      memory = local.memory;
      if (&region->domain() != &domain) {
        return fail(Errc::invalid_argument, "the local pages must be of the session's node");
      }
      if (needed == Rights::read && region->read_only()) {
        return cannot_take_a_get();
      }
    }
    incarnation_ = key.incarnation;
    append(region->bytes().subspan(local.offset, local.size), std::move(keep_alive), key,
           remote.offset);
  }
  return {};
}

bool Segments::lost_a_region(const MemoryDomain& domain) {
  const std::uint64_t ended = domain.ended_tokens;
  if (ended == ended_tokens_) [[likely]] {
    return false;
  }
  if (std::ranges::any_of(all(), [](const Segment& one) { return !one.region->token().valid(); })) {
    return true;
  }
  ended_tokens_ = ended;
  return false;
}

inline void Segments::append(MutableBytes local, std::shared_ptr<RegionCore> keep_alive,
                             const KeyFields& key, std::uint64_t remote_offset) {
  Segment* const next = all().data() + count_;
  Segment* const last = keep_alive ? nullptr : next - 1;
  total_bytes_ += local.size();
  if (last != nullptr && last->local.data() + last->local.size() == local.data() &&
      last->remote_offset + last->local.size() == remote_offset && last->key == key.name) {
    last->local = {last->local.data(), last->local.size() + local.size()};
    return;
  }
  const RegionCore* const region = last != nullptr ? last->region : keep_alive.get();
  local_device_ = local_device_ || (keep_alive && region->place());
  peer_device_ = peer_device_ || key.device;
  ::new (next) Segment{
      local, region, key.name, remote_offset, key.numa_node(), key.device, std::move(keep_alive)};
  ++count_;
}

}  // namespace railyard
