#pragma once

#include <set>

#include "stream/stream.hpp"

namespace railyard {

/// One flush of the devices that only a NIC can flush. Each of the session's NICs reads once from
/// each device that it may have written to.
class NicFlush : Immovable {
 public:
  explicit NicFlush(Stream& stream) : stream_(stream) {}

  /// On return, what the NICs have written to the range has arrived.
  void cover(const Registrations& range) {
    const Registrations::Spec& spec = range.spec;
    for (const auto& lane : stream_.lanes()) {
      const unsigned rail = lane->port.rail;
      if (!range.is_registered_with(rail) || !done_.emplace(spec.place.device.get(), rail).second) {
        continue;
      }
      if (const auto nic = stream_.worker().memory().registry->registrar_of(rail)) {
        nic->flush_writes(spec.bytes.data(), range.piece_at(rail, spec.bytes.data()).handle);
      }
    }
  }

 private:
  Stream& stream_;
  std::set<std::pair<const Device*, unsigned>> done_;
};

}  // namespace railyard
