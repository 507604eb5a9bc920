// For tools/encrypt-bench: how many records a second OpenSSL alone seals on one core.
//
//   bare_cipher BYTES SECONDS

#include <array>
#include <iostream>
#include <memory>
#include <vector>

#include <openssl/core_names.h>
#include <openssl/evp.h>

#include "bench/timing.hpp"

int main(int argc, char** argv) try {
  using namespace railyard::bench;
  if (argc != 3) {
    throw std::runtime_error("usage: bare_cipher BYTES SECONDS");
  }
  const int size = std::stoi(argv[1]);
  const std::vector<unsigned char> text(static_cast<std::size_t>(size));
  std::vector<unsigned char> sealed(text.size());
  const std::array<unsigned char, 16> key{};
  std::array<unsigned char, 16> tag{};
  std::array<OSSL_PARAM, 2> wanted{
      {OSSL_PARAM_octet_string(OSSL_CIPHER_PARAM_AEAD_TAG, tag.data(), tag.size()),
       OSSL_PARAM_END}};
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owner(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* const context = owner.get();
  const auto check = [](int result) {
    if (result != 1) {
      throw std::runtime_error("OpenSSL failed");
    }
  };
  check(EVP_EncryptInit_ex2(context, EVP_aes_128_gcm(), key.data(), nullptr, nullptr));
  std::cout << rate_of(seconds_from(argv[2]), 64, [&] {
    int written = 0;
    check(EVP_EncryptInit_ex2(context, nullptr, nullptr, tag.data(), nullptr));
    check(EVP_EncryptUpdate(context, sealed.data(), &written, text.data(), size));
    check(EVP_EncryptFinal_ex(context, sealed.data(), &written));
    check(EVP_CIPHER_CTX_get_params(context, wanted.data()));
  }) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
