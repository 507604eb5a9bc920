#include "slowpath/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "support/expect.hpp"

namespace railyard::test {
namespace {

constexpr Digest right_key = {std::byte{1}};
constexpr Digest wrong_key = {std::byte{2}};

/// Two ends, and the bytes on their way between them.
struct TlsEnds {
  explicit TlsEnds(std::vector<Digest> servers_keys = {right_key})
      : server(Tls::Role::server, std::move(servers_keys)) {
    must(step_client());
  }
  Status step_client() { return client.receive(std::exchange(to_client, {}), heard, to_server); }
  Status step_server() { return server.receive(std::exchange(to_server, {}), heard, to_client); }
  void finish() {
    must(step_server());
    must(step_client());
    must(step_server());
  }

  Tls client{Tls::Role::client, {right_key, wrong_key}};
  Tls server;
  Buffer to_client;
  Buffer to_server;
  Buffer heard;
};

/// An end that is set up from the manual, or against it, with OpenSSL's defaults for all else.
struct ForeignEnd {
  ForeignEnd() {
    ::SSL_set_bio(ssl.get(), input, output);
    SSL_set1_groups_list(ssl.get(), "X25519:P-256");
  }
  [[nodiscard]] Buffer step(Bytes bytes) const {
    ::BIO_write(input, bytes.data(), static_cast<int>(bytes.size()));
    ::SSL_do_handshake(ssl.get());
    ::ERR_clear_error();
    Buffer answer(::BIO_ctrl_pending(output));
    ::BIO_read(output, answer.data(), static_cast<int>(answer.size()));
    return answer;
  }

