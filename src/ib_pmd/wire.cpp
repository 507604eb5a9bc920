#include "ib_pmd/wire.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "pmd/rail.hpp"

namespace railyard::ib {
namespace {

constexpr std::uint8_t wire_version = 1;
// What rdma_cm carries in a request and in a rejection.
constexpr std::size_t request_room = 56;
constexpr std::size_t rejection_room = 148;

struct Header {
  std::uint8_t version = wire_version;
  std::uint8_t body_size = 0;  ///< since the kernel pads what follows
  std::uint8_t mtu = 0;        ///< in an offer
  std::uint8_t code = 0;       ///< in a refusal
};
static_assert(sizeof(Header) + pmd::max_ticket_size <= request_room);
static_assert(sizeof(Header) + pmd::refusal_detail_size <= rejection_room);

struct Message {
  Header header;
  Bytes body;
};

Buffer encode_message(Header header, Bytes body) {
  header.body_size = static_cast<std::uint8_t>(body.size());
  return Encoder().put(header).append(body).take();
}

Error malformed() {
  return {Errc::protocol, "the peer's rdma_cm private data is malformed; is it a Railyard node?"};
}

Result<Message> decode_message(Bytes private_data) {
  Decoder decoder(private_data);
  const auto header = decoder.get<Header>();
  if (header.version > wire_version) {
    return fail(Errc::incompatible,
                "the ib drivers speak versions {} and {}; run the same release on both nodes",
                wire_version, header.version);
  }
  const Bytes body = decoder.take(header.body_size);
  if (!decoder.ok() || header.version == 0) {
    return malformed();
  }
  return Message{header, body};
}

}  // namespace

Buffer Metadata::encode() const { return Encoder().put(port).put(fabric).take(); }

std::optional<Metadata> Metadata::decode(Bytes bytes) {
  Decoder decoder(bytes);
  const Metadata metadata{.port = decoder.get<std::uint16_t>(), .fabric = decoder.get<Fabric>()};
  if (!decoder.ok() || metadata.port == 0) {
    return {};
  }
  return metadata;
}

Buffer Offer::encode() const {
  return encode_message({.mtu = static_cast<std::uint8_t>(mtu)}, ticket);
}

Result<Offer> Offer::decode(Bytes private_data) {
  const auto message = decode_message(private_data);
  if (!message) {
    return message.error();
  }
  const auto& [header, body] = *message;
  if (header.mtu < IBV_MTU_256 || header.mtu > IBV_MTU_4096 || body.size() > pmd::max_ticket_size) {
    return malformed();
  }
  return Offer{.mtu = static_cast<ibv_mtu>(header.mtu), .ticket = body};
}

Buffer encode_refusal(const Error& error) {
  return encode_message({.code = static_cast<std::uint8_t>(error.code())},
                        as_bytes(error.detail().substr(0, rejection_room - sizeof(Header))));
}

Error decode_refusal(Bytes private_data) {
  const auto message = decode_message(private_data);
  if (!message) {
    return message.error();
  }
  return {errc_from_wire(message->header.code), printable(as_text(message->body))};
}

}  // namespace railyard::ib
