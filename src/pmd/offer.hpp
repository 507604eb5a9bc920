#pragma once

// The messages of the handshake that makes a lane. Each side sends an offer, or the acceptor a
// refusal. docs/protocol.md describes them.

#include "base/errors.hpp"
#include "pmd/rail.hpp"

namespace railyard::pmd {

/// The first byte of an offer. It covers every driver's terms, and what its lanes then exchange.
inline constexpr std::uint8_t offer_version = 2;
/// The first byte of a refusal, in every version.
inline constexpr std::uint8_t refusal_mark = 0xff;
/// That byte, and the 16-bit size of the rest.
inline constexpr std::size_t offer_header_size = 3;

/// Every carrier has room for a refusal of this size, and no message is longer than the next.
inline constexpr std::size_t short_refusal_size = offer_header_size + 1 + refusal_detail_size;
inline constexpr std::size_t max_offer_size = 1024;

/// `Terms` is the plain structure in which a driver describes its end of the lane. If it has a
/// method `is_valid`, decoding checks that.
template <class Terms>
struct Offer {
  Terms terms;
  Bytes ticket;  ///< it points into the message
};

/// An offer with no terms.
Buffer encode_ticket(Bytes ticket);
/// A long detail is cut short, so that the message fits in `room`.
Buffer encode_refusal(const Error& reason, std::size_t room = max_offer_size);
/// The size of the whole message, as far as its first bytes tell.
std::size_t offer_size(Bytes beginning);
/// Passes over `terms_size` bytes of terms. A refusal becomes the error that it carries, and
/// whatever follows the message is padding.
Result<Bytes> decode_ticket(Bytes message, std::size_t terms_size = 0);
Error malformed_offer();

template <Plain Terms>
Buffer encode_offer(const Terms& terms, Bytes ticket) {
  return encode_ticket(Encoder().put(terms).append(ticket).bytes());
}

template <Plain Terms>
Result<Offer<Terms>> decode_offer(Bytes message) {
  const auto ticket = decode_ticket(message, sizeof(Terms));
  if (!ticket) {
    return ticket.error();
  }
  const auto terms = load<Terms>(message.data() + offer_header_size);
  if constexpr (requires { terms.is_valid(); }) {
    if (!terms.is_valid()) {
      return malformed_offer();
    }
  }
  return Offer<Terms>{terms, *ticket};
}

}  // namespace railyard::pmd
