#include "memory/region.hpp"

#include <sys/sysinfo.h>

#include <bit>
#include <unordered_map>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/units.hpp"
#include "memory/lease.hpp"
#include "memory/mapping_cache.hpp"
#include "memory/protection.hpp"
#include "rails/topology.hpp"

namespace railyard {

Result<Region> RegionCore::register_memory(const std::shared_ptr<const MemoryDomain>& domain,
                                           MutableBytes memory, Rights rights) {
  if (memory.data() == nullptr && !memory.empty()) {
    return fail(Errc::invalid_argument, "the memory to register has no address");
  }
  auto place = domain->registry->locate(memory);
  if (!place) {
    return place.error();
  }
  const Result<Rights> protection = *place ? Rights::read_write : protection_of(memory);
  if (!protection) {
    return protection.error();
  }
  if (*protection == Rights::none) {
    return fail(Errc::mapping_failed,
                "cannot register {} at {}: some of it is unmapped, unreadable or past the end of "
                "its file, so not even Rights::read can be honoured; check the address and size",
                format_size(memory.size()), static_cast<const void*>(memory.data()));
  }
  if (!allows(*protection, rights)) {
    return fail(Errc::access_denied,
                "cannot register {} at {} for writing: some of it is read-only; register it with "
                "Rights::read",
                format_size(memory.size()), static_cast<const void*>(memory.data()));
  }
  const auto core = std::make_shared<RegionCore>(domain, memory, rights);
  core->read_only_ = *protection == Rights::read;
  return open(core, std::move(*place));
}

Result<Region> RegionCore::on_demand(const std::shared_ptr<const MemoryDomain>& domain,
                                     MutableBytes memory, Rights rights, const DevicePlace& place) {
  return open(std::make_shared<RegionCore>(domain, memory, rights), place, true);
}

Result<Region> RegionCore::borrow(const std::shared_ptr<const MemoryDomain>& domain, Bytes payload,
                                  const DevicePlace& place) {
  const MutableBytes bytes(const_cast<std::byte*>(payload.data()), payload.size());
  const auto core = std::make_shared<RegionCore>(domain, bytes, Rights::none);
  core->shares_registrations_ = true;
  return open(core, place, true);
}

Result<Region> RegionCore::allocate_on(const std::shared_ptr<const MemoryDomain>& domain,
                                       std::string_view device, std::size_t size, Rights rights) {
  const auto found = find_device(device);
  if (!found || size == 0) {
    return found ? allocate(domain, 0, rights) : found.error();
  }
  const auto memory = (*found)->allocate(size);
  const auto place = memory ? domain->registry->locate({memory->get(), size}) : memory.error();
  if (!place || !*place) {
    return place ? fail(Errc::bad_config, "cannot allocate on {} with gpu-memory=off; use auto",
                        device)
                 : place.error();
  }
  auto core = std::make_shared<RegionCore>(domain, MutableBytes(memory->get(), size), rights);
  core->allocated_on_ = *found;
  core->allocation_ = *memory;
  return open(core, *place);
}

Result<Region> RegionCore::allocate(const std::shared_ptr<const MemoryDomain>& domain,
                                    std::size_t size, Rights rights) {
  auto core = std::make_shared<RegionCore>(domain, MutableBytes{}, rights);
  if (size == 0) {
    return open(core);
  }
  // Shared memory is not counted until it is touched, and then it is too late to refuse.
  struct sysinfo system{};
  if (::sysinfo(&system) == 0 && size / system.mem_unit > system.totalram + system.totalswap) {
    return fail(Errc::no_memory, "cannot allocate {}: the machine has {}", format_size(size),
                format_size(system.totalram * system.mem_unit));
  }
  // A NIC holds a fixed number of pages. Without one, the pool of huge pages is left to others.
  auto pages = SharedPages::allocate(size, domain->registry->has_nics());
  if (!pages) {
    return pages.error();
  }
  core->pages_ = std::move(*pages);
  core->bytes_ = core->pages_->mapping().bytes();
  core->bytes_.front() = {};  // A page is on no NUMA node until it is touched.
  return open(core);
}

Result<Region> RegionCore::open(const std::shared_ptr<RegionCore>& core, DevicePlace place,
                                bool on_demand) {
  if (in_forked_child()) {
    return forked_child_error();
  }
  const SharedPages* const pages = core->pages_.get();
  Registry& registry = *core->domain_->registry;
  auto registrations =
      core->shares_registrations_
          ? mapping_cache().share(registry, core->bytes_, place)
          : registry.register_range({pages != nullptr ? pages->mapping().pages() : core->bytes_,
                                     core->rights_, std::move(place), on_demand});
  if (!registrations) {
    return registrations.error();
  }
  core->registrations_ = std::move(*registrations);

  const auto key =
      core->publish(core->bytes_, core->rights_, pages != nullptr ? pages->file() : -1);
  if (!key) {
    return key.error();
  }
  core->own_key_ = *key;
  if (!on_demand && !core->place() && !registry.ignores_devices()) {
    core->known_as_host_.emplace(core->bytes_);
  }
  if (!on_demand) {
    core->census_id_ = core->domain_->census.add(*core);
  }
  core->self_ = core;
  return Access::make<Region>(core.get());
}

/// It looks ever more rarely, since that takes a system call and the answer may never come.
int RegionCore::look_for_numa_node() const {
  if (bytes_.empty() || place() || !std::has_single_bit(++numa_questions_)) {
    return unknown_numa_node;
  }
  return numa_node_ = numa_node_of(bytes_.data());
}

RegionCore::~RegionCore() {
  if (cache_registrations_) {
    mapping_cache().keep(std::move(registrations_));
  } else if (registrations_ && !shares_registrations_) {
    registrations_->release_all();
  }
  if (allocation_ && domain_->is_in_poll()) {
    allocated_on_->release_later(std::move(allocation_));
  }
}

Result<Key> RegionCore::publish(MutableBytes bytes, Rights rights, int shared_file) {
  auto entry = std::make_unique<KeyEntry>(KeyName{}, bytes, rights, this, shared_file);
  if (const Status added = domain_->keys->add(*entry); !added) {
    return added.error();
  }
  const Key key = key_for(*entry);
  const std::lock_guard lock(keys_mutex_);
  keys_.emplace(fields_of(key).name.id, std::move(entry));
  ++key_count_;
  return key;
}

Key RegionCore::key_for(const KeyEntry& entry) const {
  const KeyFields fields{.rights = entry.rights,
                         .numa_node_plus_one = static_cast<std::uint16_t>(numa_node() + 1),
                         .device = place() ? DeviceHint::of_gpu(place().use->index) : DeviceHint(),
                         .incarnation = domain_->incarnation,
                         .size = entry.size(),
                         .name = entry.name};
  return *Key::decode(bytes_of(fields));
}

bool RegionCore::add_lease(const std::shared_ptr<LeaseCore>& lease) {
  const std::lock_guard lock(leases_mutex_);
  return token_.valid() && leases_.insert(lease).second;
}

void RegionCore::remove_lease(const std::shared_ptr<LeaseCore>& lease) {
  const std::lock_guard lock(leases_mutex_);
  leases_.erase(lease);
}

std::set<std::shared_ptr<LeaseCore>> RegionCore::leases() const {
  const std::lock_guard lock(leases_mutex_);
  return leases_;
}

std::size_t RegionCore::lease_count() const {
  const std::lock_guard lock(leases_mutex_);
  return leases_.size();
}

Result<Key> RegionCore::issue_key(std::size_t offset, std::size_t size, Rights rights) {
  if (!within(offset, size, bytes_.size())) {
    return fail(Errc::out_of_range, "{} bytes at offset {} do not fit in a region of {} bytes",
                size, offset, bytes_.size());
  }
  if (!allows(rights_, rights)) {
    return fail(Errc::access_denied,
                "a key cannot have more rights than its region; register the region with them");
  }
  return publish(bytes_.subspan(offset, size), rights, -1);
}

Status RegionCore::revoke(const Key& key, Function<void()> on_done) {
  const KeyName name = fields_of(key).name;
  std::unique_lock lock(keys_mutex_);
  const auto found = keys_.find(name.id);
  if (found == keys_.end() || found->second->name != name) {
    return fail(Errc::bad_key, "the key is not one of this region's, or is already revoked");
  }
  if (found->second->shared_file >= 0) {
    return fail(Errc::invalid_argument,
                "peers may have mapped an allocated region through its own key; give them one from "
                "issue_key instead, or destroy the region");
  }
  const std::unique_ptr<KeyEntry> entry = std::move(keys_.extract(found).mapped());
  --key_count_;
  domain_->keys->remove({&entry, 1});
  end_device_copies();
  auto revocation = std::make_unique<Revocation>(std::move(on_done));
  revocation->recall(*entry);
  lock.unlock();
  domain_->await(std::move(revocation));
  return {};
}

void RegionCore::deregister() {
  const std::shared_ptr<RegionCore> self = std::move(self_);
  known_as_host_.reset();
  domain_->census.remove(census_id_);
  // Besides the `Region` that is going, puts and gets hold references, and a page list may take one
  // at any moment.
  const bool in_use = self.use_count() > 1 || in_page_list_;
  if (in_use) {
    token_.share_with(place().device);
    token_.end(*domain_);
  }
  for (const auto& lease : leases()) {
    lease->on_region_lost();
  }
  const std::lock_guard lock(keys_mutex_);
  std::vector<std::unique_ptr<KeyEntry>> entries;
  for (auto& [id, entry] : std::exchange(keys_, {})) {
    entries.push_back(std::move(entry));
  }
  domain_->keys->remove(entries);
  end_device_copies();
  // A region may have a million keys, and each recall is mail for a worker.
  std::vector<std::pair<std::shared_ptr<KeyImporter>, pmd::GroupMask>> recalls;
  std::unordered_map<const KeyImporter*, std::size_t> places;
  for (const auto& entry : entries) {
    for (const auto& known : entry->importers) {
      if (const auto importer = known.lock()) {
        const auto [place, is_new] = places.try_emplace(importer.get(), recalls.size());
        if (is_new) {
          recalls.emplace_back(importer, 0);
        }
        recalls[place->second].second |= mask_of(group_of(entry->name.id));
      }
    }
  }
  for (const auto& [importer, groups] : recalls) {
    importer->gate()->withdraw(groups);
    importer->recall({.groups = groups}, nullptr);
  }
  cache_registrations_ =
      !in_use && !allocation_ && !shares_registrations_ && registrations_->reusable();
  if (!cache_registrations_ && !shares_registrations_) {
    registrations_->release_all();  // Where a gate cannot withdraw, this is what stops the NICs.
  }
  if (in_use && domain_->on_region_lost) {
    domain_->on_region_lost();
  }
}

/// Workers start device copies while they hold a key, and the copies outlast that.
void RegionCore::end_device_copies() const {
  if (place() && rights_ != Rights::none) {
    place().device->drain();
  }
}

Region& Region::operator=(Region&& other) noexcept {
  const Region old(std::exchange(core_, std::exchange(other.core_, nullptr)));
  return *this;
}

Region::~Region() {
  // In a forked child, the pages and registrations are the parent's.
  if (core_ != nullptr && !in_forked_child()) {
    core_->deregister();
  }
}

MutableBytes Region::bytes() const noexcept {
  return core_ != nullptr ? core_->bytes() : MutableBytes();
}

Key Region::key() const noexcept { return core_ != nullptr ? core_->own_key() : Key(); }

}  // namespace railyard
