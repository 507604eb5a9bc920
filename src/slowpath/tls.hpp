#pragma once

#include <vector>

#include <railyard/result.hpp>

#include "base/codec.hpp"
#include "base/crypto.hpp"

namespace railyard {

/// One end of a TLS 1.3 connection that rests on a pre-shared key and an ephemeral exchange. It
/// does no I/O. Once the process has begun to exit, it drops what it is given.
class Tls : Immovable {
 public:
  enum class Role : std::uint8_t { client, server };

  /// Sets OpenSSL up, so that the first connection need not.
  static Status prepare();

  /// A client uses the first key, and a server accepts any.
  Tls(Role role, std::vector<Digest> keys) : role_(role), keys_(std::move(keys)) {}
  ~Tls();

  /// Takes bytes from the other end, and appends what they say to `plain` and the answer to
  /// `sealed`. A client begins by taking none. The error is `auth_failed` for another key.
  Status receive(Bytes bytes, Buffer& plain, Buffer& sealed);
  [[nodiscard]] bool established() const { return established_; }

  // These need an established connection.

  void send(Bytes plain, Buffer& sealed);
  /// Only the two ends know it, and a key that leaks later does not reveal it.
  [[nodiscard]] const Digest& secret() const { return secret_; }

 private:
  struct Library;

  void open();
  Status answer_opening();
  Status shake_hands();
  Status read(Buffer& plain);

  Role role_;
  bool established_ = false;
  std::vector<Digest> keys_;  ///< yet to be tried, the current one first
  Buffer opening_;            ///< a client's first record, until it is whole
  SSL* ssl_ = nullptr;
  // What OpenSSL reads and writes during a call.
  Bytes input_;
  Buffer* output_ = nullptr;
  Digest secret_{};
};

}  // namespace railyard
