#pragma once

#include "discovery/cluster_key.hpp"
#include "discovery/node_info.hpp"

namespace railyard {

/// The first bytes from a node that dials the discovery port.
inline constexpr std::string_view discovery_magic = "RYDS";
/// The first bytes from a node that has lost its connection. A `ResumeRequest` follows.
inline constexpr std::string_view resume_magic = "RYRS";

/// The first byte of each message on a discovery connection. Unknown ones are skipped once the
/// handshake is over.
enum class ControlType : std::uint8_t {
  refusal = 1,  ///< an `Errc` and a text; the connection then ends
  hello,        ///< from each side: versions, whether it has a key, and a nonce
  proof,        ///< from each side, the dialler first: a MAC and its node info
  ping,
  node_info,
  probe,    ///< how many signals have been sent
  alive,    ///< the same number
  reopen,   ///< a session's number: its acceptor has work for it
  closed,   ///< a session's number: it has ended with no lane to say so on
  resumed,  ///< a MAC: the listener's answer to a `ResumeRequest`
  note,     ///< from one driver to another
  stalled,  ///< a session's number: a lane of its acceptor gets nothing through
  park,     ///< a session's number: its acceptor needs its queue pairs for another
};

Buffer encode_refusal(const Error& reason);

struct ResumeRequest {
  std::uint64_t exchange = 0;
  /// Rises with each request, so that none is good twice, or after a later one.
  std::uint64_t attempt = 0;
  Digest mac{};
};

enum class Side : std::uint8_t { dialler, listener };

/// Challenge and response, in both directions, as a pure state machine. Neither side shows node
/// info or a proof before the other's nonce, and the listener not before the dialler's proof.
class Handshake {
 public:
  /// The dialler shows its first key, and the listener answers with that one if it has it. With no
  /// key, the other side must have none either.
  Handshake(Side side, ClusterKeys keys, VersionRange versions);

  [[nodiscard]] Bytes hello() const { return hello_; }
  Status on_hello(Bytes message);
  [[nodiscard]] bool greeted() const { return version_ != 0; }

  // After `on_hello`.

  [[nodiscard]] Buffer proof(const NodeInfo& node_info) const;
  [[nodiscard]] Result<NodeInfo> on_proof(Bytes message);
  /// The newest version that both sides speak.
  [[nodiscard]] std::uint16_t version() const { return version_; }

  // After `on_proof`.

  /// Names this exchange in public.
  [[nodiscard]] std::uint64_t exchange() const;
  /// The secret that only the exchange's two sides know, which signs their lanes' tickets.
  [[nodiscard]] const Digest& secret() const { return secret_; }

  // How the two sides know each other again on a new connection.

  [[nodiscard]] ResumeRequest request_resume();
  [[nodiscard]] bool accept_resume(const ResumeRequest& request);
  /// The listener's answer to the latest request, which the dialler checks with the next function.
  [[nodiscard]] Buffer resume_answer() const;
  [[nodiscard]] bool is_resume_answer(Bytes message) const;

 private:
  Side side_;
  ClusterKeys keys_;
  VersionRange versions_;
  Buffer hello_;
  std::uint16_t version_ = 0;
  std::vector<Digest> possible_secrets_;  ///< one for each key that the exchange may be using
  Digest secret_{};
  std::uint64_t last_attempt_ = 0;
};

}  // namespace railyard
