#include "memory/registry.hpp"

#include <sched.h>

#include <algorithm>
#include <climits>

#include "base/locked_memory.hpp"
#include "base/log.hpp"
#include "memory/mapping_cache.hpp"
#include "memory/pinning_threads.hpp"
#include "rails/topology.hpp"

namespace railyard {
namespace {

/// One NIC's part in registering a range.
struct Candidate {
  unsigned rail;
  pmd::Registrar* registrar;
  unsigned distance;
  Status status{};
};

/// An untouched page will be placed on the caller's node.
unsigned likely_numa_node(Bytes bytes) {
  if (const int known = numa_node_of(bytes.data()); known != unknown_numa_node) {
    return static_cast<unsigned>(known);
  }
  unsigned own = 0;
  ::getcpu(nullptr, &own);
  return own;
}

/// The NICs that should hold a range, nearest first.
std::vector<Candidate> candidates_for(const Registrations::Spec& spec,
                                      const std::map<unsigned, Registry::Nic>& nics) {
  const unsigned place =
      spec.place ? spec.place.use->index.value_or(UINT_MAX) : likely_numa_node(spec.bytes);
  std::vector<Candidate> candidates;
  for (const auto& [rail, nic] : nics) {
    const auto& distances = spec.place ? nic.position.gpu_distances : nic.position.numa_distances;
    candidates.push_back(
        {rail, nic.registrar.get(), place < distances.size() ? distances[place] : UINT_MAX});
  }
  std::ranges::sort(candidates, {},
                    [](const Candidate& one) { return std::pair(one.distance, one.rail); });
  if (spec.place) {
    std::erase_if(candidates, [least = candidates.front().distance](const Candidate& candidate) {
      return candidate.distance != least;
    });
  }
  return candidates;
}

void try_all(Registrations& registrations, std::span<Candidate> candidates) {
  const Registrations::Spec& spec = registrations.spec;
  const auto add = [&registrations](Candidate& candidate) {
    candidate.status = registrations.add(candidate.rail, candidate.registrar);
  };
  if (!spec.place && !is_worth_threads(spec.bytes.size(), candidates.size())) {
    std::ranges::for_each(candidates, add);
    return;
  }
  // Each NIC counts against the locked-memory limit. If that has room for only some, the nearest
  // must have it before the others ask.
  const auto locked = spec.place || spec.bytes.empty() ? std::nullopt : locked_memory();
  const std::size_t first =
      std::min(candidates.size(), locked ? locked->room() / spec.bytes.size() : SIZE_MAX);
  for (const std::span wave : {candidates.first(first), candidates.subspan(first)}) {
    run_on_pinning_threads(wave.size(), [&](std::size_t index) { add(wave[index]); });
  }
}

}  // namespace

Registry::~Registry() {
  if (!uses_.empty()) {
    mapping_cache().drop_stale();
  }
}

Result<DevicePlace> Registry::locate(Bytes bytes, KnownHost* cache) {
  look_for_devices();
  if (ignores_devices()) {
    if (cache != nullptr) {
      cache->remember(HostRange::everything());
    }
    return {};
  }
  auto found = find_device_memory(bytes, cache);
  if (!found || !found->device) {
    return found ? Result<DevicePlace>() : found.error();
  }
  const Device& device = *found->device;
  const std::lock_guard lock(mutex_);
  std::shared_ptr<GpuUse>& use = uses_[{device.name, device.pci}];
  if (!use) {
    const auto index = static_cast<unsigned>(std::ranges::find(gpus_, device.pci) - gpus_.begin());
    use = std::make_shared<GpuUse>(device.name, device.pci,
                                   index < gpus_.size() ? std::optional(index) : std::nullopt,
                                   mode_, allowed_);
  }
  return DevicePlace{std::move(*found), use};
}

std::vector<std::shared_ptr<GpuUse>> Registry::gpus_in_use() {
  std::vector<std::shared_ptr<GpuUse>> uses;
  const std::lock_guard lock(mutex_);
  uses.reserve(uses_.size());
  for (const auto& [name, use] : uses_) {
    uses.push_back(use);
  }
  return uses;
}

Result<std::shared_ptr<Registrations>> Registry::register_range(Registrations::Spec spec) {
  const bool at_once = !spec.on_demand;
  if (const std::shared_ptr<Device> device = spec.place.device; device && at_once) {
    if (auto cached = mapping_cache().take(*this, spec)) {
      return cached;
    }
    if (const Status prepared = device->provider->prepare(device->ordinal, spec.bytes); !prepared) {
      return prepared.error();
    }
    spec.on_demand = true;
  }
  auto registrations = std::make_shared<Registrations>(std::move(spec), weak_from_this());
  std::unique_lock lock(mutex_);
  if (ranges_.size() > 2 * ranges_after_sweep_) {
    std::erase_if(ranges_, [](const auto& range) { return range.expired(); });
    ranges_after_sweep_ = ranges_.size();
  }
  ranges_.push_back(registrations);
  const auto nics = at_once ? nics_ : decltype(nics_)();
  lock.unlock();
  if (const Status added = nics.empty() ? Status() : register_with(*registrations, nics); !added) {
    registrations->release_all();
    return added.error();
  }
  return registrations;
}

Status Registry::register_with(Registrations& registrations, const std::map<unsigned, Nic>& nics) {
  std::vector<Candidate> refused = candidates_for(registrations.spec, nics);
  try_all(registrations, refused);
  const std::size_t served =
      std::erase_if(refused, [](const Candidate& candidate) { return !candidate.status.failed(); });
  // A NIC that has gone is about to lose its rail, and gets the range when it is back.
  std::erase_if(refused, [](const Candidate& candidate) {
    return candidate.status.error().code() == Errc::no_device;
  });
  // Device memory is refused only where it may not be staged, so there it has no other way.
  if (!refused.empty() && (served == 0 || registrations.spec.place)) {
    return refused.front().status;
  }
  const std::lock_guard lock(mutex_);
  for (const Candidate& candidate : refused) {
    if (reported_.insert(candidate.rail).second) {
      log(LogLevel::warning, "a region's puts and gets go in frames on one rail: {}",
          candidate.status.error().detail());
    }
  }
  return {};
}

Status Registry::add_rail(unsigned rail, const Nic& nic) {
  std::unique_lock lock(mutex_);
  nics_[rail] = nic;
  const auto ranges = ranges_;
  lock.unlock();
  Status status;
  for (const auto& range : ranges) {
    if (const auto registrations = range.lock(); registrations && !registrations->spec.on_demand) {
      const Status added = registrations->add(rail, nic.registrar.get());
      status = added ? status : added;
    }
  }
  return status;
}

void Registry::remove_rail(unsigned rail) {
  std::unique_lock lock(mutex_);
  nics_.erase(rail);
  const auto ranges = ranges_;
  lock.unlock();
  for (const auto& range : ranges) {
    if (const auto registrations = range.lock()) {
      registrations->release(rail);
    }
  }
}

bool Registry::has_nics() {
  const std::lock_guard lock(mutex_);
  return !nics_.empty();
}

std::shared_ptr<pmd::Registrar> Registry::registrar_of(unsigned rail) {
  const std::lock_guard lock(mutex_);
  const auto found = nics_.find(rail);
  return found != nics_.end() ? found->second.registrar : nullptr;
}

}  // namespace railyard
