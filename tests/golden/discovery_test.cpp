#include "discovery/ticket.hpp"
#include "golden/hex.hpp"

namespace railyard::test {
namespace {

Digest golden_key() { return must(parse_cluster_keys("0123456789abcdef", "")).at(0); }

const std::string golden_node_info =
    "0900000000000000 0100 0200 0300 01 0000100000000000"               // up to the largest message
    "01000000 6e  03000000 683a31  0100"                                // name, address, one rail
    "27000000  0d000000 312e322e332e34406f32696231  03  02000000 abcd"  // NID, flags, metadata
    "0700 02000000 ffffffff  02 0000 b80b"  // id, priority, NUMA node, GPU distances
    "03000000 653a32  03000000 663a33";     // the ends of the connection

TEST(Golden, NodeInfo) {
  const NodeInfo node_info = must(NodeInfo::decode(from_hex(golden_node_info)));
  EXPECT_TRUE(spells(node_info.encode(), golden_node_info));
  EXPECT_EQ(std::tuple(node_info.incarnation, node_info.versions.oldest, node_info.versions.newest,
                       node_info.workers, node_info.checksums, node_info.max_message_size),
            std::tuple(9, 1, 2, 3, true, 1 << 20));
  EXPECT_EQ(std::tuple(node_info.name, node_info.address, node_info.channel_end,
                       node_info.channel_far_end),
            std::tuple("n", "h:1", "e:2", "f:3"));
  const pmd::RailInfo& rail = node_info.rails.at(0);
  EXPECT_EQ(std::tuple(rail.nid.to_string(), rail.up, rail.leaving, rail.id, rail.priority,
                       rail.numa_node),
            std::tuple("1.2.3.4@o2ib1", true, true, 7, 2, -1));
  EXPECT_TRUE(spells(rail.metadata, "abcd"));
  EXPECT_THAT(rail.gpu_distances, testing::ElementsAre(0, 3000));
}

TEST(Golden, HellosAndWhatIsDerivedAroundTls) {
  Handshake dialler(Side::dialler, {2, 3}, true);
  const Buffer listeners_hello = from_hex("02 0200 0200 01" + std::string(64, '0'));
  EXPECT_TRUE(spells(dialler.hello(), "02 0200 0300 01" + std::string(64, '0')));
  EXPECT_TRUE(spells(dialler.tls_keys(ClusterKeys{golden_key()}, listeners_hello).at(0),
                     "de9423157f362e73a59644d9fdc4137ddfbffee3eb3e2b332fdb56e2a4d295e7"));
  EXPECT_TRUE(spells(dialler.tls_keys({}, listeners_hello).at(0),
                     "f4cf5c3172c8be5beca213c9e4f4572ba342bc79e0c26787fc117687fd914e4f"));

  const Digest secret = {std::byte{7}};
  dialler.finish(secret);
  EXPECT_TRUE(spells(dialler.hello(), "02 0200 0300 01 4384beb37a1a0065" + std::string(48, '0')));
  EXPECT_TRUE(spells(dialler.prove({golden_key()}),
                     "69ed63c339895ee4511b4fb6ea6263476967d8e1b99a89f81a74c1832261787b"));
  EXPECT_TRUE(dialler.proves_any(
      from_hex("724f8231a129232da7a4a03e3cfdf8206a989081c522e83766bd22302bcf14ba"),
      {golden_key()}));
}

TEST(Golden, ATicketFromEachSide) {
  const Ticket ticket{.connector_worker = 1,
                      .acceptor_worker = 2,
                      .connector_rail = 3,
                      .acceptor_rail = 4,
                      .exchange = 5,
                      .epoch = 6,
                      .session = 7};
  const std::string fields = "0100 0200 0300 0400 0500000000000000 06000000 07000000";
  EXPECT_TRUE(spells(ticket.sign(golden_key(), Side::dialler),
                     fields + "c5721e232730f3083903d3a1f0694306"));
  EXPECT_TRUE(spells(ticket.sign(golden_key(), Side::listener),
                     fields + "3a7c5e4e10e452c158d7e6d0b2029088"));
}

TEST(Golden, DiscoverysMagicsAndTypes) {
  using enum ControlType;
  EXPECT_EQ(discovery_magic, "RYDS");
  EXPECT_TRUE(spells(codes_of({refusal, hello, keys, ping, node_info, probe, alive, reopen, closed,
                               note, stalled}),
                     "01 02 03 04 05 06 07 08 09 0b 0c"));
  EXPECT_TRUE(spells(encode_refusal({Errc::peer_limit, "no"}), "01 0c 6e6f"));
}

TEST(Golden, ErrorCodes) {
  using enum Errc;
  EXPECT_TRUE(spells(codes_of({try_again, invalid_argument, bad_config, too_large, no_device,
                               in_use, no_memory, system, unreachable, auth_failed}),
                     "01 02 03 04 05 06 07 08 09 0a"));
  EXPECT_TRUE(spells(codes_of({incompatible, peer_limit, rejected, peer_lost, peer_restarted,
                               closed, shut_down, timed_out, cancelled, protocol}),
                     "0b 0c 0d 0e 0f 10 11 12 13 14"));
  EXPECT_TRUE(spells(codes_of({unknown_handler, no_reply, application, bad_key, stale_key,
                               out_of_range, access_denied, would_deadlock, mapping_failed}),
                     "15 16 17 18 19 1a 1b 1c 1d"));
  EXPECT_TRUE(spells(codes_of({handler_threw, truncated}), "1e 1f"));
}

}  // namespace
}  // namespace railyard::test
