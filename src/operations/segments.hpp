#pragma once

#include <memory>
#include <span>

#include <railyard/pages.hpp>

#include "memory/blocks.hpp"
#include "memory/key.hpp"

namespace railyard {

struct MemoryDomain;

/// A run that is contiguous on both sides.
struct Segment {
  MutableBytes local;
  const RegionCore* region;
  KeyName key;
  std::uint64_t remote_offset;
  int peer_numa_node;
  DeviceHint peer_device;
  /// Set only where the region changes, which spares a page list one count for each page.
  std::shared_ptr<RegionCore> keep_alive;
};

/// What a put or get is given: ranges, or pages of prepared lists.
struct Ranges {
  Ranges(std::span<const Range> given) : list(given) {}
  Ranges(const PagePairs& given) : pages(&given) {}

  [[nodiscard]] std::size_t size() const {
    return pages != nullptr ? pages->local_indices.size() : list.size();
  }

  std::span<const Range> list;
  const PagePairs* pages = nullptr;
};

/// The checked copy of a put's or get's ranges, with neighbours merged.
class Segments {
 public:
  static constexpr std::size_t max_ranges = std::size_t{1} << 20U;

  Segments() = default;
  Segments(Segments&& other) noexcept = default;
  Segments& operator=(Segments&& other) = delete;
  ~Segments();

  /// Sets the list, which can be done only once. Each key must have the `needed` right.
  Status assign(const Ranges& ranges, Rights needed, const MemoryDomain& domain, BlockPtr storage);
  static std::size_t storage_for(std::size_t ranges) { return ranges * sizeof(Segment); }

  [[nodiscard]] std::span<Segment> all() const {
    return {storage_ ? reinterpret_cast<Segment*>(storage_->bytes().data()) : nullptr,
            storage_ ? count_ : 0};
  }
  [[nodiscard]] std::size_t total_bytes() const { return total_bytes_; }
  /// Whether any segment lies on a device, at either end.
  [[nodiscard]] bool touch_devices() const { return local_device_ || peer_device_; }
  [[nodiscard]] bool reach_peers_device() const { return peer_device_; }
  /// Whether one of the local regions has been destroyed.
  [[nodiscard]] bool lost_a_region(const MemoryDomain& domain);
  /// The incarnation that the keys are from.
  [[nodiscard]] std::uint64_t incarnation() const { return incarnation_; }

 private:
  Status assign(const PagePairs& pages, Rights needed, const MemoryDomain& domain);
  /// `keep_alive` is null if the region is the last segment's.
  void append(MutableBytes local, std::shared_ptr<RegionCore> keep_alive, const KeyFields& key,
              std::uint64_t remote_offset);

  BlockPtr storage_;
  std::size_t count_ = 0;
  std::size_t total_bytes_ = 0;
  std::uint64_t incarnation_ = 0;
  std::uint64_t ended_tokens_ = 0;  ///< in the domain, when all the regions were last valid
  bool local_device_ = false;
  bool peer_device_ = false;
};

}  // namespace railyard
