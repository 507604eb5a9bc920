#include "memory/registrations.hpp"

#include "base/errors.hpp"
#include "base/fd.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "memory/mapping_cache.hpp"
#include "memory/registry.hpp"
#include "slowpath/background.hpp"

namespace railyard {
namespace {

struct Mapped {
  GpuMapping way = GpuMapping::staged;
  std::unique_ptr<pmd::Registration> registration{};
  std::vector<std::string> causes{};
};

Mapped try_each_way(const Registrations::Spec& spec, pmd::Registrar& registrar) {
  const Device& device = *spec.place.device;
  Mapped mapped;
  const auto note = [&](GpuMapping way, std::string_view name, auto registration) {
    if (registration) {
      mapped = {way, std::move(*registration)};
    } else {
      mapped.causes.push_back(fmt::format("by {}, {}", name, registration.error().detail()));
    }
  };
  if (device.can.dma_buf) {
    const auto exported = device.provider->export_dma_buf(device.ordinal, spec.bytes);
    const Fd file(exported ? exported->fd : -1);
    note(GpuMapping::dma_buf, "dma-buf",
         exported ? registrar.register_dma_buf(spec.bytes, spec.rights, *exported)
                  : exported.error());
  }
  if (!mapped.registration && device.can.peer_memory) {
    note(GpuMapping::peer_memory, "peermem", registrar.register_memory(spec.bytes, spec.rights));
  }
  return mapped;
}

}  // namespace

Status DevicePlace::may_stage() const {
  if (use->mode != GpuMemory::direct) {
    return {};
  }
  return fail(Errc::mapping_failed,
              "memory of {} would be staged on this path, which gpu-memory=direct forbids; use an "
              "RDMA rail, or gpu-memory=auto",
              use->name);
}

Status Registrations::demand(unsigned rail) {
  if (const Entry* const entry = find(rail); entry != nullptr || !spec.on_demand) {
    return entry != nullptr ? entry->status : Status();
  }
  const std::lock_guard lock(mutex_);
  if (demanded_.insert(rail).second) {
    run_in_background([self = shared_from_this(), rail] {
      const auto owner = self->registry.lock();
      std::ignore = self->add(rail, owner ? owner->registrar_of(rail).get() : nullptr);
    });
  }
  return Error(Errc::try_again);
}

Status Registrations::add(unsigned rail, pmd::Registrar* registrar) {
  const std::shared_lock adding(adding_);
  Result<std::unique_ptr<pmd::Registration>> made = nullptr;
  if (!released_ && !spec.bytes.empty() && registrar != nullptr) {
    made = spec.place ? map_device(rail, *registrar)
                      : registrar->register_memory(spec.bytes, spec.rights);
  }
  // Host memory that was wanted only for speed can go in frames.
  Status status = made || (spec.on_demand && !spec.place) ? Status() : made.error();
  std::unique_ptr<pmd::Registration> registration = made ? std::move(*made) : nullptr;
  const auto handle = registration ? std::optional(registration->handle()) : std::nullopt;
  if (!handle) {
    failed_ = true;
  }
  const std::lock_guard lock(mutex_);
  entries_.push_front({rail, handle, status, newest_, std::move(registration)});
  newest_.store(&entries_.front(), std::memory_order_release);
  return status;
}

/// Gives no registration if the memory is to be staged.
Result<std::unique_ptr<pmd::Registration>> Registrations::map_device(unsigned rail,
                                                                     pmd::Registrar& registrar) {
  GpuUse& use = *spec.place.use;
  Mapped mapped;
  if (use.mode != GpuMemory::staged && spec.place.allocation.nic_can_map) {
    mapped = try_each_way(spec, registrar);
    // Cached mappings may be what fills the device's window on the bus.
    if (!mapped.registration && mapping_cache().drop_all_of(*spec.place.device)) {
      mapped = try_each_way(spec, registrar);
    }
  }
  const std::string causes = mapped.causes.empty()
                                 ? "it is managed memory, or was not allocated for RDMA"
                                 : join(mapped.causes, "; ");
  if (!mapped.registration && use.mode == GpuMemory::direct) {
    return fail(Errc::mapping_failed,
                "a NIC cannot map memory of {} ({}); load the driver's dma-buf or peermem module, "
                "or allow staging with gpu-memory=auto",
                use.name, causes);
  }
  const std::lock_guard lock(use.mutex);
  use.latest_by_rail[rail] = mapped.way;
  if (!mapped.causes.empty() && !std::exchange(use.warned, true)) {
    log(LogLevel::warning, "staging memory of {}, which a NIC cannot map: {}", use.name, causes);
  }
  return std::move(mapped.registration);
}

void Registrations::release(unsigned rail) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.rail == rail) {
      entry.registration.reset();
    }
  }
}

void Registrations::release_all() {
  const std::scoped_lock lock(adding_, mutex_);
  released_ = true;
  for (Entry& entry : entries_) {
    entry.registration.reset();
  }
}

/// This does not lock the weak pointer, whose release could destroy the registry under the cache's
/// lock.
bool Registrations::belongs_to(const Registry& owner) const {
  const auto other = owner.weak_from_this();
  return !registry.owner_before(other) && !other.owner_before(registry);
}

bool Registrations::reusable() const {
  const DeviceAllocation& allocation = spec.place.allocation;
  return allocation.id != 0 && !allocation.extent.empty() && newest_ != nullptr && !lent_ &&
         !failed_;
}

}  // namespace railyard
