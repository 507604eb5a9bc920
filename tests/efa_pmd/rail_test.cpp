// Names, settings and messages.

#include <set>

#include "efa_pmd/devices.hpp"
#include "efa_pmd/nids.hpp"
#include "efa_pmd/statuses.hpp"

namespace railyard::test {
namespace {

constexpr Net efa_net{NetType::efa};

TEST(Nids, ASmallOneIsTwoOctetsABusAndADevfn) {
  const auto name = [](std::string_view host, std::uint8_t bus, std::uint8_t devfn) {
    return efa::small_nid(efa_net, SocketAddress::parse(host).value(), {bus, devfn}).to_string();
  };
  EXPECT_EQ(name("172.86.23.4", 0, 79), "23.4.0.79@efa");
  EXPECT_EQ(name("10.0.3.17", 0x4f, 0), "3.17.79.0@efa");
}

TEST(Nids, ALargeOneHoldsItsManagersAddress) {
  const auto gid_of = [](std::string_view text) {
    return load<efa::Gid>(SocketAddress::parse(text).value().host_bytes().data());
  };
  const efa::ManagerAddress manager{gid_of("fe80::a:bff:fe0c:d"), {.qkey = 0xbeef, .number = 5}};
  const Nid nid = efa::large_nid(efa_net, manager).value();
  EXPECT_EQ(nid.to_string(), "5:beef::a:bff:fe0c:d@efa");
  EXPECT_EQ(efa::manager_address_of(must(Nid::parse("5:BEEF:0:0:a:bff:fe0c:d@efa0"))), manager);
  EXPECT_FALSE(efa::manager_address_of(must(Nid::parse("23.4.0.79@efa"))));
  EXPECT_FALSE(efa::large_nid(efa_net, {gid_of("2001:db8::1"), {}}));
}

TEST(Rails, AreNamedAsTheirSettingsSay) {
  Rig rig(between("efa_0;ipif=lo", "efa_1;nid=LARGE"));
  EXPECT_EQ(rig.connector.rail->describe().nid.to_string(), "0.1.0.79@efa");
  EXPECT_EQ(efa::manager_address_of(rig.acceptor.rail->describe().nid).value().gid, nic(1)->gid);
  EXPECT_EQ(
      must(efa::open_rails({.net = efa_net, .device = {}, .settings = {}}, rig.connector.context))
          .size(),
      8U);
}

TEST(Rails, RefuseBadSettingsWithTheRemedy) {
  Rig rig(between("efa_0", "efa_1"));
  const auto open = [&](std::string_view spec) {
    return efa::open_rails(must(parse_net_spec(spec)).at(0), rig.connector.context);
  };
  EXPECT_THAT(open("efa(efa_9)"), FailsWith(Errc::no_device, "this host has efa_0, efa_1"));
  EXPECT_THAT(open("efa(;ipif=none0)"), FailsWith(Errc::bad_config, "have IPv4 are: lo"));
  EXPECT_THAT(open("efa(;nid=medium)"), FailsWith(Errc::bad_config, "use small or large"));
  EXPECT_THAT(open("efa(;max_handles=0)"), FailsWith(Errc::bad_config, "max_handles"));
  EXPECT_THAT(open("efa(;sl=1)"), FailsWith(Errc::bad_config, "it has ipif, nid"));
}

TEST(DeviceCaps, TheFirstPartCopiesOnlyWithItsOwnKind) {
  const efa::DeviceCaps none{0, 0, 0xefa0};
  const efa::DeviceCaps first{1, 0, 0xefa0};
  const efa::DeviceCaps old_library{1, 0, 0xefa2};
  const efa::DeviceCaps full{1, 1, 0xefa1};
  const auto common = [](efa::DeviceCaps one, efa::DeviceCaps other) {
    const auto [reads, writes] = efa::in_common(one, other);
    return std::string(reads ? "r" : "") + (writes ? "w" : "");
  };
  EXPECT_EQ(common(none, first), "");
  EXPECT_EQ(common(first, first), "r");
  EXPECT_EQ(common(first, full), "");
  EXPECT_EQ(common(full, old_library), "r");
  EXPECT_EQ(common(full, full), "rw");
}

TEST(VendorErrors, EachHasItsOwnMessage) {
  const auto own = nic(0);
  std::set<std::string> causes;
  for (const unsigned code :
       {1U, 2U, 3U, 4U, 5U, 6U, 7U, 8U, 9U, 10U, 11U, 12U, 13U, 14U, 15U, 18U, 99U}) {
    const std::string text(efa::explain(efa::VendorError{code}, *own, own->gid).detail());
    EXPECT_THAT(text, testing::HasSubstr(fmt::format("(EFA error {}); ", code)));
    EXPECT_TRUE(causes.insert(text.substr(0, text.find('('))).second) << text;
  }
}

}  // namespace
}  // namespace railyard::test
