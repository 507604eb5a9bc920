#pragma once

#include <cstdint>
#include <memory>

#include "base/crypto.hpp"
#include "base/units.hpp"

namespace railyard {

/// Seals or opens the numbered records of one direction, with AES-128-GCM. As in TLS 1.3, a nonce
/// is a secret IV combined with the record's number. One thread at a time may use it.
class Aead {
 public:
  static constexpr std::size_t tag_size = 16;
  // RFC 8446, section 5.5, allows one key 2^24.5 records of this size.
  static constexpr std::size_t max_text_size = 16 * kib;
  static constexpr std::uint64_t records_per_key = std::uint64_t{1} << 24U;

  /// If OpenSSL fails, as it does once the process is exiting, so does every record.
  explicit Aead(const Digest& secret);

  /// Writes the ciphertext, and then a tag that also covers `header`, to `to`, which may be where
  /// `text` is. Two different records must never have the same number.
  void seal(std::uint64_t number, Bytes header, Bytes text, std::byte* to);
  /// Decrypts in place what `seal` wrote. If it fails its check, only zeros are left.
  [[nodiscard]] bool open(std::uint64_t number, Bytes header, MutableBytes sealed);

 private:
  struct FreeContext {
    void operator()(EVP_CIPHER_CTX* context) const;
  };

  bool use_key(std::uint64_t generation);
  /// Takes a record through the cipher, as far as its tag.
  bool transform(bool seals, std::uint64_t number, Bytes header, Bytes from, std::byte* to);

  std::unique_ptr<EVP_CIPHER_CTX, FreeContext> context_;
  Digest secret_;
  std::uint64_t generation_ = 0;  ///< The key in use is that of this run of `records_per_key`.
  std::array<std::byte, 12> iv_{};
};

}  // namespace railyard
