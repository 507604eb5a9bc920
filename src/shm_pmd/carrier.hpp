#pragma once

// The handshake's carrier is a local socket, which the lane then keeps. Each offer is one packet,
// with the sender's doorbell and, from the acceptor, the segment.

#include "pmd/handshake.hpp"
#include "shm_pmd/address.hpp"
#include "shm_pmd/port.hpp"

namespace railyard::shm {

struct Terms {
  std::uint64_t salt = 0;  ///< for the stamps of the ring that this end writes
  std::uint64_t has_membarrier = 0;
  AttachToken token;
};
static_assert(sizeof(Terms) == 32);

Status add_carrier(pmd::Request& request, const Address& peer, bool attach);
/// Implements `pmd::SocketAcceptor::Accept`.
std::optional<Status> accept(pmd::Handshakes& handshakes, Fd& socket, bool attach);

}  // namespace railyard::shm
