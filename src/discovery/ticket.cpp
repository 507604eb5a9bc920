#include "discovery/ticket.hpp"

#include <algorithm>

namespace railyard {
namespace {

constexpr std::size_t mac_size = 16;
static_assert(sizeof(Ticket) + mac_size == pmd::max_ticket_size);

}  // namespace

Buffer Ticket::sign(const Digest& secret, Side signer) const {
  const Digest mac =
      authenticate(secret, signer == Side::dialler ? "connect" : "accept", {bytes_of(*this)});
  return Encoder().put(*this).append(std::span(mac).first(mac_size)).take();
}

std::optional<Ticket> Ticket::peek(Bytes signed_ticket) {
  if (signed_ticket.size() != pmd::max_ticket_size) {
    return std::nullopt;
  }
  return load<Ticket>(signed_ticket.data());
}

std::optional<Ticket> Ticket::verify(Bytes signed_ticket, const Digest& secret, Side signer) {
  const auto ticket = peek(signed_ticket);
  return ticket && same_secret(signed_ticket, ticket->sign(secret, signer)) ? ticket : std::nullopt;
}

bool EpochWindow::use(std::uint32_t epoch) {
  if (epoch > newest_) {
    used_ <<= std::min<std::size_t>(epoch - newest_, width);
    newest_ = epoch;
  }
  const std::size_t age = newest_ - epoch;
  if (age >= width || used_[age]) {
    return false;
  }
  used_[age] = true;
  return true;
}

}  // namespace railyard
