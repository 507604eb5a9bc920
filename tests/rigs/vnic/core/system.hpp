// What the model needs from the operating system, as owning types.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string>
#include <system_error>
#include <utility>

namespace vnic {

using Bytes = std::span<const std::byte>;

template <class T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// Reads a T from the front of `bytes`. What they lack is zero.
template <class T>
T read_as(Bytes bytes) {
  T value{};
  std::memcpy(&value, bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

/// Copies as much as fits, and zeroes the rest of the room.
inline void fill(std::span<std::byte> room, Bytes content) {
  const auto rest =
      std::copy_n(content.begin(), std::min(room.size(), content.size()), room.begin());
  std::fill(rest, room.end(), std::byte{});
}

/// Refuses the command in progress, which then fails with this errno.
inline void require(bool condition, int error = EINVAL) {
  if (!condition) {
    throw std::system_error(error, std::generic_category());
  }
}

/// Passes on the result of a system call, and throws if it failed.
template <class T>
T checked(T result, const std::string& what) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), what);
  }
  return result;
}

/// For what hardware would answer with silent corruption.
[[noreturn]] inline void die(const std::string& reason) {
  std::fprintf(stderr, "vnic: %s\n", reason.c_str());
  std::abort();
}

/// What each descriptor of the process is to the model. Every write and close looks here.
enum class Role : std::uint8_t { none, internal, device, channel, cm, inherited_device };
inline constinit std::array<std::atomic<Role>, std::size_t{1} << 16> roles{};

inline Role role_of(int fd) {
  const auto index = static_cast<std::size_t>(fd);
  return index < roles.size() ? roles[index].load(std::memory_order_relaxed) : Role::none;
}

inline void set_role(int fd, Role role) {
  const auto index = static_cast<std::size_t>(fd);
  if (index >= roles.size()) {
    die("the model follows only the first 65536 descriptors of a process");
  }
  roles[index].store(role, std::memory_order_relaxed);
}

/// A descriptor that the model keeps for itself.
class Fd {
 public:
  explicit Fd(int number, const std::string& what) : number_(checked(number, what)) {
    set_role(number_, Role::internal);
  }
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd&&) = delete;
  ~Fd() {
    if (number_ >= 0) {
      ::close(release(Role::none));
    }
  }

  [[nodiscard]] int get() const { return number_; }

  /// A short name for the open file, however long its path is.
  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(number_); }

  /// Hands the descriptor to the program.
  int release(Role role) {
    set_role(number_, role);
    return std::exchange(number_, -1);
  }

 private:
  int number_;
};

/// A shared mapping of part of a file.
class Mapping {
 public:
  Mapping(int fd, std::uint64_t offset, std::size_t size)
      : size_(size),
        data_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd,
                   static_cast<off_t>(offset))) {
    require(data_ != MAP_FAILED, errno);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(data_, size_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::size_t size_;
  void* data_;
};

}  // namespace vnic
