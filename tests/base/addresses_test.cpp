#include "base/net_spec.hpp"
#include "base/text.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

TEST(Addresses, APeerIsAHostOrANid) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"Node-7.example", "node-7.example:7988"},
      {" 10.0.0.5:9 ", "10.0.0.5:9"},
      {"[FD00:0::5]:9", "[fd00::5]:9"},
      {"fd00::5", "[fd00::5]:7988"},
      {"10.0.0.5@o2ib1", "10.0.0.5:7988"},
      {"10.0.0.5@TCP0:9", "10.0.0.5:9"},
      {"[FE80::5%Eth0.7]:9", "[fe80::5%Eth0.7]:9"},
      {"fe80::5%2", "[fe80::5%2]:7988"},
      {"fe80::5%eth0@tcp:9", "[fe80::5%eth0]:9"},
      {"fd00::5@tcp:9", "[fd00::5]:9"},
      {"0@shm:9", "127.0.0.1:9"},
      {"23.4.0.79@efa0", "23.4.0.79@efa:7988"},
      {"5:BEEF::a:d@efa", "5:beef::a:d@efa"}};
  for (const auto& [text, endpoint] : cases) {
    EXPECT_EQ(must(Endpoint::parse_peer(text)).to_string(), endpoint);
  }
}

TEST(Addresses, ABadOneSaysWhatIsWrong) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"", "not an address"},
      {"10.0.5", "not an address"},
      {"a b", "not an address"},
      {"[host]", "not an address"},
      {"[fd00::5%eth0]", "bad zone"},
      {"[fe80::5%]:9", "bad zone"},
      {"10.0.0.5%eth0", "bad zone"},
      {"fe80::5%eth0@efa", "not an IP"},
      {"host:", "bad port"},
      {"host:65536", "bad port"},
      {"host:0", "bad port"},
      {"10.0.0.5@ib", "not a net"},
      {"10.0.0.5@tcp70000", "not a net"},
      {"10.0.0.5@", "not a net"},
      {"host@tcp", "not an IP"},
      {"10.0.0.256@tcp", "not an IP"},
      {"1@shm", "always 0@shm"},
      {"5:beef::a:d@efa:9", "remove the port"},
      {"fe80::2:c903:1:2345@o2ib", "host address"}};
  for (const auto& [text, complaint] : cases) {
    EXPECT_THAT(Endpoint::parse_peer(text), FailsWith(Errc::bad_config, complaint)) << text;
  }
}

TEST(NetSpec, FollowsLnetsSyntax) {
  const auto rails = must(parse_net_spec("shm, tcp1(eth0, eth1;priority=2),O2IB0(mlx5_0:1;QP=rc)"));
  ASSERT_EQ(rails.size(), 4);
  EXPECT_EQ(rails[0].device, "");
  EXPECT_EQ(rails[2].net.to_string(), "tcp1");
  EXPECT_EQ(rails[2].priority, 2);
  EXPECT_EQ(rails[3].device, "mlx5_0:1");
  EXPECT_EQ(rails[3].settings.at("qp"), "rc");
  EXPECT_THAT(rails[3].allow_only({"sl"}),
              FailsWith(Errc::bad_config, "no setting 'qp'; it has sl"));
}

TEST(NetSpec, RefusesWhatItCannotRead) {
  for (const char* const text :
       {"", "tcp,", "tcp(", "tcp(a))", "tcp((a)", "tcp()", "tcp(a)b", "tcp(a;b)", "tcp(a;b=1;b=2)",
        "tcp(port=1)", "tcp(a),tcp0(a)", "tcp(a;priority=x)"}) {
    EXPECT_THAT(parse_net_spec(text), FailsWith(Errc::bad_config)) << text;
  }
}

TEST(NetSpec, NamesThePartsOfLnetsSyntaxThatItLacks) {
  for (const char* const text : {"tcp0(lo)[0,1]", "tcp0(eth0[0],eth1[1])", "o2ib[0-3]",
                                 "tcp0(eth0[0,1]),o2ib1(ib0) [2, 3]"}) {
    EXPECT_THAT(parse_net_spec(text), FailsWith(Errc::bad_config, "CPU partitions")) << text;
  }
  for (const char* const text : {"tcp0(eth0) 192.168.0.[2,4]", "o2ib 10.0.*.*"}) {
    EXPECT_THAT(parse_net_spec(text), FailsWith(Errc::bad_config, "ip2nets")) << text;
  }
  EXPECT_THAT(parse_net_spec("options lnet networks=tcp0(eth0)"),
              FailsWith(Errc::bad_config, "module option"));
  EXPECT_THAT(parse_net_spec("tcp0(a) tcp1(b)"), FailsWith(Errc::bad_config, "with commas"));
  EXPECT_THAT(parse_net_spec("tcp0([::1])"), Succeeds());
}

TEST(Text, ForeignBytesStayText) {
  EXPECT_EQ(printable("naïve \x1b[2J\n\xff\xc2\x9b"), R"(naïve \x1b[2J\x0a\xff\xc2\x9b)");
  // An override of direction and its end, a line separator, a space of no width, and a tag.
  const std::string hidden = printable("a\u202eb\u202c\u2028\u200b\U000e0041日本");
  EXPECT_EQ(hidden, R"(a\xe2\x80\xaeb\xe2\x80\xac\xe2\x80\xa8\xe2\x80\x8b\xf3\xa0\x81\x81日本)");
  EXPECT_EQ(printable(hidden), hidden);
  EXPECT_EQ(printable_ascii("naïve\x7f"), R"(na\xc3\xafve\x7f)");
}

}  // namespace
}  // namespace railyard::test
