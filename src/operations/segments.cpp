#include "operations/segments.hpp"

#include <algorithm>

#include "base/access.hpp"
#include "base/errors.hpp"
#include "memory/region.hpp"

namespace railyard {
namespace {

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
    return fail(Errc::access_denied, "the key has no right to {}; ask its owner for one that has",
                needed == Rights::write ? "write" : "read");
  }
  if (needed == Rights::read && Access::core(*range.local)->read_only()) {
    return fail(Errc::access_denied, "the local region is read-only; get into writable memory");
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

Status Segments::assign(std::span<const Range> ranges, Rights needed, const MemoryDomain& domain,
                        BlockPtr storage) {
  storage_ = std::move(storage);
  ended_tokens_ = domain.ended_tokens;
  for (const Range& range : ranges) {
    if (Status checked = check(range, needed, domain); !checked) {
      return checked;
    }
    const KeyFields key = fields_of(*range.remote);
    if (count_ != 0 && key.incarnation != incarnation_) {
      return Error(Errc::stale_key);
    }
    incarnation_ = key.incarnation;
    append(range, key);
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

void Segments::append(const Range& range, const KeyFields& key) {
  RegionCore& region = *Access::core(*range.local);
  const MutableBytes local = region.bytes().subspan(range.local_offset, range.size);
  Segment* const last = count_ == 0 ? nullptr : &all().back();
  const bool same_region = last != nullptr && last->region == &region;
  total_bytes_ += range.size;
  if (same_region && last->key == key.name &&
      last->local.data() + last->local.size() == local.data() &&
      last->remote_offset + last->local.size() == range.remote_offset) {
    last->local = {last->local.data(), last->local.size() + local.size()};
    return;
  }
  ::new (all().data() + count_) Segment{local,
                                        &region,
                                        key.name,
                                        range.remote_offset,
                                        key.numa_node(),
                                        key.device,
                                        same_region ? nullptr : region.shared_from_this()};
  local_device_ = local_device_ || (!same_region && region.place());
  peer_device_ = peer_device_ || key.device;
  ++count_;
}

}  // namespace railyard
