#pragma once

#include "discovery/cluster_key.hpp"
#include "discovery/node_info.hpp"

namespace railyard {

/// The first bytes from a node that dials the discovery port.
inline constexpr std::string_view discovery_magic = "RYDS";

/// The first byte of each message on a discovery connection. Unknown ones are skipped once the
/// handshake is over.
enum class ControlType : std::uint8_t {
  refusal = 1,  ///< an `Errc` and a text; the connection then ends
  hello = 2,    ///< a `Hello` from each side, the dialler first; TLS follows
  keys = 3,     ///< a proof of each key that the sender holds
  ping = 4,
  node_info = 5,
  probe = 6,     ///< how many signals have been sent, and the rest that the sender asks for
  alive = 7,     ///< the same number, and the rest that this sender asks for
  reopen = 8,    ///< a session's number: its acceptor has work for it
  closed = 9,    ///< a session's number: it has ended with no lane to say so on
  note = 11,     ///< from one driver to another
  stalled = 12,  ///< a session's number: a lane of its acceptor gets nothing through
  park = 13,     ///< a session's number: its acceptor needs its queue pairs for another
};

Buffer encode_refusal(const Error& reason);

enum class Side : std::uint8_t { dialler, listener };

/// All that a side says in the clear. Every release can read it, and so learns why it is refused.
struct Hello {
  VersionRange versions{};
  bool has_key = false;
  std::uint64_t resumes = 0;  ///< the exchange that a dialler wants to go on with, or 0

  [[nodiscard]] Buffer encode() const;
  static Result<Hello> decode(Bytes message);
};

/// One side's part in what comes before and after TLS's own handshake. It does no I/O.
class Handshake {
 public:
  Handshake(Side side, VersionRange versions, bool has_key)
      : side_(side), own_{versions, has_key} {}

  /// After `finish`, a dialler's hello asks to resume.
  [[nodiscard]] Buffer hello() const { return own_.encode(); }
  /// Fails unless the sides have a version in common, and both have a key or neither has.
  Result<Hello> on_hello(Bytes message);
  /// The newest version that both sides speak.
  [[nodiscard]] std::uint16_t version() const { return version_; }
  /// What TLS gets for each of `keys`, or for none. These cover both hellos whole, so that no one
  /// can change a version range unnoticed.
  [[nodiscard]] std::vector<Digest> tls_keys(std::span<const Digest> keys, Bytes their_hello) const;
  /// Takes the secret that TLS has exported on the exchange's first connection.
  void finish(const Digest& secret);

  // After `finish`.

  /// Names this exchange in public. It is never 0.
  [[nodiscard]] std::uint64_t exchange() const { return exchange_; }
  /// The secret that only the exchange's two sides know. It signs their lanes' tickets, and stands
  /// in for the cluster key when they resume.
  [[nodiscard]] const Digest& secret() const { return secret_; }

  /// Makes the fields of a `keys` message, which are good for this exchange and this side alone.
  [[nodiscard]] Buffer prove(const ClusterKeys& keys) const;
  /// Whether the other side's `proofs` show that it holds one of `keys`.
  [[nodiscard]] bool proves_any(Bytes proofs, const ClusterKeys& keys) const;

 private:
  Side side_;
  std::uint16_t version_ = 0;
  Hello own_;
  std::uint64_t exchange_ = 0;
  Digest secret_{};
};

}  // namespace railyard
