#include "memory/key_table.hpp"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "base/random.hpp"

namespace railyard {

KeyRange KeyEntry::at(std::size_t offset) const {
  if (!is_lease()) [[likely]] {
    return {bytes.subspan(offset), region};
  }
  const auto& [end, range] =
      *std::ranges::upper_bound(extents.begin(), extents.end() - 1, offset, {}, &Extent::end);
  return {range.bytes.last(end - offset), range.region};
}

void KeyEntry::export_to(const std::shared_ptr<KeyImporter>& importer) {
  const std::lock_guard lock(importers_mutex);
  std::erase_if(importers, [&](const auto& known) {
    const auto alive = known.lock();
    return !alive || alive == importer;
  });
  importers.push_back(importer);
}

Result<KeyRange> KeyTable::Reader::open(const KeyName& name, std::uint64_t offset,
                                        std::uint64_t size, Rights needed) const {
  const KeyEntry* const entry = find(name);
  if (entry == nullptr) {
    return Error(Errc::bad_key);
  }
  if (!allows(entry->rights, needed)) {
    return Error(Errc::access_denied);
  }
  if (!within(offset, size, entry->size())) {
    return Error(Errc::out_of_range);
  }
  const auto [bytes, region] = entry->at(offset);
  return KeyRange{bytes.first(std::min<std::size_t>(size, bytes.size())), region};
}

void KeyTable::Free::operator()(KeyEntry** slots) const { std::free(static_cast<void*>(slots)); }

Result<std::unique_ptr<KeyTable>> KeyTable::create(unsigned workers) {
  auto rcu =
      allocate_numa_memory(rte_rcu_qsbr_get_memsize(workers), SOCKET_ID_ANY, "the key table");
  if (!rcu) {
    return rcu.error();
  }
  // With calloc, slots cost memory only once they are used.
  auto table = std::make_unique<KeyTable>(std::move(*rcu), std::calloc(max_keys, sizeof(void*)));
  if (!table->slots_) {
    return Error(Errc::no_memory);
  }
  rte_rcu_qsbr_init(table->rcu(), workers);
  for (unsigned worker = 0; worker < workers; ++worker) {
    rte_rcu_qsbr_thread_register(table->rcu(), worker);
  }
  return table;
}

Status KeyTable::add(KeyEntry& entry) {
  entry.name = random_value<KeyName>();
  const std::lock_guard lock(mutex_);
  if (free_slots_.empty()) {
    if (slots_used_ == max_keys) {
      return fail(Errc::no_memory, "a node can have {} live keys; revoke some", max_keys);
    }
    free_slots_.push_back(slots_used_++);
  }
  entry.name.id = (++keys_issued_ << slot_bits) | free_slots_.back();
  free_slots_.pop_back();
  slot(entry.name.id).store(&entry, std::memory_order_release);
  return {};
}

void KeyTable::remove(std::span<const std::unique_ptr<KeyEntry>> entries) {
  const std::lock_guard lock(mutex_);
  for (const auto& entry : entries) {
    slot(entry->name.id).store(nullptr);
    free_slots_.push_back(entry->name.id % max_keys);
  }
  await_readers();
}

void KeyTable::await_readers() const {
  const std::uint64_t token = rte_rcu_qsbr_start(rcu());
  // Pairs with a reader's going online: it sees what the caller has changed, or we see it online.
  full_barrier();
  const auto have_ended = [&] {
    const std::lock_guard lock(check_mutex_);
    return rte_rcu_qsbr_check(rcu(), token, false) != 0;
  };
  while (!have_ended()) {
    std::this_thread::yield();
  }
}

}  // namespace railyard
