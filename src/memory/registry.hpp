#pragma once

// Keeps regions registered with NICs, while regions and rails come and go: host memory with all
// that take it, and a device's with the nearest.

#include <map>

#include "memory/registrations.hpp"
#include "rails/position.hpp"

namespace railyard {

/// A node's registered ranges, and the NICs that they are registered with. Any thread may use it.
/// Its calls may block, except `add_rail` while there are no regions.
class Registry : public std::enable_shared_from_this<Registry>, Immovable {
 public:
  struct Nic {
    std::shared_ptr<pmd::Registrar> registrar{};
    Position position{};
  };

  Registry() = default;
  /// `gpus` are the topology's, by PCI address.
  Registry(GpuMemory mode, AllowedMapping allowed, std::vector<std::string> gpus)
      : mode_(mode), allowed_(allowed), gpus_(std::move(gpus)) {}
  ~Registry();

  /// Finds where `bytes` lies, which is quick but for a device's first use. A worker passes its
  /// `cache`, so that `is_known_host` can answer the next time.
  Result<DevicePlace> locate(Bytes bytes, KnownHost* cache = nullptr);
  /// Whether `gpu-memory=off` has `locate` take every pointer for the host's, even a device's.
  [[nodiscard]] bool ignores_devices() const { return mode_ == GpuMemory::off; }
  [[nodiscard]] std::vector<std::shared_ptr<GpuUse>> gpus_in_use();

  /// Registers a range with the NICs or, with `on_demand`, only notes it for later. Host memory
  /// is refused only if every NIC refuses it.
  Result<std::shared_ptr<Registrations>> register_range(Registrations::Spec spec);
  /// Registers every range with a new rail. After an error, those that it refused go in frames.
  Status add_rail(unsigned rail, const Nic& nic);
  void remove_rail(unsigned rail);
  [[nodiscard]] bool has_nics();
  /// Null if the rail has gone.
  std::shared_ptr<pmd::Registrar> registrar_of(unsigned rail);

 private:
  Status register_with(Registrations& registrations, const std::map<unsigned, Nic>& nics);

  const GpuMemory mode_ = GpuMemory::automatic;
  const AllowedMapping allowed_ = AllowedMapping::any;
  const std::vector<std::string> gpus_;

  std::mutex mutex_;
  std::map<unsigned, Nic> nics_;
  std::set<unsigned> reported_;  ///< the rails whose first refusal has been logged
  std::map<std::pair<std::string, std::string>, std::shared_ptr<GpuUse>> uses_;
  std::vector<std::weak_ptr<Registrations>> ranges_;
  std::size_t ranges_after_sweep_ = 0;
};

}  // namespace railyard
