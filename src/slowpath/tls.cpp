#include "slowpath/tls.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <new>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/errors.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

/// Every key has the same name, which therefore tells a recorder nothing. A server tries each.
constexpr std::string_view psk_identity = "railyard";
constexpr std::string_view exporter_label = "EXPORTER-railyard";
constexpr const char* suite_name = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> suite_number = {0x13, 0x01};
// A hello takes about 250 bytes. This leaves room for a later release's key shares.
constexpr std::size_t longest_opening = 4 * kib;

Error not_our_tls() { return {Errc::protocol, "it does not speak Railyard's protocol"}; }

/// Versions of OpenSSL differ in the alert by which they refuse a key.
bool is_other_key(unsigned long error) {
  const int reason = ERR_GET_REASON(error);
  return reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
         reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER;
}

}  // namespace

/// What all connections share, and OpenSSL's calls back into them. It is never freed.
struct Tls::Library {
  /// The caller holds a `CryptoGuard`.
  static const Library& get() {
    static const Library instance{make_context(), make_method()};
    return instance;
  }

  static SSL_CTX* make_context() {
    SSL_CTX* const made = ::SSL_CTX_new_ex(crypto_context(), nullptr, ::TLS_method());
    if (made == nullptr) {
      return nullptr;
    }
    // The system's or the application's configuration has just been applied, and is overruled here.
    ::SSL_CTX_clear_options(made, ::SSL_CTX_get_options(made));
    ::SSL_CTX_set_options(made, SSL_OP_NO_TICKET);
    ::SSL_CTX_set_num_tickets(made, 0);
    ::SSL_CTX_set_security_level(made, 2);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(made, SSL_MODE_RELEASE_BUFFERS);
    ::SSL_CTX_set_psk_use_session_callback(made, offer_key);
    ::SSL_CTX_set_psk_find_session_callback(made, find_key);
    const bool set = SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) == 1 &&
                     SSL_CTX_set_max_proto_version(made, TLS1_3_VERSION) == 1 &&
                     ::SSL_CTX_set_ciphersuites(made, suite_name) == 1 &&
                     SSL_CTX_set1_groups_list(made, "X25519") == 1;
    if (!set) {
      ::SSL_CTX_free(made);
    }
    return set ? made : nullptr;
  }

  /// Unlike OpenSSL's own streams in memory, this one keeps no buffer between calls.
  static BIO_METHOD* make_method() {
    BIO_METHOD* const made = ::BIO_meth_new(BIO_TYPE_SOURCE_SINK, "railyard");
    if (made != nullptr) {
      ::BIO_meth_set_read_ex(made, take_input);
      ::BIO_meth_set_write_ex(made, add_output);
      ::BIO_meth_set_ctrl(
          made, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    }
    return made;
  }

  static Tls& owner_of(BIO* stream) { return *static_cast<Tls*>(::BIO_get_data(stream)); }

  static int take_input(BIO* stream, char* to, std::size_t room, std::size_t* taken) {
    Bytes& input = owner_of(stream).input_;
    BIO_clear_retry_flags(stream);
    *taken = std::min(room, input.size());
    if (*taken == 0) {
      BIO_set_retry_read(stream);
      return 0;
    }
    std::memcpy(to, input.data(), *taken);
    input = input.subspan(*taken);
    return 1;
  }

  static int add_output(BIO* stream, const char* from, std::size_t size, std::size_t* added) {
    Buffer& output = *owner_of(stream).output_;
    const Bytes bytes = std::as_bytes(std::span(from, size));
    output.insert(output.end(), bytes.begin(), bytes.end());
    *added = size;
    return 1;
  }

  static int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*size*/,
                      SSL_SESSION** found) {
    const Digest& key = owner_of(::SSL_get_rbio(ssl)).keys_.front();
    std::unique_ptr<SSL_SESSION, decltype(&::SSL_SESSION_free)> session(::SSL_SESSION_new(),
                                                                        ::SSL_SESSION_free);
    const bool made =
        session &&
        ::SSL_SESSION_set1_master_key(
            session.get(), reinterpret_cast<const unsigned char*>(key.data()), key.size()) == 1 &&
        ::SSL_SESSION_set_cipher(session.get(), ::SSL_CIPHER_find(ssl, suite_number.data())) == 1 &&
        ::SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) == 1;
    *found = made ? session.release() : nullptr;
    return made ? 1 : 0;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity,
                       std::size_t* size, SSL_SESSION** offered) {
    *identity = reinterpret_cast<const unsigned char*>(psk_identity.data());
    *size = psk_identity.size();
    return find_key(ssl, *identity, *size, offered);
  }

  SSL_CTX* context;
  BIO_METHOD* method;
};

