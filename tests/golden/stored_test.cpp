#include "discovery/cluster_key.hpp"
#include "golden/hex.hpp"
#include "memory/key.hpp"

namespace railyard::test {
namespace {

TEST(Golden, ARegionKeyOfVersion1) {
  const Buffer stored = from_hex(
      "01 03 0200 0500 0000 8877665544332211 0000000001000000"
      "0700000000000000 0102030405060708 090a0b0c0d0e0f10");
  const Key key = must(Key::decode(stored));
  EXPECT_EQ(as_text(key.encoded()), as_text(stored));
  EXPECT_EQ(key.rights(), Rights::read_write);
  EXPECT_EQ(key.size(), 1ULL << 32U);
  const KeyFields fields = fields_of(key);
  EXPECT_EQ(fields.numa_node(), 1);
  EXPECT_EQ(fields.device.gpu(), 3);
  EXPECT_EQ(fields.incarnation, 0x1122334455667788);
  EXPECT_EQ(fields.name, (KeyName{7, {0x0807060504030201, 0x100f0e0d0c0b0a09}}));
  EXPECT_TRUE(spells(codes_of({Rights::none, Rights::read, Rights::write}), "00 01 02"));
}

TEST(Golden, AKeyFileOfTextAndOneOfBytes) {
  EXPECT_TRUE(spells(must(parse_cluster_keys("# ours\n0123456789abcdef\n", "")).at(0),
                     "10b42d2910ae85f88fc6083bc0c785def52e7dc123416ae1360c371b5983ff03"));
  EXPECT_TRUE(spells(must(parse_cluster_keys(std::string(16, '\0'), "")).at(0),
                     "b80575b63643f4c901984018cd4115b359759d048eff95fe1c1d455ed61b05e0"));
}

}  // namespace
}  // namespace railyard::test
