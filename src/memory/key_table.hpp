#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include <rte_rcu_qsbr.h>

#include "memory/key.hpp"
#include "memory/key_importer.hpp"
#include "rings/numa_memory.hpp"

namespace railyard {

struct KeyRange {
  MutableBytes bytes;
  const RegionCore* region;
};

/// What a live key stands for.
struct KeyEntry {
  struct Extent {
    std::size_t end;  ///< as an offset into the key's memory
    KeyRange range;
  };

  [[nodiscard]] bool is_lease() const { return !extents.empty(); }
  [[nodiscard]] std::size_t size() const { return is_lease() ? extents.back().end : bytes.size(); }
  /// The bytes that lie side by side from `offset` on, which is at most `size()`.
  [[nodiscard]] KeyRange at(std::size_t offset) const;

  KeyName name{};
  MutableBytes bytes{};
  Rights rights = Rights::none;
  const RegionCore* region = nullptr;
  /// Shared memory that peers may map, or -1. Such a key cannot be revoked.
  int shared_file = -1;
  /// A lease has these in place of `bytes` and `region`: its pages, with neighbours merged.
  std::vector<Extent> extents{};

  /// Notes that a lane's peer has been told of the key. A worker calls it inside a
  /// `KeyTable::Reader`, the first time that the peer asks.
  void export_to(const std::shared_ptr<KeyImporter>& importer);

  std::mutex importers_mutex{};
  std::vector<std::weak_ptr<KeyImporter>> importers{};
};

/// A node's live keys. Workers read it without a lock; any thread may change it.
class KeyTable : Immovable {
 public:
  static constexpr unsigned slot_bits = 20;
  static constexpr std::size_t max_keys = std::size_t{1} << slot_bits;

  /// An RCU read section, in which the keys that it finds stay live. It should span one copy, and
  /// never a call to the application, since a worker that is not being polled must hold no
  /// revocation up.
  class Reader : Immovable {
   public:
    Reader(const KeyTable& table, unsigned worker) : table_(table), worker_(worker) {
      rte_rcu_qsbr_thread_online(table_.rcu(), worker_);
    }
    ~Reader() { rte_rcu_qsbr_thread_offline(table_.rcu(), worker_); }

    [[nodiscard]] KeyEntry* find(const KeyName& name) const {
      KeyEntry* const entry = table_.slot(name.id).load(std::memory_order_acquire);
      return entry != nullptr && entry->name == name ? entry : nullptr;
    }
    /// Finds a range of a key's memory, if the key is live and allows that access. Of a lease's
    /// range it gives only as much as lies side by side.
    [[nodiscard]] Result<KeyRange> open(const KeyName& name, std::uint64_t offset,
                                        std::uint64_t size, Rights needed) const;

   private:
    const KeyTable& table_;
    unsigned worker_;
  };

  static Result<std::unique_ptr<KeyTable>> create(unsigned workers);
  KeyTable(NumaMemory rcu, void* slots)
      : rcu_(std::move(rcu)), slots_(static_cast<KeyEntry**>(slots)) {}

  /// Gives the entry its name, and makes it live. The caller keeps it until it is removed.
  Status add(KeyEntry& entry);
  /// Removes the entries. On return no worker is using any of them, or will.
  void remove(std::span<const std::unique_ptr<KeyEntry>> entries);
  /// Returns once every `Reader` that exists now has ended.
  void await_readers() const;

 private:
  struct Free {
    void operator()(KeyEntry** slots) const;
  };

  [[nodiscard]] rte_rcu_qsbr* rcu() const { return reinterpret_cast<rte_rcu_qsbr*>(rcu_.get()); }
  [[nodiscard]] std::atomic_ref<KeyEntry*> slot(std::uint64_t id) const {
    return std::atomic_ref(slots_.get()[id % max_keys]);
  }

  NumaMemory rcu_;
  std::unique_ptr<KeyEntry*, Free> slots_;
  mutable std::mutex check_mutex_;  ///< DPDK's checks share a word, and read it with no ordering.
  std::mutex mutex_;
  std::vector<std::uint64_t> free_slots_;
  std::uint64_t slots_used_ = 0;
  std::uint64_t keys_issued_ = 0;
};

}  // namespace railyard
