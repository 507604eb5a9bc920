#include "base/crypto.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>

#include "base/codec.hpp"

namespace railyard {
namespace {

constinit std::mutex openssl_mutex;
constinit bool openssl_is_closed = false;

/// This is never freed, since a node may outlive `main`.
struct OpenSsl {
  OSSL_LIB_CTX* context = nullptr;
  EVP_MAC* blake2b = nullptr;
};

void close_openssl() {
  const std::lock_guard lock(openssl_mutex);
  openssl_is_closed = true;
}

OpenSsl open_openssl() {
  // OpenSSL has now registered its own exit handler, which therefore runs after ours.
  ::OPENSSL_init_ssl(0, nullptr);
  std::ignore = std::atexit(close_openssl);
  const auto unlock = [] { openssl_mutex.unlock(); };
  ::pthread_atfork([] { openssl_mutex.lock(); }, unlock, unlock);
  ::ERR_set_mark();
  OSSL_LIB_CTX* const context = ::OSSL_LIB_CTX_new();
  EVP_MAC* const blake2b = ::EVP_MAC_fetch(context, OSSL_MAC_NAME_BLAKE2BMAC, nullptr);
  ::ERR_pop_to_mark();
  return {context, blake2b};
}

const OpenSsl& openssl() {
  static const OpenSsl instance = open_openssl();
  return instance;
}

const unsigned char* as_unsigned(Bytes bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

}  // namespace

Digest authenticate(const Digest& key, std::string_view label, std::initializer_list<Bytes> parts) {
  Digest digest{};
  std::size_t size = digest.size();
  const std::array parameters = {::OSSL_PARAM_construct_size_t(OSSL_MAC_PARAM_SIZE, &size),
                                 ::OSSL_PARAM_construct_end()};
  const std::unique_ptr<EVP_MAC_CTX, decltype(&::EVP_MAC_CTX_free)> mac(
      openssl().blake2b != nullptr ? ::EVP_MAC_CTX_new(openssl().blake2b) : nullptr,
      ::EVP_MAC_CTX_free);
  const auto absorb = [&mac](Bytes part) {
    const std::uint64_t length = part.size();
    return ::EVP_MAC_update(mac.get(), as_unsigned(bytes_of(length)), sizeof length) == 1 &&
           ::EVP_MAC_update(mac.get(), as_unsigned(part), length) == 1;
  };
  if (!mac || ::EVP_MAC_init(mac.get(), as_unsigned(key), key.size(), parameters.data()) != 1 ||
      !absorb(as_bytes(label)) || !std::ranges::all_of(parts, absorb) ||
      ::EVP_MAC_final(mac.get(), reinterpret_cast<unsigned char*>(digest.data()), &size,
                      digest.size()) != 1) {
    throw std::runtime_error("OpenSSL has no memory left, or was built without BLAKE2");
  }
  return digest;
}

bool same_secret(Bytes first, Bytes second) {
  return first.size() == second.size() &&
         ::CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

OSSL_LIB_CTX* crypto_context() { return openssl().context; }

CryptoGuard::CryptoGuard() : lock_(openssl_mutex, std::defer_lock) {
  openssl();
  lock_.lock();
  usable_ = !openssl_is_closed;
  if (usable_) {
    ::ERR_set_mark();
  }
}

CryptoGuard::~CryptoGuard() {
  if (usable_) {
    ::ERR_pop_to_mark();
  }
}

}  // namespace railyard
