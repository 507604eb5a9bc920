#pragma once

// The handshake's carrier is the lane's own connection. Each message follows `lane_magic`.

#include "pmd/handshake.hpp"
#include "slowpath/dialler.hpp"

namespace railyard::tcp {

/// The refusal of a connection that came by another interface than its rail's, while the
/// neighbours' ARP caches are being corrected.
inline constexpr Errc wrong_interface = Errc::no_device;

bool send_message(const Fd& socket, Bytes message);
/// Reads one message into `received`, and not a byte of what follows it. Gives nothing until it has
/// all arrived, and then the peer's ticket, or its refusal as an error.
std::optional<Result<Bytes>> receive_ticket(const Fd& socket, const SocketAddress& peer,
                                            Buffer& received);

/// There is at least one way. Only that to `Route::remote` can lead to several nodes.
Status add_carrier(pmd::Request& request, std::vector<Dialler::Way> ways);
/// Answers a connection that has shown `ticket`. A lane takes the socket.
Status accept(pmd::Handshakes& handshakes, Fd& socket, Bytes ticket);

}  // namespace railyard::tcp
