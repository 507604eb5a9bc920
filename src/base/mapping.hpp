#pragma once

#include <utility>

#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

/// Anonymous shared memory: it has no name, so nothing is left behind. Its size is sealed.
Result<Fd> create_shared_memory(const char* label, std::size_t size);

/// Owns a shared mapping.
class Mapping {
 public:
  /// Refuses a file that is too short or that can still shrink, since a peer could otherwise make
  /// an access fault.
  static Result<Mapping> of(const Fd& memory, std::size_t size, bool writable = true);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] MutableBytes bytes() const { return bytes_; }

 private:
  explicit Mapping(MutableBytes bytes) : bytes_(bytes) {}

  MutableBytes bytes_;
};

}  // namespace railyard
