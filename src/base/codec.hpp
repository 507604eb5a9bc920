#pragma once

// Little-endian encoding. Fixed layouts use `load` and `store`; the slow path's variable ones use
// `Encoder` and `Decoder`.

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include <railyard/types.hpp>

namespace railyard {

using Buffer = std::vector<std::byte>;

/// A type with no padding, so that no stray bytes leave the process.
template <class T>
concept Plain = std::is_trivially_copyable_v<T> && std::has_unique_object_representations_v<T>;

template <Plain T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <Plain T>
void store(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

template <Plain T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// Unlike memcpy, takes an empty span with no address, and makes no call for 8 to 16 bytes.
inline void copy_bytes(std::byte* to, Bytes from) {
  const std::size_t size = from.size();
  if (size >= 8 && size <= 16) {
    std::memcpy(to, from.data(), 8);
    std::memcpy(to + size - 8, from.data() + size - 8, 8);

  } else if (size != 0) {
    std::memcpy(to, from.data(), size);
  }
}

class Encoder {
 public:
  template <Plain T>
  Encoder& put(const T& value) {
    return append(bytes_of(value));
  }
  /// Appends the bytes after their 32-bit length.
  Encoder& put_bytes(Bytes bytes) {
    return put(static_cast<std::uint32_t>(bytes.size())).append(bytes);
  }
  Encoder& put_text(std::string_view text) { return put_bytes(as_bytes(text)); }
  Encoder& append(Bytes bytes);

  [[nodiscard]] Bytes bytes() const { return buffer_; }
  Buffer take() { return std::move(buffer_); }

 private:
  Buffer buffer_;
};

/// Reading past the end gives zeros and makes `ok` false for good, so check once, at the end.
class Decoder {
 public:
  explicit Decoder(Bytes bytes) : rest_(bytes) {}

  template <Plain T>
  T get() {
    const Bytes bytes = take(sizeof(T));
    return ok_ ? load<T>(bytes.data()) : T{};
  }
  Bytes get_bytes() { return take(get<std::uint32_t>()); }
  std::string get_text() { return std::string(as_text(get_bytes())); }
  Bytes take(std::size_t size) {
    ok_ = ok_ && size <= rest_.size();
    const Bytes taken = rest_.first(ok_ ? size : 0);
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  [[nodiscard]] Bytes rest() const { return rest_; }
  [[nodiscard]] bool ok() const { return ok_; }

 private:
  Bytes rest_;
  bool ok_ = true;
};

}  // namespace railyard
