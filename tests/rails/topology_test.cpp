#include <sys/mman.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <thread>

#include "rails/hardware.hpp"
#include "rails/this_machine.hpp"

namespace railyard::test::hardware {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::string three_nodes() {
  return machine(
      package(group(numa_node(0) +
                    host_bridge(pci_switch(gpu("10"), gpu("11"), ib("01"), ib("02")) + ib("03")) +
                    host_bridge(ib("04"))) +
              group(numa_node(1) + host_bridge(ib("05")))) +
          package(numa_node(3) + host_bridge(ib("06")) + interface("veth0")) +
          host_bridge(ethernet("07")),
      numa_distances("0 1 3", "10 12 32  12 10 32  32 32 10"));
}

TEST(Topology, ADeviceHasItsNodeAndAddress) {
  const Topology topology = must(load(three_nodes()));
  EXPECT_GT(topology.machine().numa_nodes.size(), 1);
  const Position position = topology.locate("ib05:2");
  EXPECT_EQ(position.numa_node, 1);
  EXPECT_EQ(position.pci, "0000:05:00.0");
  EXPECT_THAT(position.numa_distances, ElementsAre(12, 10, testing::_, 32));
  EXPECT_EQ(topology.locate("veth0").numa_node, 3);
  EXPECT_EQ(topology.locate("veth0").pci, "");
}

TEST(Topology, DistancesWithinTheRangeAreEqual) {
  EXPECT_THAT(must(load(three_nodes(), "", 12)).locate("ib05").numa_distances,
              ElementsAre(12, 12, testing::_, 32));
}

TEST(Topology, WithoutATableEveryOtherNodeIsEquallyFar) {
  const std::string xml = machine(package(numa_node(0)) + package(numa_node(1) + interface("lo")));
  EXPECT_THAT(must(load(xml)).locate("lo").numa_distances, ElementsAre(20, 10));
}

TEST(Topology, WhatIsUnknownSaysSo) {
  const Topology topology = must(load(three_nodes()));
  for (const char* device : {"eth07", "memory", "lo", "", ":1"}) {
    EXPECT_EQ(topology.locate(device).numa_node, unknown_numa_node) << device;
    EXPECT_THAT(topology.locate(device).numa_distances, IsEmpty()) << device;
  }
  EXPECT_THAT(topology.locate("memory").gpu_distances, IsEmpty());
}

TEST(Topology, OtherMemoryDoesNotHideTheNodeOfADevice) {
  const std::string gpu_memory = group(numa_node(0, "0x0"));
  const std::string dram_and_hbm = package(object("MemCache", "", numa_node(1)) + numa_node(2));
  const std::string xml = machine(gpu_memory + dram_and_hbm + host_bridge(ib("01")));
  EXPECT_EQ(must(load(xml)).locate("ib01").numa_node, 1);
}

TEST(Topology, AGpusOwnNicsComeFirstAndThenTheNextNearest) {
  const auto expect_order = [](const Topology& topology, std::size_t gpu, const auto& devices) {
    for (std::size_t i = 1; i < devices.size(); ++i) {
      EXPECT_LT(topology.locate(devices[i - 1]).gpu_distances.at(gpu),
                topology.locate(devices[i]).gpu_distances.at(gpu))
          << "GPU " << gpu << ", " << devices[i];
    }
  };
  const Topology by_rule = must(load(three_nodes()));
  expect_order(by_rule, 0, std::array{"ib01", "ib02", "ib03", "ib04", "ib05", "ib06"});
  expect_order(by_rule, 1, std::array{"ib02", "ib01", "ib03"});
  expect_order(must(load(three_nodes(), "0=ib06")), 0, std::array{"ib06", "ib01", "ib03"});
}

TEST(ThisMachine, SysfsLeadsToThePciFunctions) {
  namespace fs = std::filesystem;
  const Scratch scratch;
  const fs::path sysfs = scratch.path();
  const auto add = [&](const char* name, const char* link, const char* target) {
    fs::create_directories(sysfs / "class" / name);
    fs::create_directories(sysfs / target);
    fs::create_directory_symlink(sysfs / target, sysfs / "class" / name / link);
  };
  add("infiniband/mlx5_0", "device", "devices/pci0002:00/0002:00:01.0/0002:01:00.0");
  add("net/eth0", "device", "devices/pci0000:00/0000:00:03.0/virtio1");
  add("net/eth1", "device", "devices/pci0000:00/0000:00:04.0");
  add("net/bond0", "lower_eth0", "class/net/eth0");
  add("net/bond0", "lower_eth1", "class/net/eth1");
  add("net/bond0.7", "lower_bond0", "class/net/bond0");
  add("net/ring", "lower_ring", "class/net/ring");
  fs::create_directories(sysfs / "class/infiniband/rxe0");
  std::ofstream(sysfs / "class/infiniband/rxe0/parent") << "eth1\n";

  const auto functions = [&](const char* device) {
    std::vector<std::string> all;
    for (const topo::PciAddress& address : topo::pci_functions_of(device, sysfs)) {
      all.push_back(address.to_string());
    }
    return all;
  };
  EXPECT_THAT(functions("mlx5_0"), ElementsAre("0002:01:00.0"));
  EXPECT_THAT(functions("eth0"), ElementsAre("0000:00:03.0"));
  EXPECT_THAT(functions("rxe0"), ElementsAre("0000:00:04.0"));
  EXPECT_THAT(functions("bond0.7"), ElementsAre("0000:00:03.0", "0000:00:04.0"));
  for (const char* device : {"ring", "absent", "", "../net/eth0"}) {
    EXPECT_THAT(functions(device), IsEmpty()) << device;
  }
}

TEST(ThisMachine, ThreadsMayLoadItAtOnce) {
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([] {
      const auto topology = Topology::load({});
      ASSERT_THAT(topology, Succeeds());
      EXPECT_FALSE(topology->machine().numa_nodes.empty());
      EXPECT_EQ(topology->locate("lo").numa_node, unknown_numa_node);
    });
  }
}

TEST(ThisMachine, AskingForAPagesNodeDoesNotFaultItIn) {
  void* const page = ::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(page, MAP_FAILED);
  EXPECT_EQ(numa_node_of(page), unknown_numa_node);
  unsigned char resident = 1;
  EXPECT_EQ(::mincore(page, 1, &resident), 0);
  EXPECT_EQ(resident, 0);
  ::munmap(page, 1);
  EXPECT_EQ(numa_node_of(nullptr), unknown_numa_node);
}

}  // namespace
}  // namespace railyard::test::hardware
