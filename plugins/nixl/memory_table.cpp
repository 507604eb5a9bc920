#include "memory_table.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <vector>

namespace railyard::nixl_plugin {
namespace {

// A description is the region's address, as it lies in memory, and then its key.
static_assert(std::endian::native == std::endian::little);

std::uint64_t address_of(const Region& region) {
  return reinterpret_cast<std::uintptr_t>(region.bytes().data());
}

Error not_registered() {
  return {Errc::invalid_argument, "the local memory has been deregistered; register it again"};
}

}  // namespace

MemoryId MemoryTable::add(Region region) {
  const std::lock_guard lock(mutex_);
  return regions_.emplace(MemoryId{++last_id_}, std::move(region)).first->first;
}

Status MemoryTable::deregister(MemoryId id) {
  std::unique_lock lock(mutex_);
  const auto entry = regions_.extract(id);
  lock.unlock();  // The region's destructor may wait for a peer.
  return entry ? Status() : not_registered();
}

Result<std::string> MemoryTable::describe(MemoryId id) const {
  const std::shared_lock lock(mutex_);
  const auto found = regions_.find(id);
  if (found == regions_.end()) {
    return not_registered();
  }
  const std::uint64_t address = address_of(found->second);
  return std::string(as_text(std::as_bytes(std::span(&address, 1))))
      .append(as_text(found->second.key().encoded()));
}

Result<MemoryId> MemoryTable::load(std::string_view description) {
  RemoteMemory memory;
  const auto key = Key::decode(
      as_bytes(description.substr(std::min(description.size(), sizeof memory.address))));
  if (!key) {
    return key.error();
  }
  std::memcpy(&memory.address, description.data(), sizeof memory.address);
  memory.key = *key;
  const std::lock_guard lock(mutex_);
  return loaded_.emplace(MemoryId{++last_id_}, memory).first->first;
}

void MemoryTable::unload(MemoryId id) {
  const std::lock_guard lock(mutex_);
  loaded_.erase(id);
}

Result<PairedLists> MemoryTable::pair(std::span<const Descriptor> local,
                                      std::span<const Descriptor> remote) const {
  if (!std::ranges::equal(local, remote, {}, &Descriptor::size, &Descriptor::size)) {
    return Error(Errc::invalid_argument,
                 "a transfer needs two lists of one length, whose pairs are of one size");
  }
  std::vector<PageRun> ours;
  std::vector<RemotePageRun> theirs;
  ours.reserve(local.size());
  theirs.reserve(local.size());
  const std::shared_lock lock(mutex_);
  for (std::size_t index = 0; index < local.size(); ++index) {
    const auto here = regions_.find(local[index].memory);
    const auto there = loaded_.find(remote[index].memory);
    if (here == regions_.end()) {
      return not_registered();
    }
    if (there == loaded_.end()) {
      return Error(Errc::invalid_argument,
                   "the remote memory's metadata has been dropped; prepare its list again");
    }
    // An address before its memory gives a huge offset, which the lists refuse.
    if (const std::size_t size = local[index].size; size != 0) {
      ours.push_back({&here->second, local[index].address - address_of(here->second), size});
      theirs.push_back({&there->second.key, remote[index].address - there->second.address, size});
    }
  }
  const auto local_pages = PageList::create(ours);
  const auto remote_pages = RemotePageList::create(theirs);
  if (!local_pages || !remote_pages) {
    return local_pages ? remote_pages.error() : local_pages.error();
  }
  return PairedLists{*local_pages, *remote_pages};
}

}  // namespace railyard::nixl_plugin
