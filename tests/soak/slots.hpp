#pragma once

#include <vector>

#include "soak/protocol.hpp"

namespace railyard::soak {

/// One side's memory for a session. Peers map the library's own, and copy to an application's.
class Slots {
 public:
  Slots(Node& node, bool allocated)
      : own_(allocated ? 0 : slot_count * slot_size),
        region_(
            must(allocated ? node.allocate(slot_count * slot_size) : node.register_memory(own_))) {}

  const Region& region() const { return region_; }
  MutableBytes operator[](std::size_t slot) const {
    return region_.bytes().subspan(slot * slot_size, slot_size);
  }

 private:
  std::vector<std::byte> own_;
  Region region_;
};

}  // namespace railyard::soak
