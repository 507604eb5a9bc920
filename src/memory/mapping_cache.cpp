#include "memory/mapping_cache.hpp"

namespace railyard {

MappingCache& mapping_cache() {
  static auto* const instance = new MappingCache;  // Nodes may outlive other statics.
  return *instance;
}

template <class Predicate>
MappingCache::Ranges MappingCache::extract(const Predicate& matches) {
  Ranges matched;
  const std::lock_guard lock(mutex_);
  for (auto next = ranges_.begin(); next != ranges_.end();) {
    if (const auto range = next++; matches(**range)) {
      matched.splice(matched.end(), ranges_, range);
    }
  }
  return matched;
}

void MappingCache::keep(std::shared_ptr<Registrations> registrations) {
  if (registrations->spec.bytes.size() > most_bytes) {
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    ranges_.push_front(std::move(registrations));
  }
  std::size_t count = 0;
  std::size_t bytes = 0;
  extract([&](const Registrations& range) {
    bytes += range.spec.bytes.size();
    return ++count > most_ranges || bytes > most_bytes || range.spec.place.device->retired;
  });
}

std::shared_ptr<Registrations> MappingCache::take(const Registry& owner,
                                                  const Registrations::Spec& wanted) {
  bool found = false;
  const Ranges taken = extract([&](const Registrations& range) {
    const Registrations::Spec& have = range.spec;
    // A peer could write to all that is registered, so with rights the range must be the same.
    const bool fits =
        wanted.rights == Rights::none
            ? have.bytes.data() <= wanted.bytes.data() && &wanted.bytes.back() <= &have.bytes.back()
            : have.bytes.data() == wanted.bytes.data() && have.bytes.size() == wanted.bytes.size();
    return fits && have.rights == wanted.rights && have.place.device == wanted.place.device &&
           have.place.allocation.id == wanted.place.allocation.id && range.belongs_to(owner) &&
           !std::exchange(found, true);
  });
  if (!found) {
    drop_stale();
  }
  return found ? taken.front() : nullptr;
}

void MappingCache::drop_stale() {
  extract([](const Registrations& range) {
    const DevicePlace& place = range.spec.place;
    if (place.device->retired || range.registry.expired()) {
      return true;
    }
    const auto now = place.device->provider->recognise(range.spec.bytes.data());
    return !now || !*now || (*now)->id != place.allocation.id;
  });
}

bool MappingCache::drop_all_of(const Device& device) {
  return !extract([&](const Registrations& range) {
            return range.spec.place.device.get() == &device;
          }).empty();
}

}  // namespace railyard
