#include "memory/host_ranges.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/cpu.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

/// glibc's copy of the program break, which is the end of the brk heap.
extern "C" std::uintptr_t __curbrk;  // NOLINT(readability-identifier-naming)

namespace railyard {
namespace {

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// The host regions, sorted by their first address. Writers take a mutex, and readers check
/// `version_` before and after, as with a seqlock.
class HostRegionTable {
 public:
  bool add(Bytes bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t count = count_;
    if (count == rows_.size()) {
      return false;
    }
    const std::size_t place = rows_up_to(number_of(bytes.data()));
    advance(1);
    for (std::size_t row = count; row > place; --row) {
      write(row, rows_[row - 1].begin, rows_[row - 1].end);
    }
    write(place, number_of(bytes.data()), number_of(bytes.data()) + bytes.size());
    finish(place, count + 1);
    return true;
  }

  void remove(Bytes bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t count = count_;
    std::size_t place = rows_up_to(number_of(bytes.data())) - 1;
    while (rows_[place].end != number_of(bytes.data()) + bytes.size()) {
      --place;
    }
    advance(1);
    for (std::size_t row = place; row + 1 < count; ++row) {
      write(row, rows_[row + 1].begin, rows_[row + 1].end);
    }
    finish(place, count - 1);
  }

  /// Finds nothing while a writer is at work, rather than wait for it.
  [[nodiscard]] std::optional<HostRange> find(std::uintptr_t address) const {
    const std::uintptr_t before = version();
    const std::size_t rows = before % 2 == 0 ? rows_up_to(address) : 0;
    if (rows == 0) {
      return std::nullopt;
    }
    const std::uintptr_t begin = rows_[rows - 1].begin;
    const std::uintptr_t reach = rows_[rows - 1].reach;
    if (version() != before || address >= reach) {
      return std::nullopt;
    }
    return HostRange{begin, reach - begin, &version_, before};
  }

  /// A range that holds until the next change to the table, or the next `expire_ranges`.
  [[nodiscard]] HostRange guarded(std::uintptr_t begin, std::uintptr_t size) const {
    return {begin, size, &version_, version()};
  }
  void expire_ranges() { advance(2); }

 private:
  /// Each store releases and each load acquires, so a reader that sees a new row sees the odd
  /// version that came before it.
  struct Row {
    std::atomic<std::uintptr_t> begin = 0;
    std::atomic<std::uintptr_t> end = 0;
    /// The furthest end of this row and those before it, since regions may overlap.
    std::atomic<std::uintptr_t> reach = 0;
  };

  [[nodiscard]] std::uintptr_t version() const {
    return __atomic_load_n(&version_, __ATOMIC_ACQUIRE);
  }
  void advance(std::uintptr_t steps) { __atomic_add_fetch(&version_, steps, __ATOMIC_ACQ_REL); }

  /// How many rows begin at or before `address`.
  [[nodiscard]] std::size_t rows_up_to(std::uintptr_t address) const {
    const auto used = std::span(rows_).first(count_);
    const auto begin_of = [](const Row& row) { return row.begin.load(); };
    return static_cast<std::size_t>(std::ranges::upper_bound(used, address, {}, begin_of) -
                                    used.begin());
  }
  void write(std::size_t row, std::uintptr_t begin, std::uintptr_t end) {
    rows_[row].begin.store(begin, std::memory_order_release);
    rows_[row].end.store(end, std::memory_order_release);
  }
  void finish(std::size_t first_changed, std::size_t count) {
    std::uintptr_t reach = first_changed == 0 ? 0 : rows_[first_changed - 1].reach.load();
    for (std::size_t row = first_changed; row < count; ++row) {
      reach = std::max(reach, rows_[row].end.load());
      rows_[row].reach.store(reach, std::memory_order_release);
    }
    count_ = count;
    advance(1);
  }

  /// Odd while a writer is at work. Every worker's sends read it, so it has a line to itself.
  alignas(cache_line) std::uintptr_t version_ = 0;
  alignas(cache_line) std::mutex mutex_;
  std::atomic<std::size_t> count_ = 0;
  std::array<Row, HostRegionEntry::most> rows_{};
};

constinit HostRegionTable host_regions;  // NOLINT(*-non-const-global-variables)

/// The stack that a thread was created with. A coroutine's stack is memory like any other.
class ThreadStack : Immovable {
 public:
  /// Empty once the thread has begun to end.
  static HostRange of_this_thread() {
    if (ended) {
      return {};
    }
    static thread_local const ThreadStack stack;
    return host_regions.guarded(stack.end_ - stack.size_, stack.size_);
  }

 private:
  /// The main thread's stack may have no limit, but Linux keeps 128 MiB below its top free.
  static constexpr std::size_t longest = 64 * mib;

  ThreadStack() {
    pthread_attr_t attributes;
    if (::pthread_getattr_np(::pthread_self(), &attributes) != 0) {
      return;
    }
    void* lowest = nullptr;
    std::size_t size = 0;
    if (::pthread_attr_getstack(&attributes, &lowest, &size) == 0) {
      end_ = number_of(lowest) + size;
      size_ = std::min(size, longest);
    }
    ::pthread_attr_destroy(&attributes);
  }
  ~ThreadStack() {
    ended = true;
    host_regions.expire_ranges();  // A worker's cache can outlive the thread that filled it.
  }

  static thread_local inline bool ended = false;
  std::uintptr_t end_ = 0;
  std::size_t size_ = 0;
};

/// Field 47 of /proc/self/stat, or the highest address if that cannot be read.
std::uintptr_t read_start_of_heap() {
  constexpr std::size_t fields_after_name = 44;
  const std::string stat = read_small_file("/proc/self/stat", 4 * kib).value_or("");
  // The program's name may contain spaces and brackets, and the third field follows it.
  const std::size_t name_end = stat.rfind(") ");
  if (name_end == std::string::npos) {
    return UINTPTR_MAX;
  }
  const auto fields = split(std::string_view(stat).substr(name_end + 2), ' ');
  return fields.size() > fields_after_name
             ? parse_number(fields[fields_after_name], 1, UINTPTR_MAX).value_or(UINTPTR_MAX)
             : UINTPTR_MAX;
}

/// The break itself is the guard, since a heap that shrinks leaves its addresses to anyone.
HostRange brk_heap() {
  static const std::uintptr_t start = read_start_of_heap();
  const std::uintptr_t end = __atomic_load_n(&__curbrk, __ATOMIC_RELAXED);
  return {start, end > start ? end - start : 0, &__curbrk, end};
}

}  // namespace

HostRange HostRange::everything() {
  static constexpr std::uintptr_t constant = 0;
  return {0, UINTPTR_MAX, &constant, constant};
}

std::optional<HostRange> find_host_range(const std::byte* address) {
  if (const HostRange heap = brk_heap(); heap.holds(address)) {
    return heap;
  }
  if (const HostRange stack = ThreadStack::of_this_thread(); stack.holds(address)) {
    return stack;
  }
  return host_regions.find(number_of(address));
}

HostRegionEntry::HostRegionEntry(Bytes bytes)
    : listed_(!bytes.empty() && host_regions.add(bytes) ? bytes : Bytes()) {}

HostRegionEntry::~HostRegionEntry() {
  if (!listed_.empty()) {
    host_regions.remove(listed_);
  }
}

}  // namespace railyard
