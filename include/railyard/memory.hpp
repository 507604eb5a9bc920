#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

namespace railyard {

class RegionCore;

/// What a key lets a peer do.
enum class Rights : std::uint8_t { none = 0, read = 1, write = 2, read_write = 3 };

/// Lets a peer read or write a range of a region. A plain value that names no rail: send it in a
/// message, or store it. Offsets in a put or get count from the start of the key's range.
class RAILYARD_API Key {
 public:
  static constexpr std::size_t encoded_size = 48;

  /// Makes a key that grants nothing.
  Key() = default;
  static Result<Key> decode(Bytes encoded);
  [[nodiscard]] Bytes encoded() const noexcept { return bytes_; }

  [[nodiscard]] std::uint64_t size() const noexcept;
  [[nodiscard]] Rights rights() const noexcept;
  bool operator==(const Key&) const = default;

 private:
  alignas(std::uint64_t) std::array<std::byte, encoded_size> bytes_{};
};

/// Registered memory, valid on every worker of its node and usable from any thread.
///
/// Destroying a region deregisters it; from then on no peer can reach the memory. Puts and gets
/// that use it as their local region are stopped first, and end with `Errc::cancelled`. This waits
/// for no worker, and for a peer only while that is in the middle of reading for such a put, up to
/// `fence-timeout`. An RDMA transfer that is caught half way costs a lane: to spare it, revoke
/// `key()` first and let your own transfers end.
class RAILYARD_API Region {
 public:
  Region() = default;
  Region(Region&& other) noexcept : core_(std::exchange(other.core_, nullptr)) {}
  Region& operator=(Region&& other) noexcept;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  explicit operator bool() const noexcept { return core_ != nullptr; }
  [[nodiscard]] MutableBytes bytes() const noexcept;
  /// The key to the whole region, with the rights that it was registered with.
  [[nodiscard]] Key key() const noexcept;

  /// Makes a further key, to a part of the region, which can be revoked on its own.
  [[nodiscard]] Result<Key> issue_key(std::size_t offset, std::size_t size, Rights rights) const;
  /// Once `on_done` runs, no peer can write or successfully read through `key`. It runs on the
  /// slow-path thread, and must not block. The own key of an allocated region cannot be revoked,
  /// since peers on this host map it.
  Status revoke(const Key& key, Function<void()> on_done) const;
  /// Meanwhile it polls the workers of the calling thread, and the node's detached ones.
  Status revoke_and_wait(const Key& key) const;

 private:
  friend detail::Access;
  explicit Region(RegionCore* core) noexcept : core_(core) {}

  RegionCore* core_ = nullptr;
};

/// One range of a put or get. The key, and a list of ranges, are copied during the call.
struct Range {
  const Region* local = nullptr;
  std::size_t local_offset = 0;
  const Key* remote = nullptr;
  std::uint64_t remote_offset = 0;
  std::size_t size = 0;
};

}  // namespace railyard
