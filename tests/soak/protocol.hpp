#pragma once

// What the nodes of tools/soak say to each other.

#include <cstdint>
#include <cstring>
#include <string_view>

#include <railyard/railyard.hpp>

namespace railyard::soak {

/// A call with a session's first number, which is answered with the key to `slot_count` slots.
constexpr HandlerId open_id = 1;
/// A send or call whose payload is filled for the session's next number.
constexpr HandlerId numbered_id = 2;
/// The notification of a put.
constexpr HandlerId written_id = 3;

constexpr std::size_t slot_count = 4;
constexpr std::size_t slot_size = std::size_t{1} << 20U;

struct Written {
  std::uint64_t slot;
  std::uint64_t earlier_puts;  ///< to this slot
  std::uint64_t number;
};

/// Ends the process, since the library drops an exception that leaves a callback.
[[noreturn]] void give_up(std::string_view why);

inline void require(bool promise, std::string_view otherwise) {
  if (!promise) {
    give_up(otherwise);
  }
}

template <class T>
T must(Result<T> result) {
  if (!result) {
    give_up(result.error().message());
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

template <class T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <class T>
T value_in(Bytes bytes) {
  require(bytes.size() == sizeof(T), "a message has the wrong size");
  T value{};
  std::memcpy(&value, bytes.data(), sizeof(T));
  return value;
}

/// From 8 bytes to `slot_size`, with each power of two equally likely.
std::size_t size_for(std::uint64_t number);
/// Every word depends on the number and on its position.
Bytes fill(MutableBytes room, std::uint64_t number);
bool holds(Bytes payload, std::uint64_t number);

}  // namespace railyard::soak
