#pragma once

// Lists of pages that are prepared once and used by index, and leases on some of their pages.

#include <cstdint>
#include <span>
#include <utility>

#include <railyard/memory.hpp>
#include <railyard/operation.hpp>

namespace railyard {

class LeaseCore;
class Worker;

/// A page's place in its list. Pages count from 0, through the runs in the order given.
using PageIndex = std::uint32_t;

/// `count` pages that lie side by side in a region, from `offset` on. A page may have any size.
struct PageRun {
  const Region* region = nullptr;
  std::size_t offset = 0;
  std::size_t page_size = 0;
  std::size_t count = 1;
};

/// The same in a peer's memory. The key may be a lease's.
struct RemotePageRun {
  const Key* key = nullptr;
  std::uint64_t offset = 0;
  std::size_t page_size = 0;
  std::size_t count = 1;
};

/// Lends a peer some pages of any number of regions under one key, until it is revoked. Through the
/// key, the pages seem to lie end to end in the order of their indices, and a put, get or atomic
/// uses it like any other. Any thread may use a lease.
///
/// Destroying one of its regions ends the whole key. To reuse the pages in the others, revoke the
/// lease all the same.
class RAILYARD_API Lease {
 public:
  Lease() = default;
  Lease(Lease&& other) noexcept : core_(std::exchange(other.core_, nullptr)) {}
  Lease& operator=(Lease&& other) noexcept;
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  /// Unless `revoke` has been called, this stops the peers at once, and waits for none. That costs
  /// each RDMA lane that has used the key, so revoke first.
  ~Lease();

  explicit operator bool() const noexcept { return core_ != nullptr; }
  [[nodiscard]] Key key() const noexcept;

  /// Once `on_done` runs, no peer can write or successfully read through the key, and the pages can
  /// be reused. That takes `fence-timeout` at most, and cannot fail. `on_done` runs on `worker`, or
  /// on any thread if that has stopped. The lease may be destroyed, or revoked again, meanwhile.
  Status revoke(const Worker& worker, Completion&& on_done) const;
  /// Meanwhile it polls the workers of the calling thread, and the node's detached ones. It gives
  /// `Errc::would_deadlock` inside a callback.
  Status revoke_and_wait() const;

 private:
  friend detail::Access;
  explicit Lease(LeaseCore* core) noexcept : core_(core) {}

  LeaseCore* core_ = nullptr;
};

/// Numbered pages in the regions of one node, such as a cache with one run for each layer. It is a
/// copyable handle that never changes, so any thread may use it. It keeps no region alive, and
/// refuses the pages of one that has been destroyed.
class RAILYARD_API PageList {
 public:
  /// Makes a list with no pages.
  PageList() = default;
  /// The runs are copied. The list takes memory for each run, and none for each page.
  static Result<PageList> create(std::span<const PageRun> runs);

  /// The number of pages.
  [[nodiscard]] std::size_t size() const noexcept;
  /// Leases up to 1,048,576 pages, which lie all in host memory or all on one device. Their regions
  /// must have been registered with `rights`.
  [[nodiscard]] Result<Lease> lease(std::span<const PageIndex> indices, Rights rights) const;

 private:
  friend detail::Access;
  explicit PageList(detail::Reference core) noexcept : core_(std::move(core)) {}

  detail::Reference core_;
};

/// Numbered pages under the keys of one peer. It is a copyable handle that never changes, and
/// belongs to no node or session.
class RAILYARD_API RemotePageList {
 public:
  /// Makes a list with no pages.
  RemotePageList() = default;
  /// The runs and their keys are copied.
  static Result<RemotePageList> create(std::span<const RemotePageRun> runs);

  /// The number of pages.
  [[nodiscard]] std::size_t size() const noexcept;

 private:
  friend detail::Access;
  explicit RemotePageList(detail::Reference core) noexcept : core_(std::move(core)) {}

  detail::Reference core_;
};

/// The pages of a put or get, which pairs `local_indices[i]` with `remote_indices[i]`. The two
/// pages of a pair must be of one size. The lists and indices are needed only during the call.
struct PagePairs {
  const PageList* local = nullptr;
  std::span<const PageIndex> local_indices{};
  const RemotePageList* remote = nullptr;
  std::span<const PageIndex> remote_indices{};
};

}  // namespace railyard
