#include "path_cache/table.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "path_cache/record.hpp"

namespace railyard::path_cache {
namespace {

constexpr auto relaxed = std::memory_order_relaxed;
constexpr std::size_t fewest_slots = 16;

std::array<std::uint64_t, 2> halves_of(const Gid& gid) {
  return std::bit_cast<std::array<std::uint64_t, 2>>(gid);
}

/// A vendor's GUIDs differ in a few bits only, which the multiplications spread.
std::uint64_t hash_of(const Gid& gid) {
  constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
  const auto [prefix, guid] = halves_of(gid);
  std::uint64_t hash = (prefix * odd) ^ guid;
  hash = (hash ^ (hash >> 32U)) * odd;
  return ((hash ^ (hash >> 32U)) * odd) >> 32U;
}

bool same_route(const PathRecord& one, const PathRecord& other) {
  return one.slid == other.slid && one.dlid == other.dlid && one.pkey == other.pkey &&
         one.sl == other.sl;
}

}  // namespace

PathTable::PathTable(std::span<const PathRecord> records, unsigned paths_per_dest,
                     const PathTable* before)
    : slots_(fewest_slots) {
  for (const PathRecord& record : records) {
    Destination& destination = find_or_add(record.dgid);
    destination.count = std::min(destination.count + 1, paths_per_dest);
  }
  destinations_.shrink_to_fit();
  std::uint32_t total = 0;
  for (Destination& destination : destinations_) {
    destination.first = total;
    total += std::exchange(destination.count, 0);
  }
  records_.resize(total);
  usage_ = std::vector<Usage>(total);
  for (const PathRecord& record : records) {
    if (Destination& destination = find_or_add(record.dgid); destination.count < paths_per_dest) {
      const std::uint32_t place = destination.first + destination.count++;
      records_[place] = record;
      usage_[place].partition = partition_of(record.pkey);
    }
  }
  if (before != nullptr) {
    inherit_counts(*before);
  }
}

std::shared_ptr<const PathTable> PathTable::with(const Changes& changes,
                                                 unsigned paths_per_dest) const {
  std::vector<PathRecord> merged;
  for (const auto& [gid, paths] : changes) {
    merged.insert(merged.end(), paths.begin(), paths.end());
  }
  merged.reserve(merged.size() + records_.size());
  for (const Destination& destination : destinations_) {
    if (!changes.contains(destination.gid)) {
      const auto paths = records().subspan(destination.first, destination.count);
      merged.insert(merged.end(), paths.begin(), paths.end());
    }
  }
  return std::make_shared<const PathTable>(merged, paths_per_dest, this);
}

std::size_t PathTable::slot_of(const Gid& gid) const {
  const std::size_t mask = slots_.size() - 1;
  const auto [prefix, guid] = halves_of(gid);
  for (std::size_t slot = hash_of(gid) & mask;; slot = (slot + 1) & mask) {
    if (slots_[slot] == 0) {
      return slot;
    }
    // Compare by halves, or the compiler calls memcmp.
    const auto [its_prefix, its_guid] = halves_of(destinations_[slots_[slot] - 1].gid);
    if (its_guid == guid && its_prefix == prefix) {
      return slot;
    }
  }
}

PathTable::Destination PathTable::find(const Gid& gid) const {
  const std::uint32_t number = slots_[slot_of(gid)];
  return number == 0 ? Destination{} : destinations_[number - 1];
}

PathTable::Destination& PathTable::find_or_add(const Gid& gid) {
  if (const std::uint32_t number = slots_[slot_of(gid)]; number != 0) {
    return destinations_[number - 1];
  }
  destinations_.push_back({.gid = gid});
  const auto count = static_cast<std::uint32_t>(destinations_.size());
  const bool grows = std::size_t{count} * 2 > slots_.size();
  if (grows) {
    slots_.assign(slots_.size() * 2, 0);
  }
  for (std::uint32_t number = grows ? 1 : count; number <= count; ++number) {
    slots_[slot_of(destinations_[number - 1].gid)] = number;
  }
  return destinations_.back();
}

PathTable::Usage* PathTable::usage_of(const PathRecord& path, std::size_t likely_place) const {
  const Destination destination = find(path.dgid);
  for (std::size_t step = 0; step < destination.count; ++step) {
    const std::size_t place = destination.first + (likely_place + step) % destination.count;
    if (same_route(records_[place], path)) {
      return &usage_[place];
    }
  }
  return nullptr;
}

void PathTable::inherit_counts(const PathTable& before) {
  for (const Destination& destination : destinations_) {
    for (std::size_t index = 0; index < destination.count; ++index) {
      const std::size_t place = destination.first + index;
      if (const Usage* const old = before.usage_of(records_[place], index)) {
        usage_[place].uses.store(old->uses.load(relaxed), relaxed);
        usage_[place].skips_left.store(old->skips_left.load(relaxed), relaxed);
      }
    }
  }
}

std::span<const PathRecord> PathTable::paths_to(const Gid& destination) const {
  const Destination found = find(destination);
  return records().subspan(found.first, found.count);
}

const PathRecord* PathTable::choose(const Gid& destination, std::uint16_t pkey, PathLookup lookup,
                                    std::uint32_t draw) const {
  const Destination found = find(destination);
  const std::uint16_t partition = partition_of(pkey);
  const std::uint32_t uses_matter = lookup == PathLookup::least_used ? UINT32_MAX : 0;
  const auto start = static_cast<std::uint32_t>((std::uint64_t{draw} * found.count) >> 32U);
  Usage* const usages = usage_.data() + found.first;
  // A path's rank packs its uses, its distance from `start` and its place. The least wins.
  std::uint64_t best = UINT64_MAX;
  for (std::uint32_t index = 0; index < found.count; ++index) {
    Usage& usage = usages[index];
    if (partition != any_pkey && usage.partition != partition) {
      continue;
    }
    if (const std::uint16_t left = usage.skips_left.load(relaxed); left != 0) [[unlikely]] {
      usage.skips_left.store(static_cast<std::uint16_t>(left - 1), relaxed);
      continue;
    }
    const std::uint64_t uses = usage.uses.load(relaxed) & uses_matter;
    best = std::min(best, (uses << 16U) | (((index - start) & 0xffU) << 8U) | index);
  }
  if (best == UINT64_MAX) {
    return nullptr;
  }
  const std::size_t place = found.first + (best & 0xffU);
  usage_[place].uses.fetch_add(1, relaxed);
  return &records_[place];
}

void PathTable::penalize(const PathRecord& path) const {
  if (Usage* const usage = usage_of(path, 0)) {
    usage->skips_left.store(static_cast<std::uint16_t>(find(path.dgid).count), relaxed);
  }
}

}  // namespace railyard::path_cache
