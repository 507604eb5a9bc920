#include "memory/registry.hpp"

#include <algorithm>
#include <climits>

#include "lcore/eal.hpp"
#include "lcore/thread.hpp"
#include "memory/mapping_cache.hpp"

namespace railyard {
namespace {

using Nics = std::map<unsigned, Registry::Nic>;

void keep_nearest(Nics& nics, std::optional<unsigned> gpu) {
  const auto distance = [gpu](const Nics::value_type& entry) {
    const std::vector<unsigned>& distances = entry.second.gpu_distances;
    return gpu && *gpu < distances.size() ? distances[*gpu] : UINT_MAX;
  };
  if (!nics.empty()) {
    const unsigned least = distance(*std::ranges::min_element(nics, {}, distance));
    std::erase_if(nics, [&](const auto& entry) { return distance(entry) != least; });
  }
}

/// Registers with each NIC on a thread of its own, if one can be had.
Status add_at_once(Registrations& registrations, const Nics& nics) {
  std::vector<Status> results(nics.size());
  std::vector<std::jthread> threads;
  for (Status* result = results.data(); const auto& entry : nics) {
    const auto add = [&registrations, &entry, into = result++] {
      *into = registrations.add(entry.first, entry.second.registrar.get());
    };
    auto thread = entry.first != nics.rbegin()->first
                      ? start_thread("railyard-pin", library_cpus(), add)
                      : Error(Errc::try_again);
    if (thread) {
      threads.push_back(std::move(*thread));
    } else {
      add();
    }
  }
  threads.clear();
  const auto failure = std::ranges::find_if(results, &Status::failed);
  return failure == results.end() ? Status() : *failure;
}

Status add_in_turn(Registrations& registrations, const Nics& nics) {
  Status status;
  for (const auto& [rail, nic] : nics) {
    status = status ? registrations.add(rail, nic.registrar.get()) : status;
  }
  return status;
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
    use = std::make_shared<GpuUse>(
        device.name, device.pci, index < gpus_.size() ? std::optional(index) : std::nullopt, mode_);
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
  const std::shared_ptr<Device> device = spec.place.device;
  if (device) {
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
  Nics nics = at_once ? nics_ : Nics();
  lock.unlock();
  if (device) {
    keep_nearest(nics, registrations->spec.place.use->index);
  }
  if (const Status added =
          device ? add_at_once(*registrations, nics) : add_in_turn(*registrations, nics);
      !added) {
    registrations->release_all();
    return added.error();
  }
  return registrations;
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

std::shared_ptr<pmd::Registrar> Registry::registrar_of(unsigned rail) {
  const std::lock_guard lock(mutex_);
  const auto found = nics_.find(rail);
  return found != nics_.end() ? found->second.registrar : nullptr;
}

}  // namespace railyard
