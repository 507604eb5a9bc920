#include "base/aead.hpp"

#include <algorithm>
#include <cassert>

#include <openssl/core_names.h>
#include <openssl/evp.h>

#include "base/codec.hpp"

namespace railyard {
namespace {

constexpr std::size_t aes_key_size = 16;

unsigned char* as_octets(std::byte* bytes) { return reinterpret_cast<unsigned char*>(bytes); }
const unsigned char* as_octets(const std::byte* bytes) {
  return reinterpret_cast<const unsigned char*>(bytes);
}

std::array<OSSL_PARAM, 2> tag_at(std::byte* place) {
  return {
      {OSSL_PARAM_octet_string(OSSL_CIPHER_PARAM_AEAD_TAG, place, Aead::tag_size), OSSL_PARAM_END}};
}

bool finish_record(EVP_CIPHER_CTX* context) {
  unsigned char unused = 0;  // GCM holds no bytes back.
  int size = 0;
  return EVP_CipherFinal_ex(context, &unused, &size) == 1;
}

}  // namespace

void Aead::FreeContext::operator()(EVP_CIPHER_CTX* context) const { EVP_CIPHER_CTX_free(context); }

Aead::Aead(const Digest& secret) : secret_(secret) {
  if (const CryptoGuard guard; guard) {
    // It is never freed, since a lane may outlive `main`.
    static const EVP_CIPHER* const cipher =
        EVP_CIPHER_fetch(crypto_context(), "AES-128-GCM", nullptr);
    context_.reset(EVP_CIPHER_CTX_new());
    if (context_ && (EVP_EncryptInit_ex2(context_.get(), cipher, nullptr, nullptr, nullptr) != 1 ||
                     !use_key(0))) {
      context_.reset();
    }
  }
}

bool Aead::use_key(std::uint64_t generation) {
  const Digest material = authenticate(secret_, "key", {bytes_of(generation)});
  const unsigned char* const key = as_octets(material.data());
  if (EVP_EncryptInit_ex2(context_.get(), nullptr, key, nullptr, nullptr) != 1) {
    return false;
  }
  copy_bytes(iv_.data(), Bytes(material).subspan(aes_key_size, iv_.size()));
  generation_ = generation;
  return true;
}

bool Aead::transform(bool seals, std::uint64_t number, Bytes header, Bytes from, std::byte* to) {
  const std::uint64_t generation = number / records_per_key;
  if (!context_ || (generation != generation_ && !use_key(generation))) [[unlikely]] {
    return false;
  }
  auto nonce = iv_;
  store(nonce.data(), load<std::uint64_t>(nonce.data()) ^ number);
  const auto update = [this](std::byte* output, Bytes input) {
    int size = 0;
    return input.empty() ||
           EVP_CipherUpdate(context_.get(), as_octets(output), &size, as_octets(input.data()),
                            static_cast<int>(input.size())) == 1;
  };
  return EVP_CipherInit_ex2(context_.get(), nullptr, nullptr, as_octets(nonce.data()),
                            seals ? 1 : 0, nullptr) == 1 &&
         update(nullptr, header) && update(to, from);
}

void Aead::seal(std::uint64_t number, Bytes header, Bytes text, std::byte* to) {
  assert(text.size() <= max_text_size);
  if (!transform(true, number, header, text, to) || !finish_record(context_.get()) ||
      EVP_CIPHER_CTX_get_params(context_.get(), tag_at(to + text.size()).data()) != 1)
      [[unlikely]] {
    // Nothing legible leaves, and the receiver rejects the record.
    std::fill_n(to, text.size() + tag_size, std::byte{0});
  }
}

bool Aead::open(std::uint64_t number, Bytes header, MutableBytes sealed) {
  if (sealed.size() >= tag_size) [[likely]] {
    const MutableBytes text = sealed.first(sealed.size() - tag_size);
    if (transform(false, number, header, text, text.data()) &&
        EVP_CIPHER_CTX_set_params(context_.get(), tag_at(text.data() + text.size()).data()) == 1 &&
        finish_record(context_.get())) [[likely]] {
      return true;
    }
  }
  std::ranges::fill(sealed, std::byte{0});
  return false;
}

}  // namespace railyard
