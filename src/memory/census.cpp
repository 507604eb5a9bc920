#include "memory/census.hpp"

#include <railyard/status.hpp>

#include "memory/region.hpp"

namespace railyard {

std::uint64_t Census::add(const RegionCore& region) {
  const std::lock_guard lock(mutex_);
  regions_.emplace(++last_id_, &region);
  bytes_ += region.bytes().size();
  return last_id_;
}

void Census::remove(std::uint64_t id) {
  if (id == 0) {
    return;  // The library's own regions are not counted, and their workers take no lock.
  }
  const std::lock_guard lock(mutex_);
  bytes_ -= regions_.extract(id).mapped()->bytes().size();
}

void Census::read(NodeStatus& status) const {
  constexpr std::array rights = {"none", "read", "write", "read_write"};
  const std::lock_guard lock(mutex_);
  status.regions_in_use = regions_.size();
  status.region_bytes = bytes_;
  status.leases = leases;
  for (const auto& [id, region] : regions_) {
    if (status.regions.size() == NodeStatus::max_listed_regions) {
      break;
    }
    status.regions.push_back({id, region->bytes().size(),
                              region->place() ? region->place().use->name : "host",
                              rights.at(static_cast<std::size_t>(region->rights())),
                              region->key_count(), region->lease_count()});
  }
}

}  // namespace railyard
