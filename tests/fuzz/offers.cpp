// The handshake that makes a lane, with each driver's terms.

#include "efa_pmd/wire.hpp"
#include "eth_pmd/wire.hpp"
#include "fuzz/target.hpp"
#include "ib_pmd/wire.hpp"
#include "shm_pmd/carrier.hpp"

namespace railyard::test::fuzz {
namespace {

/// What is accepted is the start of the input, and lies within it.
template <class Terms>
void read_offer_with(Bytes input) {
  if (const auto offer = pmd::decode_offer<Terms>(input); accepted(offer)) {
    const Buffer encoded = pmd::encode_offer(offer->terms, offer->ticket);
    require(offer->ticket.size() <= pmd::max_ticket_size &&
            encoded.size() == pmd::offer_size(input));
    require(as_text(input).starts_with(as_text(encoded)));
  }
}

void read_offer(Bytes input) {
  read_offer_with<shm::Terms>(input);
  read_offer_with<eth::Terms>(input);
  read_offer_with<ib::CmTerms>(input);
  read_offer_with<efa::LaneOffer>(input);
  if (const auto ticket = pmd::decode_ticket(input); accepted(ticket)) {
    require(as_text(input).starts_with(as_text(pmd::encode_ticket(*ticket))));
  } else {
    const Buffer refusal = pmd::encode_refusal(ticket.error(), pmd::short_refusal_size);
    require(refusal.size() <= pmd::short_refusal_size);
    require(pmd::decode_ticket(refusal).error().code() == ticket.error().code());
  }
}

std::vector<Buffer> offer_samples() {
  const Buffer ticket(pmd::max_ticket_size);
  return {pmd::encode_ticket(ticket),
          pmd::encode_offer(shm::Terms{}, ticket),
          pmd::encode_offer(eth::Terms{1458}, ticket),
          pmd::encode_offer(ib::CmTerms{.tag = 8, .srq = 5, .port = 9}, ticket),
          pmd::encode_offer(efa::LaneOffer{.token = 2}, ticket),
          pmd::encode_refusal({Errc::rejected, "no"})};
}

}  // namespace

const Target offers{"offers", read_offer, offer_samples};

}  // namespace railyard::test::fuzz
