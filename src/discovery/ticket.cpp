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
  if (!used_ && epoch == std::uint64_t{newest_} + 1) {
    newest_ = epoch;
    return true;
  }
  if (!used_) {
    used_ = std::make_unique<std::bitset<width>>(~std::bitset<width>() >>
                                                 (width - std::min<std::size_t>(newest_, width)));
  }
  std::bitset<width>& used = *used_;
  if (epoch > newest_) {
    used <<= std::min<std::size_t>(epoch - newest_, width);
    newest_ = epoch;
  }
  const std::size_t age = newest_ - epoch;
  if (age >= width || used[age]) {
    return false;
  }
  used[age] = true;
  return true;
}

}  // namespace railyard
