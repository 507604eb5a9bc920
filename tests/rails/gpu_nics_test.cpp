#include <cstdlib>
#include <filesystem>
#include <map>

#include "rails/hardware.hpp"

namespace railyard::test::hardware {
namespace {

std::string assigned(const std::string& inside, std::string_view after = {}) {
  return assignment(must(load(machine(inside, after))));
}

TEST(GpuNics, TheNearerSwitchWins) {
  EXPECT_EQ(assigned(host_bridge(pci_switch(pci_switch(gpu("10"), ib("13")),
                                            pci_switch(gpu("12"), ib("11")), ib("14")))),
            "10>13 12>11");
}

TEST(GpuNics, SwitchThenHostBridgeThenNumaNodeThenPackageThenMachine) {
  const auto with_nics_from = [](int nearest) {
    const auto nic = [&](int step) { return step >= nearest ? ib(fmt::format("0{}", step)) : ""; };
    return assigned(package(numa_node(2) + host_bridge(nic(5))) +
                    package(group(numa_node(1) + host_bridge(nic(4))) +
                            group(numa_node(0) + host_bridge(nic(3)) +
                                  host_bridge(bridge(nic(2)) + pci_switch(gpu("10"), nic(1))))));
  };
  for (int nearest = 1; nearest <= 5; ++nearest) {
    EXPECT_EQ(with_nics_from(nearest), fmt::format("10>0{}", nearest));
  }
  EXPECT_EQ(with_nics_from(6), "10>");
}

TEST(GpuNics, AcrossPackagesTheFirmwaresDistancesDecide) {
  EXPECT_EQ(assigned(package(numa_node(0) + host_bridge(gpu("10"))) +
                         package(numa_node(1) + host_bridge(ib("20"))) +
                         package(numa_node(2) + host_bridge(ib("30"))),
                     numa_distances("0 1 2", "10 30 20  30 10 20  20 20 10")),
            "10>30");
}

TEST(GpuNics, APoolIsSplitEvenly) {
  const auto under_one_bridge = [](const std::string& all) { return assigned(host_bridge(all)); };
  const std::string two = gpu("11") + gpu("10");
  EXPECT_EQ(under_one_bridge(two + ib("04") + ib("02") + ib("03") + ib("01")), "10>01+02 11>03+04");
  EXPECT_EQ(under_one_bridge(two + ib("01") + ib("02") + ib("03")), "10>01+02 11>03");
  EXPECT_EQ(under_one_bridge(two + ib("01")), "10>01 11>01");
  EXPECT_EQ(under_one_bridge(two + gpu("12") + gpu("13") + ib("01") + ib("02")),
            "10>01 11>01 12>02 13>02");
}

TEST(GpuNics, ThePortsOfACardStayTogether) {
  EXPECT_EQ(assigned(host_bridge(pci_switch(gpu("10"), gpu("11"), ib("01") + ib("01:00.1"),
                                            ib("02") + ib("02:00.1")))),
            "10>01+01:00.1 11>02+02:00.1");
}

TEST(GpuNics, EachModelInAPoolIsSplit) {
  const auto roce = [](const char* bus) { return pci(bus, "0200 [14e4:1760]", rdma_device(bus)); };
  EXPECT_EQ(
      assigned(host_bridge(gpu("10") + gpu("11") + ib("01") + ib("02") + roce("03") + roce("04"))),
      "10>01+03 11>02+04");
}

TEST(GpuNics, NicsOnMuchSlowerLinksAreLeftOut) {
  EXPECT_EQ(assigned(host_bridge(gpu("10") + ib("01", 63) + ib("02", 3.9) + ib("03", 31.4))),
            "10>01+03");
}

TEST(GpuNics, AGpuWithNoNicOfItsOwnPrefersOneThatIsUnused) {
  const std::string pair = pci_switch(gpu("11"), ib("01"));
  EXPECT_EQ(assigned(host_bridge(gpu("10") + pair + ib("02"))), "10>02 11>01");
  EXPECT_EQ(assigned(host_bridge(gpu("10") + pair + pci_switch(gpu("12"), ib("02")) +
                                 pci_switch(gpu("13"), gpu("14"), ib("00")))),
            "10>01 11>01 12>02 13>00 14>00");
}

TEST(GpuNics, RdmaComesBeforeDistance) {
  const auto with_far = [](const std::string& nics) {
    return assigned(package(numa_node(0) + host_bridge(pci_switch(gpu("10"), ethernet("01")))) +
                    package(numa_node(1) + host_bridge(ethernet("02") + nics)));
  };
  const std::string efa_without_driver = pci("03", "0200 [1d0f:efa1]");
  EXPECT_EQ(with_far(efa_without_driver + ib("04")), "10>04");
  EXPECT_EQ(with_far(efa_without_driver), "10>03");
  EXPECT_EQ(with_far(pci("03", "0200 [1d0f:ec20]")), "10>01");
}

TEST(GpuNics, GpusAreKnownByClassAndVendor) {
  const std::map<std::string, bool> is_gpu = {
      {"0302 [10de:20b0]", true},  {"0300 [10de:2684]", true},  {"0380 [1002:740c]", true},
      {"1200 [1002:74a1]", true},  {"0300 [1002:744c]", true},  {"0380 [8086:0bd5]", true},
      {"1200 [1da3:1020]", true},  {"0680 [10de:22a3]", false}, {"0403 [10de:22ba]", false},
      {"0300 [1a03:2000]", false}, {"0300 [102b:0536]", false}, {"0300 [1002:515e]", false},
      {"0300 [1d0f:1111]", false}, {"1200 [8086:7d1d]", false}};
  for (const auto& [type, expected] : is_gpu) {
    EXPECT_EQ(assigned(host_bridge(pci("10", type))), expected ? "10>" : "") << type;
  }
  EXPECT_EQ(assigned(host_bridge(pci("00:02.0", "0300 [8086:a780]"))), "");
}

TEST(GpuNics, AddressesSortByNumber) {
  EXPECT_EQ(assigned(host_bridge(gpu("10000:01:00.0") + ib("10000:02:00.0")) +
                     host_bridge(gpu("2000:01:00.0") + ib("2000:02:00.0"))),
            "2000:01:00.0>2000:02:00.0 10000:01:00.0>10000:02:00.0");
}

std::string two_pairs() {
  return machine(host_bridge(pci_switch(gpu("10"), ib("11")) + pci_switch(gpu("2a"), ib("21")) +
                             ethernet("30")) +
                 interface("lo"));
}

TEST(GpuNics, AChoiceOverridesTheRuleForItsGpuOnly) {
  EXPECT_EQ(assignment(must(load(two_pairs(), "0=ib21:1+eth30"))), "10>21+30 2a>21");
  EXPECT_EQ(assignment(must(load(two_pairs(), " 0000:2A:00.0 = 11:00.0 , 0=ib21"))), "10>21 2a>11");
}

TEST(GpuNics, ABadChoiceIsRefused) {
  for (const char* text : {"0", "=a", "0=", "0=a+", "0=a=b", "0=a,", "0=a,b"}) {
    EXPECT_THAT(parse_gpu_nics(text), FailsWith(Errc::bad_config, "is not GPU=NIC")) << text;
  }
  EXPECT_THAT(load(two_pairs(), "2=ib11"), FailsWith(Errc::bad_config, "no GPU '2'"));
  EXPECT_THAT(load(two_pairs(), "11:00.0=ib11"), FailsWith(Errc::bad_config, "no GPU '11:00.0'"));
  EXPECT_THAT(load(two_pairs(), "0=ib9"), FailsWith(Errc::bad_config, "no PCI NIC 'ib9'"));
  EXPECT_THAT(load(two_pairs(), "0=lo"), FailsWith(Errc::bad_config, "no PCI NIC 'lo'"));
  EXPECT_THAT(load(two_pairs(), "0=ib11,10:00.0=ib21"), FailsWith(Errc::bad_config, "twice"));
}

TEST(GpuNics, RealMachines) {
  const char* const named = ::secure_getenv("REAL_TOPOLOGIES");
  const std::filesystem::path folder = named == nullptr ? "" : named;
  if (!std::filesystem::exists(folder)) {
    GTEST_SKIP() << "REAL_TOPOLOGIES names no folder: " << folder;
  }
  const auto real = [&](const std::string& name) {
    return assignment(must(Topology::load({.file = folder / (name + ".hwloc.xml")})));
  };
  EXPECT_EQ(real("aws-p4d.24xl"),
            "10:1c.0>10:1b.0 10:1d.0>10:1b.0 20:1c.0>20:1b.0 20:1d.0>20:1b.0 "
            "90:1c.0>90:1b.0 90:1d.0>90:1b.0 a0:1c.0>a0:1b.0 a0:1d.0>a0:1b.0");
  EXPECT_EQ(real("aws-p5.48xl"),
            "53>4f+50+51+52 64>60+61+62+63 75>71+72+73+74 86>82+83+84+85 "
            "97>93+94+95+96 a8>a4+a5+a6+a7 b9>b5+b6+b7+b8 ca>c6+c7+c8+c9");
  for (const char* name : {"aws-p3dn.24xl", "aws-g5.48xl"}) {
    EXPECT_EQ(real(name),
              "00:16.0>00:15.0 00:17.0>00:15.0 00:18.0>00:15.0 00:19.0>00:15.0 "
              "00:1a.0>00:15.0 00:1b.0>00:15.0 00:1c.0>00:15.0 00:1d.0>00:15.0");
  }
  EXPECT_EQ(real("xeon-3gpu-1ib"), "06>05 11>05 14>05");
}

}  // namespace
}  // namespace railyard::test::hardware
