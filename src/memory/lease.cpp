#include "memory/lease.hpp"

#include <unordered_map>

#include "base/errors.hpp"
#include "base/fork.hpp"

namespace railyard {
namespace {

Status may_lease(const RegionCore& region, const RegionCore& first, Rights rights) {
  if (!allows(region.rights(), rights)) {
    return fail(Errc::access_denied,
                "a lease cannot have more rights than its regions; register them with those");
  }
  if (region.place().device != first.place().device) {
    return fail(Errc::invalid_argument,
                "a lease's pages must lie all in host memory or all on one device; make several");
  }
  return {};
}

void append_page(KeyEntry& entry, MutableBytes page, const RegionCore& region) {
  const std::size_t end = entry.size() + page.size();
  KeyRange* const last = entry.extents.empty() ? nullptr : &entry.extents.back().range;
  if (last != nullptr && last->region == &region &&
      last->bytes.data() + last->bytes.size() == page.data()) {
    entry.extents.back() = {end, {{last->bytes.data(), last->bytes.size() + page.size()}, &region}};
  } else {
    entry.extents.push_back({end, {page, &region}});
  }
}

}  // namespace

Result<Lease> LeaseCore::create(const LocalPages& pages, std::span<const PageIndex> indices,
                                Rights rights) {
  if (indices.empty() || indices.size() > max_pages) {
    return fail(indices.empty() ? Errc::invalid_argument : Errc::too_large,
                "a lease has from 1 to {} pages, not {}", max_pages, indices.size());
  }
  const auto core = std::make_shared<LeaseCore>();
  KeyEntry& entry = *core->entry_;
  entry.rights = rights;
  std::vector<std::shared_ptr<RegionCore>> regions;
  std::unordered_map<std::size_t, const RegionCore*> locked;
  for (const PageIndex index : indices) {
    if (index >= pages.table.size()) {
      return pages.table.lacks(index);
    }
    const PageTable::Page page = pages.table.at(index);
    const RegionCore*& region = locked[page.memory];
    if (region == nullptr) {
      auto found = pages.lock(page.memory);
      if (!found) {
        return found.error();
      }
      region = regions.emplace_back(std::move(*found)).get();
      if (const Status allowed = may_lease(*region, *regions.front(), rights); !allowed) {
        return allowed.error();
      }
    }
    append_page(entry, region->bytes().subspan(page.offset, page.size), *region);
  }
  if (const Status published = core->publish(regions); !published) {
    return published.error();
  }
  core->self_ = core;
  return Access::make<Lease>(core.get());
}

Status LeaseCore::publish(std::span<const std::shared_ptr<RegionCore>> regions) {
  const std::lock_guard lock(mutex_);
  domain_ = regions.front()->shared_domain();
  if (Status added = domain_->keys->add(*entry_); !added) {
    return added;
  }
  ++domain_->census.leases;
  key_ = regions.front()->key_for(*entry_);
  for (const auto& region : regions) {
    regions_.push_back(region.get());
    if (!region->add_lease(shared_from_this())) {
      unpublish();
      return fail(Errc::invalid_argument, "a region was destroyed while its pages were leased");
    }
  }
  return {};
}

/// Returns false if the key was not live.
bool LeaseCore::unpublish() {
  if (regions_.empty()) {
    return false;
  }
  domain_->keys->remove({&entry_, 1});
  // Workers start device copies while they hold a key, and the copies outlast that.
  if (const DevicePlace& place = regions_.front()->place()) {
    place.device->drain();
  }
  for (RegionCore* const region : std::exchange(regions_, {})) {
    region->remove_lease(shared_from_this());
  }
  std::ignore = std::exchange(entry_->extents, {});
  --domain_->census.leases;
  return true;
}

void LeaseCore::revoke(Function<void()> on_done) {
  auto revocation = std::make_unique<Revocation>(std::move(on_done));
  {
    const std::lock_guard lock(mutex_);
    unpublish();
    revoked_ = true;
    revocation->recall(*entry_);
  }
  if (!revocation->confirmed()) {
    domain_->await(std::move(revocation));
  }
}

void LeaseCore::on_region_lost() {
  const std::lock_guard lock(mutex_);
  if (!unpublish()) {
    return;
  }
  for (const auto& known : entry_->importers) {
    if (const auto importer = known.lock()) {
      importer->recall({.id = entry_->name.id}, nullptr);
    }
  }
}

void LeaseCore::release() {
  const std::shared_ptr<LeaseCore> self = std::move(self_);
  const std::lock_guard lock(mutex_);
  if (!revoked_) {
    unpublish();
    Revocation(Function<void()>()).recall(*entry_);  // It ends at once, and so fences.
  }
}

Result<Lease> PageList::lease(std::span<const PageIndex> indices, Rights rights) const {
  return in_forked_child() ? forked_child_error()
                           : LeaseCore::create(pages_of(*this), indices, rights);
}

Lease& Lease::operator=(Lease&& other) noexcept {
  const Lease old(std::exchange(core_, std::exchange(other.core_, nullptr)));
  return *this;
}

Lease::~Lease() {
  // In a forked child, the key and the lanes are the parent's.
  if (core_ != nullptr && !in_forked_child()) {
    core_->release();
  }
}

Key Lease::key() const noexcept { return core_ != nullptr ? core_->key() : Key(); }

}  // namespace railyard
