#include "pmd/offer.hpp"

#include "base/text.hpp"

namespace railyard::pmd {
namespace {

Buffer with_header(std::uint8_t first, Bytes body) {
  return Encoder().put(first).put(static_cast<std::uint16_t>(body.size())).append(body).take();
}

}  // namespace

Buffer encode_ticket(Bytes ticket) { return with_header(offer_version, ticket); }

Buffer encode_refusal(const Error& reason, std::size_t room) {
  const Bytes detail = as_bytes(reason.detail().substr(0, room - offer_header_size - 1));
  return with_header(refusal_mark, Encoder().put(reason.code()).append(detail).bytes());
}

std::size_t offer_size(Bytes beginning) {
  Decoder decoder(beginning);
  decoder.take(1);
  return offer_header_size + decoder.get<std::uint16_t>();
}

Result<Bytes> decode_ticket(Bytes message, std::size_t terms_size) {
  Decoder decoder(message);
  const auto first = decoder.get<std::uint8_t>();
  if (decoder.ok() && first != offer_version && first != refusal_mark) {
    return fail(Errc::incompatible,
                "the nodes' lanes speak versions {} and {}; run the same release on both",
                offer_version, first);
  }
  Decoder body(decoder.take(decoder.get<std::uint16_t>()));
  if (!decoder.ok() || offer_size(message) > max_offer_size) {
    return malformed_offer();
  }
  if (first == refusal_mark) {
    // Unlike a peer's other errors, a refusal may say `try_again`, as while its node makes room.
    const auto code = body.get<Errc>();
    return Error(code == Errc::try_again ? code : errc_from_wire(static_cast<unsigned>(code)),
                 printable(as_text(body.rest())));
  }
  body.take(terms_size);
  if (!body.ok() || body.rest().size() > max_ticket_size) {
    return malformed_offer();
  }
  return body.rest();
}

Error malformed_offer() {
  return {Errc::protocol, "the lane's handshake is malformed; is the peer a Railyard node?"};
}

}  // namespace railyard::pmd
