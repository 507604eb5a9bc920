#pragma once

#include <unistd.h>

#include <utility>

namespace railyard {

/// Closes a descriptor, which may be `closed_on_fork`.
void close_descriptor(int descriptor);

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) : number_(number) {}
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(std::exchange(other.number_, -1));
    return *this;
  }
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd() { reset(); }

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

  void reset(int number = -1) {
    if (const int old = std::exchange(number_, number); old >= 0) {
      close_descriptor(old);
    }
  }

 private:
  int number_ = -1;
};

}  // namespace railyard
