#include "eth_pmd/packet_cipher.hpp"

namespace railyard::eth {
namespace {

constexpr std::size_t number_size = sizeof(std::uint64_t);
static_assert(seal_size == Aead::tag_size + number_size && max_mtu <= Aead::max_text_size);

/// The headers before these are the network's to change.
Bytes authenticated_part(const Headers& headers) {
  return std::as_bytes(std::span(&headers, 1)).subspan(offsetof(Headers, type));
}

Digest pong_secret(const Digest& secret) { return authenticate(secret, "pong", {}); }

std::optional<std::uint64_t> number_of(Bytes sealed) {
  return sealed.size() >= seal_size
             ? std::optional(load<std::uint64_t>(sealed.last(number_size).data()))
             : std::nullopt;
}

void seal_packet(Aead& aead, std::uint64_t number, const Headers& headers, MutableBytes payload) {
  aead.seal(number, authenticated_part(headers), payload, payload.data());
  store(payload.data() + payload.size() + Aead::tag_size, number);
}

bool open_packet(Aead& aead, std::uint64_t number, const Headers& headers, MutableBytes sealed) {
  return aead.open(number, authenticated_part(headers), sealed.first(sealed.size() - number_size));
}

}  // namespace

void ReplayWindow::add(std::uint64_t number) {
  for (std::uint64_t skipped = end_; skipped < number && skipped - end_ < width; ++skipped) {
    seen_[skipped % width] = false;
  }
  seen_[number % width] = true;
  end_ = std::max(end_, number + 1);
}

PacketCipher::PacketCipher(const pmd::LaneKeys& keys)
    : sealer_(keys.send), opener_(keys.receive), pong_opener_(pong_secret(keys.receive)) {}

Bytes PacketCipher::seal(const Headers& headers, MutableBytes payload) {
  seal_packet(sealer_, packets_sealed_++, headers, payload);
  return {payload.data(), payload.size() + seal_size};
}

std::optional<PacketCipher::Opened> PacketCipher::open(const Headers& headers,
                                                       MutableBytes sealed) {
  const auto number = number_of(sealed);
  const bool is_pong = headers.type == Type::pong;
  if (!number || !(is_pong ? *number >= next_pong_ : packets_.is_new(*number)) ||
      !open_packet(is_pong ? pong_opener_ : opener_, *number, headers, sealed)) [[unlikely]] {
    return std::nullopt;
  }
  if (is_pong) [[unlikely]] {
    next_pong_ = *number + 1;
  } else {
    packets_.add(*number);
  }
  return Opened{sealed.first(sealed.size() - seal_size), *number};
}

// Pings are rare, so an idle lane keeps no cipher for them.
std::optional<Buffer> PongSealer::answer(const Headers& ping, Bytes sealed, const Headers& pong) {
  const auto number = number_of(sealed);
  if (!number || *number < next_ping_) {
    return std::nullopt;
  }
  Buffer payload(sealed.begin(), sealed.end());
  if (Aead opener(keys_.receive); !open_packet(opener, *number, ping, payload)) {
    return std::nullopt;
  }
  next_ping_ = *number + 1;
  Aead sealer(pong_secret(keys_.send));
  seal_packet(sealer, *number, pong, MutableBytes(payload).first(payload.size() - seal_size));
  return payload;
}

}  // namespace railyard::eth
