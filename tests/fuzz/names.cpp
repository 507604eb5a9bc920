// What users type: NIDs, addresses and `--net`.

#include "base/net_spec.hpp"
#include "fuzz/target.hpp"
#include "support/expect.hpp"

namespace railyard::test::fuzz {
namespace {

void read_nid(Bytes input) {
  if (const auto nid = Nid::parse(as_text(input)); accepted(nid)) {
    require(must(Nid::parse(nid->to_string())) == *nid);
  }
  if (const auto peer = Endpoint::parse_peer(as_text(input)); accepted(peer)) {
    const Endpoint again = must(Endpoint::parse_peer(peer->to_string()));
    require(again.host == peer->host && again.port == peer->port && again.efa_nid == peer->efa_nid);
  }
}

std::vector<Buffer> nid_samples() {
  return buffers_of({"10.0.0.5@o2ib1", "[fd00::5]@tcp:7000", "0@shm", "10.0.0.5@efa:99",
                     "fe80::1:2@efa", "::ffff:1.2.3.4@dpdk2", "node-1.example:0x50", "[::1]:7988"});
}

void read_net(Bytes input) {
  const auto rails = parse_net_spec(as_text(input));
  if (!accepted(rails)) {
    return;
  }
  for (const RailSpec& rail : *rails) {
    const RailSpec again = must(parse_net_spec(rail.to_string())).at(0);
    require(again.net == rail.net && again.device == rail.device &&
            again.priority == rail.priority && again.settings == rail.settings);
    accepted(rail.allow_only({"sl", "mtu"}));
    accepted(rail.number("sl", 0, 0, 15));
  }
}

std::vector<Buffer> net_samples() {
  return buffers_of({"shm,tcp", "o2ib0(mlx5_0:1;sl=3,mlx5_1;priority=2), efa", "tcp1(;mtu=0x500)"});
}

}  // namespace

const Target nids{"nids", read_nid, nid_samples};
const Target net{"net", read_net, net_samples};

}  // namespace railyard::test::fuzz