  std::unique_ptr<SSL_CTX, decltype(&::SSL_CTX_free)> context{::SSL_CTX_new(::TLS_method()),
                                                              ::SSL_CTX_free};
  std::unique_ptr<SSL, decltype(&::SSL_free)> ssl{::SSL_new(context.get()), ::SSL_free};
  BIO* input = ::BIO_new(::BIO_s_mem());
  BIO* output = ::BIO_new(::BIO_s_mem());
};

TEST(Tls, TheServerAcceptsAnyOfItsKeysAndEachSecretIsNew) {
  TlsEnds first({wrong_key, Digest{}, right_key});
  TlsEnds second;
  first.finish();
  second.finish();
  ASSERT_TRUE(first.client.established() && first.server.established());
  EXPECT_EQ(first.client.secret(), first.server.secret());
  EXPECT_NE(first.client.secret(), second.client.secret());
  EXPECT_THAT(first.to_client, testing::IsEmpty()) << "it has sent a ticket";
}

TEST(Tls, BothEndsLearnThatTheKeysDiffer) {
  TlsEnds ends({wrong_key, Digest{}});
  EXPECT_THAT(ends.step_server(), FailsWith(Errc::auth_failed));
  EXPECT_THAT(ends.step_client(), FailsWith(Errc::auth_failed));
}

TEST(Tls, BytesMayComeOneAtATime) {
  TlsEnds ends;
  const auto trickle = [&ends](Buffer& bytes, Tls& to, Buffer& answer) {
    for (const std::byte each : std::exchange(bytes, {})) {
      must(to.receive(bytes_of(each), ends.heard, answer));
    }
  };
  trickle(ends.to_server, ends.server, ends.to_client);
  trickle(ends.to_client, ends.client, ends.to_server);
  const Buffer message(40'000, std::byte{9});
  ends.client.send(message, ends.to_server);
  trickle(ends.to_server, ends.server, ends.to_client);
  EXPECT_EQ(ends.heard, message);
}

TEST(Tls, AnAlteredOrRepeatedRecordGivesNothing) {
  for (const bool repeated : {false, true}) {
    TlsEnds ends;
    ends.finish();
    ends.client.send(as_bytes("once"), ends.to_server);
    Buffer record = ends.to_server;
    if (repeated) {
      must(ends.step_server());
    } else {
      record.at(6) ^= std::byte{1};
    }
    ends.to_server = record;
    EXPECT_THAT(ends.step_server(), FailsWith(Errc::unreachable, "altered"));
    EXPECT_EQ(as_text(ends.heard), repeated ? "once" : "");
  }
}

TEST(Tls, AFirstRecordMustBeAWholeShortHello) {
  using namespace std::string_view_literals;
  for (const std::string_view opening :
       {"GET /"sv, "\x16\x03\x01\x10\x00"sv, "\x16\x03\x01\x00\x04\x01\x01\xff\xff"sv,
        "\x16\x03\x01\x00\x00"sv}) {
    TlsEnds ends;
    ends.to_server = Encoder().append(as_bytes(opening)).take();
    EXPECT_THAT(ends.step_server(), FailsWith(Errc::protocol));
  }
}

TEST(Tls, AClientMadeFromTheManualGetsTheSameSecret) {
  const ForeignEnd client;
  ::SSL_set_connect_state(client.ssl.get());
  ::SSL_set_psk_client_callback(client.ssl.get(), [](SSL*, const char*, char* identity, unsigned,
                                                     unsigned char* key, unsigned) {
    std::memcpy(identity, "railyard", sizeof "railyard");
    std::memcpy(key, right_key.data(), right_key.size());
    return unsigned{right_key.size()};
  });
  TlsEnds ends;
  for (int flight = 0; flight < 2; ++flight) {
    ends.to_server = client.step(std::exchange(ends.to_client, {}));
    must(ends.step_server());
  }
  ASSERT_TRUE(ends.server.established());
  EXPECT_STREQ(::SSL_get_version(client.ssl.get()), "TLSv1.3");
  EXPECT_STREQ(SSL_get_cipher(client.ssl.get()), "TLS_AES_128_GCM_SHA256");
  EVP_PKEY* share = nullptr;
  ASSERT_EQ(SSL_get_peer_tmp_key(client.ssl.get(), static_cast<void*>(&share)), 1);
  EXPECT_EQ(::EVP_PKEY_is_a(share, "X25519"), 1);
  ::EVP_PKEY_free(share);
  Digest secret{};
  constexpr std::string_view label = "EXPORTER-railyard";
  ::SSL_export_keying_material(client.ssl.get(), reinterpret_cast<unsigned char*>(secret.data()),
                               secret.size(), label.data(), label.size(), nullptr, 0, 0);
  EXPECT_EQ(secret, ends.server.secret());
}

TEST(Tls, AClientWithNoKeyIsRefused) {
  const ForeignEnd client;
  ::SSL_set_connect_state(client.ssl.get());
  TlsEnds ends;
  ends.to_server = client.step({});
  EXPECT_THAT(ends.step_server(), FailsWith(Errc::protocol));
}

TEST(Tls, ACertificateDoesNotStandInForTheKey) {
  const std::unique_ptr<EVP_PKEY, decltype(&::EVP_PKEY_free)> key(
      ::EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), ::EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&::X509_free)> certificate(::X509_new(), ::X509_free);
  ::X509_gmtime_adj(::X509_getm_notBefore(certificate.get()), 0);
  ::X509_gmtime_adj(::X509_getm_notAfter(certificate.get()), 3600);
  ::X509_set_pubkey(certificate.get(), key.get());
  ::X509_sign(certificate.get(), key.get(), nullptr);
  const ForeignEnd server;
  ::SSL_set_accept_state(server.ssl.get());
  ASSERT_EQ(::SSL_use_cert_and_key(server.ssl.get(), certificate.get(), key.get(), nullptr, 1), 1);
  TlsEnds ends;
  ends.to_client = server.step(ends.to_server);
  ASSERT_GT(ends.to_client.size(), 300) << "it has shown no certificate";
  EXPECT_THAT(ends.step_client(), FailsWith(Errc::protocol));
  EXPECT_FALSE(ends.client.established());
}

}  // namespace
}  // namespace railyard::test
