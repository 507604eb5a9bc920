#pragma once

#include <utility>

#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

inline constexpr std::size_t huge_page_size = std::size_t{2} << 20U;

/// Anonymous shared memory: it has no name, so nothing is left behind. Its size is sealed.
Result<Fd> create_shared_memory(const char* label, std::size_t size);
/// The same in pages of `huge_page_size`, from the pool that the system has set aside. Only mapping
/// it shows whether the pool has enough.
Result<Fd> create_huge_shared_memory(const char* label, std::size_t size);

/// Owns a shared mapping.
class Mapping {
 public:
  /// Refuses a file that is too short or that can still shrink, since a peer could otherwise make
  /// an access fault.
  static Result<Mapping> of(const Fd& memory, std::size_t size, bool writable = true);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : pages_(std::exchange(other.pages_, {})), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(pages_, other.pages_);
    std::swap(size_, other.size_);
    return *this;
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] MutableBytes bytes() const { return {pages_.data(), size_}; }
  /// The same, up to the end of the last huge page if it has those, since the kernel splits none.
  [[nodiscard]] MutableBytes pages() const { return pages_; }

 private:
  Mapping(MutableBytes pages, std::size_t size) : pages_(pages), size_(size) {}

  MutableBytes pages_;
  std::size_t size_ = 0;
};

}  // namespace railyard
