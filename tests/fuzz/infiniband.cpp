// What an InfiniBand fabric brings: private data, and the subnet administrator's replies.

#include "fuzz/target.hpp"
#include "ib_pmd/wire.hpp"
#include "path_cache/mad.hpp"
#include "path_cache/sa_bytes.hpp"
#include "support/expect.hpp"

namespace railyard::test::fuzz {
namespace {

void read_private_data(Bytes input) {
  if (const auto offer = ib::Offer::decode(input); accepted(offer)) {
    const Buffer encoded = offer->encode();
    require(must(ib::Offer::decode(encoded)).encode() == encoded);
    require(offer->mtu >= IBV_MTU_256 && offer->mtu <= IBV_MTU_4096 && encoded.size() <= 56);
  }
  if (const auto refusal = ib::decode_refusal(input)) {
    require_plain(*refusal);
  }
  if (const auto metadata = ib::Metadata::decode(input)) {
    require(as_text(input).starts_with(as_text(metadata->encode())));
  }
}

std::vector<Buffer> private_data_samples() {
  return {ib::Offer{.xrc = true, .port = 9, .tag = 8, .srq = 5, .ticket = Buffer(40)}.encode(),
          ib::encode_refusal({Errc::rejected, "no"}), ib::Metadata{.gid = host_gid(1)}.encode()};
}

void read_sa_reply(Bytes input) {
  using namespace path_cache;
  require(id_of(input).has_value() == (input.size() >= 24));
  accepted(read_subscription(input));
  accepted(read_subscriptions(input));
  require(!read_notice(input) || acknowledge_report(input));
  for (const auto& destination : {std::optional<Gid>(), std::optional(host_gid(1))}) {
    const auto paths = read_paths(input, host_gid(0), destination);
    for (const PathRecord& path : accepted(paths) ? *paths : std::vector<PathRecord>()) {
      require(path.sgid == host_gid(0) && path.dgid == destination.value_or(path.dgid));
      require(path.dlid != 0 && path.mtu >= 256 && path.mtu <= 4096);
    }
  }
}

std::vector<Buffer> sa_reply_samples() {
  using namespace path_cache;
  return {table_answer(ask_for_paths(7, host_gid(0), {}, 127), paths_to_hosts(1, 2)),
          table_answer(ask_for_paths(7, host_gid(0), {}, 1), paths_to_hosts(1, 3, 1), 72),
          answer_to(ask_to_subscribe(7, Trap::in_service, true), 200),
          answer_to(ask_for_subscriptions(7, host_gid(0)), 128), report_of(65, host_gid(4))};
}

}  // namespace

const Target private_data{"private_data", read_private_data, private_data_samples};
const Target sa_replies{"sa_replies", read_sa_reply, sa_reply_samples};

}  // namespace railyard::test::fuzz
