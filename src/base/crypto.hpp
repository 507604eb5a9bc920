#pragma once

// What Railyard takes from OpenSSL, and how it shares that library with the application.

#include <array>
#include <initializer_list>
#include <mutex>
#include <string_view>

#include <openssl/types.h>

#include <railyard/types.hpp>

#include "base/immovable.hpp"

namespace railyard {

using Digest = std::array<std::byte, 32>;

/// Keyed BLAKE2b. Each use has its own `label`, so that no result can stand in for another.
Digest authenticate(const Digest& key, std::string_view label, std::initializer_list<Bytes> parts);
/// Compares two secrets in constant time.
bool same_secret(Bytes first, Bytes second);

/// The context from which to fetch every algorithm. It is Railyard's own, so the application's
/// providers and properties do not apply to it. It is never freed.
OSSL_LIB_CTX* crypto_context();

/// Surrounds calls that use OpenSSL's global state. `fork` and `exit` wait for it, so that a child
/// inherits none of OpenSSL's locks and nothing is freed under a call. It also leaves the thread's
/// queue of errors as it found it. It must not be nested.
class CryptoGuard : Immovable {
 public:
  CryptoGuard();
  ~CryptoGuard();

  /// False once the process has begun to exit. OpenSSL then frees that state, so make no call.
  explicit operator bool() const { return usable_; }

 private:
  std::unique_lock<std::mutex> lock_;
  bool usable_ = false;
};

}  // namespace railyard
