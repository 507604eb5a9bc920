#pragma once

// What lets the public types hide the library's internals, and gain fields under one soname.
// Programs use nothing here directly. docs/installing.md has the rules.

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#define RAILYARD_API __attribute__((visibility("default")))
/// Marks a private member that only the library calls, and so does not export.
#define RAILYARD_LOCAL __attribute__((visibility("hidden")))

namespace railyard::detail {

/// The library's way in to the private members of the public types.
struct Access;

/// A counted reference to an object of the library's, in one word.
class RAILYARD_API Reference {
 public:
  Reference() = default;
  Reference(const Reference& other) noexcept : target_(other.target_) {
    if (target_ != nullptr) {
      retain(target_);
    }
  }
  Reference(Reference&& other) noexcept : target_(std::exchange(other.target_, nullptr)) {}
  Reference& operator=(Reference other) noexcept {
    std::swap(target_, other.target_);
    return *this;
  }
  ~Reference() {
    if (target_ != nullptr) {
      release(target_);
    }
  }

 private:
  friend Access;
  struct Target;

  static void retain(Target* target) noexcept;
  static void release(Target* target) noexcept;

  Target* target_ = nullptr;
};

/// Room for the fields of later releases, to which zero means "as before".
template <std::size_t Words>
struct Reserved {
  std::array<std::uint64_t, Words> words{};
};

/// The same for a structure that the library fills in. A later string or list is a view of memory
/// that `storage` keeps alive, so a program built before it copies and frees it correctly.
template <std::size_t Words>
struct Extension {
  Reserved<Words> reserved{};
  Reference storage{};
};

}  // namespace railyard::detail
