#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "efa_pmd/reserved_numbers.hpp"
#include "efa_pmd/wire.hpp"
#include "pmd/rail.hpp"
#include "verbs/device.hpp"

namespace railyard::efa {

/// An open EFA device, and what it has said about itself. Any thread may use it.
struct Nic {
  std::shared_ptr<verbs::Device> device;
  std::string name;
  Gid gid{};
  DeviceCaps caps{};
  bool retries_rnr = false;
  unsigned inline_size = 0;
  unsigned max_sends = 0;
  unsigned max_receives = 0;
  std::size_t max_send_size = 0;
  /// The PCI bus and devfn, if sysfs shows them.
  std::optional<std::array<std::uint8_t, 2>> slot{};

  mutable ReservedNumbers reserved_numbers{};
  /// Set by whoever first finds that the device, or a queue pair that cannot be replaced, is dead.
  mutable std::atomic<bool> defunct = false;
};

/// What the users of a defunct device are told.
Error defunct_error(const Nic& nic);

struct FoundNics {
  /// The EFAs, sorted by name.
  std::vector<std::shared_ptr<const Nic>> nics;
  /// Devices that may be EFAs, and could not be asked.
  std::vector<std::pair<std::string, Error>> failures;
};

FoundNics find_nics();

/// Null if the device has no RDMA.
std::shared_ptr<pmd::Registrar> make_registrar(const std::shared_ptr<const Nic>& nic);

/// The copies that two devices can make between them.
struct CommonCaps {
  bool reads = false;
  bool writes = false;
};
CommonCaps in_common(DeviceCaps one, DeviceCaps other);

std::string to_string(const Gid& gid);

}  // namespace railyard::efa
