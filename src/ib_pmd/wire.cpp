#include "ib_pmd/wire.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ib_pmd/completion.hpp"
#include "pmd/rail.hpp"

namespace railyard::ib {
namespace {

constexpr std::uint8_t wire_version = 1;
// How much private data rdma_cm carries, in the port space that carries less.
constexpr std::size_t request_room = 56;
constexpr std::size_t rejection_room = 136;

constexpr std::uint8_t xrc_flag = 1;
constexpr std::uint8_t reciprocal_flag = 2;
// The upper half of the flags is the lane's index.
constexpr unsigned lane_index_shift = 4;
static_assert(pmd::max_lanes_per_pair <= 1U << lane_index_shift);

struct Header {
  std::uint8_t version = wire_version;
  std::uint8_t length = 0;  ///< of the whole private data, since the kernel pads that
  std::uint8_t flags = 0;
  std::uint8_t code = 0;  ///< an offer's MTU, or a refusal's `Errc`
};
constexpr std::size_t offer_fields_size = 12;
static_assert(sizeof(Header) + offer_fields_size + pmd::max_ticket_size <= request_room);
static_assert(sizeof(Header) + pmd::refusal_detail_size <= rejection_room);

struct Message {
  Header header;
  Bytes body;
};

void put_big_endian(Encoder& encoder, std::uint32_t value, std::size_t size) {
  encoder.append(bytes_of(htobe32(value)).last(size));
}

std::uint32_t get_big_endian(Decoder& decoder, std::size_t size) {
  std::uint32_t value = 0;
  for (const std::byte byte : decoder.take(size)) {
    value = value << 8U | std::to_integer<std::uint32_t>(byte);
  }
  return value;
}

Buffer encode_message(Header header, Bytes body) {
  header.length = static_cast<std::uint8_t>(sizeof header + body.size());
  return Encoder().put(header).append(body).take();
}

Error malformed(std::string_view how) {
  return fail(Errc::protocol, "the rdma_cm private data is {}; is the peer a Railyard node?", how);
}

Result<Message> decode_message(Bytes private_data) {
  Decoder decoder(private_data);
  const auto header = decoder.get<Header>();
  if (decoder.ok() && header.version != wire_version) {
    return fail(Errc::incompatible,
                "the ib drivers speak versions {} and {}; run the same release on both nodes",
                wire_version, header.version);
  }
  const Bytes body = decoder.take(header.length - sizeof header);
  if (!decoder.ok()) {
    return malformed("too short");
  }
  return Message{header, body};
}

}  // namespace

Buffer Metadata::encode() const {
  return Encoder()
      .put(port)
      .put(fabric)
      .put(xrc)
      .put(rail_id)
      .put(gid)
      .put(lid)
      .put(lmc)
      .put(manager_lid)
      .take();
}

std::optional<Metadata> Metadata::decode(Bytes bytes) {
  Decoder decoder(bytes);
  const Metadata metadata{.port = decoder.get<std::uint16_t>(),
                          .fabric = decoder.get<Fabric>(),
                          .xrc = decoder.get<XrcMode>(),
                          .rail_id = decoder.get<std::uint64_t>(),
                          .gid = decoder.get<Gid>(),
                          .lid = decoder.get<std::uint16_t>(),
                          .lmc = decoder.get<std::uint8_t>(),
                          .manager_lid = decoder.get<std::uint16_t>()};
  if (!decoder.ok()) {
    return {};
  }
  return metadata;
}

Buffer Offer::encode() const {
  Encoder body;
  put_big_endian(body, port, 2);
  put_big_endian(body, tag, 4);
  put_big_endian(body, target, 3);
  put_big_endian(body, srq, 3);
  const auto flags = static_cast<std::uint8_t>(
      (xrc ? xrc_flag : 0U) | (reciprocal ? reciprocal_flag : 0U) | lane_index << lane_index_shift);
  return encode_message({.flags = flags, .code = static_cast<std::uint8_t>(mtu)},
                        body.append(ticket).bytes());
}

Result<Offer> Offer::decode(Bytes private_data) {
  const auto message = decode_message(private_data);
  if (!message) {
    return message.error();
  }
  const auto& [header, body] = *message;
  if (body.size() < offer_fields_size) {
    return malformed("too short");
  }
  if (header.code < IBV_MTU_256 || header.code > IBV_MTU_4096) {
    return malformed("malformed");
  }
  Decoder decoder(body);
  const Offer offer{.xrc = (header.flags & xrc_flag) != 0,
                    .reciprocal = (header.flags & reciprocal_flag) != 0,
                    .mtu = static_cast<ibv_mtu>(header.code),
                    .port = static_cast<std::uint16_t>(get_big_endian(decoder, 2)),
                    .tag = get_big_endian(decoder, 4),
                    .target = get_big_endian(decoder, 3),
                    .srq = get_big_endian(decoder, 3),
                    .ticket = decoder.rest(),
                    .lane_index = unsigned{header.flags} >> lane_index_shift};
  if (offer.ticket.size() > pmd::max_ticket_size || (offer.tag & token_flags) != 0) {
    return malformed("malformed");
  }
  return offer;
}

Buffer encode_refusal(const Error& error) {
  return encode_message({.code = static_cast<std::uint8_t>(error.code())},
                        as_bytes(error.detail().substr(0, rejection_room - sizeof(Header))));
}

std::optional<Error> decode_refusal(Bytes private_data) {
  if (private_data.empty() || private_data.front() == std::byte{}) {
    return std::nullopt;
  }
  const auto message = decode_message(private_data);
  if (!message) {
    return message.error();
  }
  return Error(errc_from_wire(message->header.code), printable(as_text(message->body)));
}

}  // namespace railyard::ib
