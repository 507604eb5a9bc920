#include "memory/mapping_cache.hpp"

#include <algorithm>

#include "memory/registry.hpp"

namespace railyard {
namespace {

bool covers(Bytes outer, Bytes inner) {
  return outer.data() <= inner.data() && &inner.back() <= &outer.back();
}

/// The part of `backed` to map for a payload in it, so that later payloads are likely to lie there.
MutableBytes range_to_map(MutableBytes backed, MutableBytes payload) {
  constexpr std::size_t window = 64 * mib;
  if (backed.size() <= MappingCache::most_bytes) {
    return backed;
  }
  const auto offset = static_cast<std::size_t>(payload.data() - backed.data());
  const std::size_t start = offset - offset % window;
  const std::size_t end = std::min(round_up(offset + payload.size(), window), backed.size());
  return end - start <= MappingCache::most_bytes ? backed.subspan(start, end - start) : payload;
}

}  // namespace

MappingCache& mapping_cache() {
  static auto* const instance = new MappingCache;  // Nodes may outlive other statics.
  return *instance;
}

template <class Predicate>
MappingCache::Ranges MappingCache::extract(const Predicate& matches) {
  Ranges matched;
  const std::lock_guard lock(mutex_);
  for (auto next = ranges_.begin(); next != ranges_.end();) {
    if (const auto range = next++; matches(*range)) {
      matched.splice(matched.end(), ranges_, range);
    }
  }
  return matched;
}

/// Gives nothing unless ids vouch for all of `bytes`, which begin in `memory`.
std::vector<MappingCache::Backing> MappingCache::backings_of(Bytes bytes,
                                                             const DeviceMemory& memory) {
  std::vector<Backing> backings;
  const std::byte* address = bytes.data();
  for (DeviceAllocation found = memory.allocation;;) {
    const MutableBytes backed = found.extent.empty() ? found.chunk : found.extent;
    if (found.id == 0 || backed.empty() || !covers(backed, {address, 1})) {
      return {};
    }
    backings.push_back({backed.data(), backed.size(), found.id});
    address = backed.data() + backed.size();
    if (address > &bytes.back()) {
      return backings;
    }
    const auto next = memory.device->provider->recognise(address);
    found = next ? next->value_or(DeviceAllocation()) : DeviceAllocation();
  }
}

void MappingCache::add(Range range) {
  if (range.backings.empty() || range.registrations->spec.bytes.size() > most_bytes) {
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    ranges_.push_front(std::move(range));
  }
  std::size_t count = 0;
  std::size_t bytes = 0;
  extract([&](const Range& each) {
    const Registrations::Spec& spec = each.registrations->spec;
    bytes += spec.bytes.size();
    return ++count > most_ranges || bytes > most_bytes || spec.place.device->retired;
  });
}

void MappingCache::keep(std::shared_ptr<Registrations> registrations) {
  std::vector<Backing> backings = backings_of(registrations->spec.bytes, registrations->spec.place);
  add({std::move(registrations), std::move(backings)});
}

std::shared_ptr<Registrations> MappingCache::take(const Registry& owner,
                                                  const Registrations::Spec& wanted) {
  bool found = false;
  const Ranges taken = extract([&](const Range& range) {
    const Registrations::Spec& have = range.registrations->spec;
    // A peer could write to all that is registered, so with rights the range must be the same.
    const bool fits = covers(have.bytes, wanted.bytes) &&
                      (wanted.rights == Rights::none || have.bytes.size() == wanted.bytes.size());
    return !range.is_shared && fits && have.rights == wanted.rights &&
           have.place.device == wanted.place.device &&
           have.place.allocation.id == wanted.place.allocation.id &&
           range.registrations->belongs_to(owner) && !std::exchange(found, true);
  });
  if (!found) {
    drop_stale();
  }
  return found ? taken.front().registrations : nullptr;
}

std::shared_ptr<Registrations> MappingCache::find_shared(const Registry& owner, Bytes payload,
                                                         const DevicePlace& place,
                                                         std::span<const Backing> backings) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(ranges_, [&](const Range& range) {
    const Registrations& have = *range.registrations;
    return range.is_shared && covers(have.spec.bytes, payload) &&
           have.spec.place.device == place.device && have.belongs_to(owner) &&
           std::ranges::includes(range.backings, backings) && !range.is_due_for_retry();
  });
  if (found == ranges_.end()) {
    return nullptr;
  }
  ranges_.splice(ranges_.begin(), ranges_, found);
  return found->registrations;
}

Result<std::shared_ptr<Registrations>> MappingCache::share(Registry& owner, MutableBytes payload,
                                                           const DevicePlace& place) {
  std::vector<Backing> backings;
  if (place.allocation.nic_can_map && !place.stages_message(payload.size())) {
    backings = backings_of(payload, place);
  }
  if (backings.empty()) {
    return owner.register_range({payload, Rights::none, place, true});
  }
  if (auto shared = find_shared(owner, payload, place, backings)) {
    return shared;
  }
  drop_stale();
  const MutableBytes backed(backings.front().start, backings.back().start + backings.back().size);
  auto made = owner.register_range({range_to_map(backed, payload), Rights::none, place, true});
  if (made) {
    add({*made, std::move(backings), true});
  }
  return made;
}

/// While messages can be staged, a NIC that has refused is not asked again for each.
bool MappingCache::Range::is_due_for_retry() const {
  constexpr auto pause = std::chrono::seconds(10);
  return registrations->has_failed() && (registrations->spec.place.use->mode == GpuMemory::direct ||
                                         Clock::now() >= added_at + pause);
}

void MappingCache::drop_stale() {
  extract([](const Range& range) {
    Device& device = *range.registrations->spec.place.device;
    return device.retired || range.registrations->registry.expired() || range.is_due_for_retry() ||
           std::ranges::any_of(range.backings, [&](const Backing& backing) {
             const auto now = device.provider->recognise(backing.start);
             return !now || !*now || (*now)->id != backing.id;
           });
  });
}

bool MappingCache::drop_all_of(const Device& device) {
  return !extract([&](const Range& range) {
            return range.registrations->spec.place.device.get() == &device &&
                   range.registrations.use_count() == 1;
          }).empty();
}

}  // namespace railyard
