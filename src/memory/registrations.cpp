#include "memory/registrations.hpp"

#include <unistd.h>

#include "base/errors.hpp"
#include "base/fd.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "memory/mapping_cache.hpp"
#include "memory/pinning_threads.hpp"
#include "memory/registry.hpp"
#include "slowpath/background.hpp"

namespace railyard {
namespace {

/// Registers all of the range or none of it.
Result<Pieces> register_pieces(const Registrations::Spec& spec, pmd::Registrar& registrar,
                               const DmaBuf* exported = nullptr) {
  // The smallest pages are assumed, since the kernel may mix them with huge ones.
  constexpr std::size_t gpu_page_size = 64 * kib;
  const std::size_t most = registrar.max_size(
      spec.place ? gpu_page_size : static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
  Pieces pieces{.size = std::bit_floor(spec.bytes.size() <= most ? SIZE_MAX : most)};
  for (std::size_t offset = 0; offset < spec.bytes.size(); offset += pieces.size) {
    const MutableBytes piece =
        spec.bytes.subspan(offset, std::min(pieces.size, spec.bytes.size() - offset));
    auto made = exported != nullptr
                    ? registrar.register_dma_buf(piece, spec.rights,
                                                 {exported->fd, exported->offset + offset})
                    : registrar.register_memory(piece, spec.rights);
    if (!made) {
      return made.error();
    }
    pieces.registrations.push_back(std::move(*made));
  }
  return pieces;
}

struct Mapped {
  [[nodiscard]] bool is_staged() const { return way == GpuMapping::staged; }

  GpuMapping way = GpuMapping::staged;
  Pieces pieces{};
  std::vector<std::string> causes{};
};

Mapped try_each_way(const Registrations::Spec& spec, pmd::Registrar& registrar) {
  const Device& device = *spec.place.device;
  const AllowedMapping allowed = spec.place.use->allowed;
  Mapped mapped;
  const auto note = [&](GpuMapping way, std::string_view name, Result<Pieces> pieces) {
    if (pieces) {
      mapped = {way, std::move(*pieces)};
    } else {
      mapped.causes.push_back(fmt::format("by {}, {}", name, pieces.error().detail()));
    }
  };
  if (device.can.dma_buf && allowed != AllowedMapping::peer_memory) {
    const auto exported = device.provider->export_dma_buf(device.ordinal, spec.bytes);
    const Fd file(exported ? exported->fd : -1);
    note(GpuMapping::dma_buf, "dma-buf",
         exported ? register_pieces(spec, registrar, &*exported) : exported.error());
  }
  if (mapped.is_staged() && device.can.peer_memory && allowed != AllowedMapping::dma_buf) {
    note(GpuMapping::peer_memory, "peermem", register_pieces(spec, registrar));
  }
  if (mapped.is_staged() && allowed != AllowedMapping::any) {
    mapped.causes.emplace_back("the setting gpu-mapping allows no other way");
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
  Status status = register_with(rail, registrar);
  // A rail that was removed meanwhile would be kept open by its registration.
  if (const auto owner = registry.lock(); owner && !owner->registrar_of(rail)) {
    release(rail);
  }
  return status;
}

Status Registrations::register_with(unsigned rail, pmd::Registrar* registrar) {
  const std::shared_lock adding(adding_);
  Result<Pieces> made = Pieces{};
  if (!released_ && !spec.bytes.empty() && registrar != nullptr) {
    made = spec.place ? map_device(rail, *registrar) : register_pieces(spec, *registrar);
  }
  Status status = made ? Status() : made.error();
  Entry entry{
      rail, {}, spec.place ? status : Status(), nullptr, made ? std::move(*made) : Pieces{}};
  for (const auto& registration : entry.pieces.registrations) {
    entry.handles.push_back(registration->handle());
  }
  if (entry.handles.empty()) {
    failed_ = true;
  }
  const std::lock_guard lock(mutex_);
  entry.older = newest_;
  entries_.push_front(std::move(entry));
  newest_.store(&entries_.front(), std::memory_order_release);
  return status;
}

/// Gives no pieces if the memory is to be staged.
Result<Pieces> Registrations::map_device(unsigned rail, pmd::Registrar& registrar) {
  GpuUse& use = *spec.place.use;
  Mapped mapped;
  if (use.mode != GpuMemory::staged && spec.place.allocation.nic_can_map) {
    mapped = try_each_way(spec, registrar);
    // Cached mappings may be what fills the device's window on the bus.
    if (mapped.is_staged() && mapping_cache().drop_all_of(*spec.place.device)) {
      mapped = try_each_way(spec, registrar);
    }
  }
  // The first flush makes a queue pair, which must not fall to a worker.
  if (!mapped.is_staged() && spec.place.allocation.needs_nic_flush) {
    registrar.flush_writes(spec.bytes.data(), mapped.pieces.registrations.front()->handle());
  }
  const std::string causes = mapped.causes.empty()
                                 ? "it is managed memory, or was not allocated for RDMA"
                                 : join(mapped.causes, "; ");
  if (mapped.is_staged() && use.mode == GpuMemory::direct) {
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
  return std::move(mapped.pieces);
}

void Registrations::release(unsigned rail) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.rail == rail) {
      entry.pieces.registrations.clear();
    }
  }
}

void Registrations::release_all() {
  const std::scoped_lock lock(adding_, mutex_);
  released_ = true;
  std::vector<Pieces> held;
  for (Entry& entry : entries_) {
    if (!entry.pieces.registrations.empty()) {
      held.push_back({.registrations = std::exchange(entry.pieces.registrations, {})});
    }
  }
  // A worker may be the one to release what was registered on demand, and starts no thread.
  if (!spec.on_demand && is_worth_threads(spec.bytes.size(), held.size())) {
    run_on_pinning_threads(held.size(), [&held](std::size_t index) { held[index] = {}; });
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
