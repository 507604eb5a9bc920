#pragma once

// A lane is set up with one packet each way. Each starts with the version and an error code, a byte
// each. A refusal's detail follows a nonzero code. Otherwise it is a hello: an `EndInfo` and the
// ticket follow, and the packet carries the sender's doorbell and, from the acceptor, the segment.

#include <memory>

#include "pmd/rail.hpp"
#include "shm_pmd/port.hpp"

namespace railyard::shm {

inline constexpr std::size_t max_handshake_size = 512;

/// What each end says about itself.
struct EndInfo {
  std::uint64_t salt = 0;  ///< for the stamps of the ring that this end writes
  std::uint64_t has_membarrier = 0;
  AttachToken token;
};

/// A peer's packet that is not a refusal.
struct Hello {
  EndInfo info;
  Buffer ticket;
  Fd doorbell;
  Fd segment;

  /// A refusal becomes the error that it carries.
  static Result<Hello> decode(Packet packet);
};

void send_refusal(const Fd& socket, const Error& reason);

/// One end's part in setting up a lane, on the slow path.
class Handshake {
 public:
  Handshake(Role role, std::shared_ptr<pmd::Port> port, bool attach);

  /// The connector has no `segment` to send.
  Status send_hello(const Fd& socket, Bytes ticket, const Fd& segment = {}) const;
  /// Maps the memory that the peer sent, after which `build` cannot fail.
  Status prepare(const Hello& hello, const Fd& segment);
  std::unique_ptr<pmd::Lane> build(Fd socket) &&;

 private:
  Role role_;
  std::shared_ptr<Port> port_;
  std::unique_ptr<const std::uint64_t> token_word_;
  EndInfo ours_;
  EndInfo theirs_;
  Mapping segment_;
  std::shared_ptr<Doorbell> peer_doorbell_;
};

}  // namespace railyard::shm