Status Tls::prepare() {
  const CryptoGuard guard;
  if (!guard) {
    return fail(Errc::shut_down, "the process is exiting; start nodes before that");
  }
  if (Library::get().context == nullptr || Library::get().method == nullptr) {
    return fail(Errc::system, "OpenSSL offers no TLS 1.3 with X25519 and {}; install another build",
                suite_name);
  }
  return {};
}

Tls::~Tls() {
  if (const CryptoGuard guard; guard) {
    ::SSL_free(ssl_);
  }
}

void Tls::open() {
  ::SSL_free(ssl_);
  ssl_ = ::SSL_new(Library::get().context);
  BIO* const stream = ssl_ != nullptr ? ::BIO_new(Library::get().method) : nullptr;
  if (stream == nullptr) {
    throw std::bad_alloc();
  }
  ::BIO_set_data(stream, this);
  ::BIO_set_init(stream, 1);
  ::SSL_set_bio(ssl_, stream, stream);
  if (role_ == Role::client) {
    // No authority is trusted, so a server that shows a certificate in place of the key fails.
    ::SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
    ::SSL_set_connect_state(ssl_);
  } else {
    ::SSL_set_verify(ssl_, SSL_VERIFY_NONE, nullptr);
    ::SSL_set_accept_state(ssl_);
  }
}

Status Tls::receive(Bytes bytes, Buffer& plain, Buffer& sealed) {
  const CryptoGuard guard;
  if (!guard) {
    return {};
  }
  input_ = bytes;
  output_ = &sealed;
  if (ssl_ == nullptr && role_ == Role::server) {
    return answer_opening();
  }
  if (ssl_ == nullptr) {
    open();
  }
  const Status shaken = established_ ? Status() : shake_hands();
  return shaken && established_ ? read(plain) : shaken;
}

/// OpenSSL takes tens of kilobytes for a handshake. So it is shown nothing until the client's hello
/// is whole, and that must prove a key at once.
Status Tls::answer_opening() {
  opening_.insert(opening_.end(), input_.begin(), input_.end());
  if (opening_.size() < SSL3_RT_HEADER_LENGTH) {
    return {};
  }
  const std::size_t size =
      SSL3_RT_HEADER_LENGTH +
      (std::to_integer<std::size_t>(opening_[3]) << 8U | std::to_integer<std::size_t>(opening_[4]));
  if (opening_[0] != std::byte{SSL3_RT_HANDSHAKE} || size > longest_opening ||
      opening_.size() > size) {
    return not_our_tls();
  }
  if (opening_.size() < size) {
    return {};
  }
  const Buffer opening = std::exchange(opening_, {});
  const std::size_t before = output_->size();
  for (;; keys_.erase(keys_.begin())) {
    output_->resize(before);  // Only the last key's alert is sent.
    input_ = opening;
    open();
    Status answered = shake_hands();
    if (answered) {
      return ::SSL_session_reused(ssl_) == 1 ? Status() : not_our_tls();
    }
    if (answered.error().code() != Errc::auth_failed || keys_.size() == 1) {
      return answered;
    }
  }
}

Status Tls::shake_hands() {
  const int result = ::SSL_do_handshake(ssl_);
  if (::SSL_get_error(ssl_, result) == SSL_ERROR_WANT_READ) {
    return {};
  }
  if (result != 1) {
    return is_other_key(::ERR_peek_last_error()) ? Error(Errc::auth_failed) : not_our_tls();
  }
  if (::SSL_session_reused(ssl_) != 1 ||
      ::SSL_export_keying_material(ssl_, reinterpret_cast<unsigned char*>(secret_.data()),
                                   secret_.size(), exporter_label.data(), exporter_label.size(),
                                   nullptr, 0, 0) != 1) {
    return not_our_tls();
  }
  established_ = true;
  keys_ = std::vector<Digest>();
  return {};
}

Status Tls::read(Buffer& plain) {
  std::array<std::byte, SSL3_RT_MAX_PLAIN_LENGTH> room;
  for (std::size_t size = 0; ::SSL_read_ex(ssl_, room.data(), room.size(), &size) == 1;) {
    plain.insert(plain.end(), room.data(), room.data() + size);
  }
  if (::SSL_get_error(ssl_, 0) != SSL_ERROR_WANT_READ) {
    return fail(Errc::unreachable, "its bytes were altered on the way");
  }
  return {};
}

void Tls::send(Bytes plain, Buffer& sealed) {
  if (const CryptoGuard guard; guard) {
    output_ = &sealed;
    // A failure breaks the connection, which the next `receive` reports.
    std::size_t written = 0;
    ::SSL_write_ex(ssl_, plain.data(), plain.size(), &written);
  }
}

}  // namespace railyard
