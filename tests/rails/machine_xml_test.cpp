#include <sys/stat.h>

#include <filesystem>
#include <random>

#include "base/units.hpp"
#include "rails/hardware.hpp"

namespace railyard::test::hardware {
namespace {

std::string sample() {
  return machine(package(numa_node(0, "0x0000000f,,0x1") +
                         host_bridge(pci_switch(gpu("10"), ib("11"), ethernet("12")))) +
                     package(numa_node(1) + interface("lo")),
                 numa_distances("0 1", "10 21 21 10"));
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) {
    all += text;
  }
  return all;
}

std::string in_format(std::string_view version, std::string xml) {
  return xml.replace(0, xml.find('>'), fmt::format("<topology {}", version));
}

auto is_refused(const char* reason) { return FailsWith(Errc::invalid_argument, reason); }

TEST(MachineXml, ItMayHaveBeenThroughAnEditor) {
  std::string crlf;
  std::string utf16 = "\xff\xfe";
  for (const char letter : sample()) {
    crlf += letter == '\n' ? "\r\n" : std::string(1, letter);
    utf16 += {letter, '\0'};
  }
  const std::string declaration = "<?xml version='1.0'?><!DOCTYPE topology SYSTEM 'hwloc2.dtd'>";
  for (const std::string& xml : {"\xef\xbb\xbf" + sample(), "<!-- licence -->\n" + sample(), crlf,
                                 utf16, declaration + sample()}) {
    EXPECT_EQ(assignment(must(load(xml))), "10>11");
  }
}

TEST(MachineXml, CpusAreListed) {
  const topo::Machine read = must(load(sample())).machine();
  EXPECT_EQ(read.parts[read.numa_nodes.at(0)].cpus, "0,64-67");
}

TEST(MachineXml, Hwloc1PutsPackagesInNumaNodes) {
  const std::string node = object("NUMANode", "os_index='3'", package(host_bridge(ib("01"))));
  EXPECT_EQ(must(load(machine(node + numa_node(0)))).locate("ib01").numa_node, 3);
}

TEST(MachineXml, Hwloc3HasFlagsForDeviceTypes) {
  const auto nic = [](const char* bus, int flags) {
    return pci(bus, "0200 [14e4:1760]", object("OSDev", fmt::format("osdev_type='{}'", flags)));
  };
  const std::string xml = machine(gpu("10") + nic("01", 16) + nic("02", 48));
  EXPECT_EQ(assignment(must(load(in_format("version='3.0'", xml)))), "10>02");
}

TEST(MachineXml, TheVersionSaysWhatADeviceTypeMeans) {
  const auto kind_of = [](const char* version, const char* attributes) -> std::string {
    const std::string xml = machine(object("OSDev", fmt::format("name='x' {}", attributes)));
    const topo::Machine read = must(load(in_format(version, xml))).machine();
    if (read.nics.empty()) {
      return "none";
    }
    return read.parts[read.nics[0]].rdma_devices.empty() ? "network" : "rdma";
  };
  EXPECT_EQ(kind_of("", "osdev_type='2'"), "network");
  EXPECT_EQ(kind_of("version='2.0'", "osdev_type='3'"), "rdma");
  EXPECT_EQ(kind_of("version='2.0'", "osdev_type='3' subtype='BXI'"), "network");
  EXPECT_EQ(kind_of("version='2.0'", "osdev_type='16'"), "none");
  EXPECT_EQ(kind_of("version='3.0'", "osdev_type='2'"), "none");  // memory
  EXPECT_EQ(kind_of("version='3.0'", "osdev_type='3'"), "none");  // memory that is also storage
  EXPECT_EQ(kind_of("version='3.1'", "osdev_type='16'"), "network");
  EXPECT_THAT(load(in_format("version='4.0'", sample())), is_refused("version '4.0'"));
}

TEST(MachineXml, TypesAreSpeltAsHwlocAllows) {
  const std::string node = object("node", "os_index='3'");
  const std::string xml = machine(object("socket", "", node + ib("01")) + package(numa_node(0)));
  EXPECT_EQ(must(load(xml)).locate("ib01").numa_node, 3);
}

TEST(MachineXml, Hwloc1HasRelativeLatencies) {
  const std::string table =
      "<distances nbobjs='2' relative_depth='1' latency_base='10.0'><latency value='1.0'/>"
      "<latency value='2.1'/><latency value='3.2'/><latency value='1.0'/></distances>";
  const std::string xml = in_format("", machine(table + numa_node(4) + numa_node(2)));
  const topo::Machine read = must(load(xml)).machine();
  EXPECT_EQ(read.numa_distance(4, 2), 21U);
  EXPECT_EQ(read.numa_distance(2, 4), 32U);
}

TEST(MachineXml, WhatIsNoTopologyIsRefused) {
  EXPECT_THAT(load(""), is_refused("is empty; make the file with `lstopo"));
  EXPECT_THAT(load(" \r\n"), is_refused("is empty"));
  EXPECT_THAT(load("{}"), is_refused("line 1: malformed XML"));
  EXPECT_THAT(load(sample().substr(0, 200)), is_refused("malformed XML"));
  EXPECT_THAT(load("<system><cpu/></system>"), is_refused("not an hwloc topology"));
  EXPECT_THAT(load("<topology/>"), is_refused("no Machine"));
  EXPECT_THAT(load("<topology>" + gpu("10") + "</topology>"), is_refused("not the Machine"));
  EXPECT_THAT(load(machine("", gpu("10"))), is_refused("outside the Machine"));
}

TEST(MachineXml, ABadValueIsNamedWithItsLine) {
  EXPECT_THAT(load(machine(gpu("10:20.0"))), is_refused("line 3: pci_busid '10:20.0'"));
  EXPECT_THAT(load(machine(pci("10", "VGA"))), is_refused("pci_type 'VGA'"));
  EXPECT_THAT(load(machine(numa_node(-1))), is_refused("os_index is '-1'"));
  EXPECT_THAT(load(machine(numa_node(1) + numa_node(1))), is_refused("node 1 appears twice"));
  EXPECT_THAT(load(machine("<object/>")), is_refused("no type"));
  EXPECT_THAT(load(machine("", numa_distances("0 1", "10 20 20"))), is_refused("incomplete"));
}

TEST(MachineXml, LimitsHold) {
  EXPECT_THAT(load(machine(repeated("<object type='Group'>", 200))), is_refused("128 deep"));
  EXPECT_THAT(load(machine(repeated(gpu("10"), 257))), is_refused("more than 256 GPUs"));
  EXPECT_THAT(load(machine(repeated(interface("a"), 8192))), is_refused("more than 8192"));
  EXPECT_THAT(load("<!DOCTYPE topology [<!ENTITY a 'b'>]>" + sample()), is_refused("entity"));
}

TEST(MachineXml, OnlyASmallRegularFileIsRead) {
  const Scratch scratch;
  const std::string fifo = scratch.path() + "/fifo";
  ASSERT_EQ(::mkfifo(fifo.c_str(), S_IRUSR), 0);
  const std::string large = scratch.file_with(sample());
  std::filesystem::resize_file(large, 17 * mib);
  EXPECT_THAT(Topology::load({.file = fifo}), is_refused("is not a regular file"));
  EXPECT_THAT(Topology::load({.file = large}), is_refused("is larger than 16"));
  EXPECT_THAT(Topology::load({.file = scratch.path()}), is_refused("is a directory"));
  EXPECT_THAT(Topology::load({.file = fifo + "2"}), FailsWith(Errc::system, "No such file"));
}

TEST(MachineXml, DamageIsSurvived) {
  constexpr std::string_view letters = "0123456789afx,.:-[ ";  // most of which leave it XML
  std::mt19937 random(1);
  int loaded = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string xml = sample();
    const std::size_t place = xml.find('"', random() % (xml.size() / 2) * 2) % xml.size();
    // One draw a statement, since compilers differ in the order in which they evaluate arguments.
    const char letter = letters[random() % letters.size()];
    const std::size_t added = 1 + random() % 2;
    const std::size_t removed = random() % 3;
    xml.replace(std::min(place + 1 + random() % 4, xml.size()), removed, added, letter);
    if (const auto topology = load(xml)) {
      ++loaded;
      EXPECT_LE(topology->locate("ib11").gpu_distances.size(), 1U) << xml;
    } else {
      EXPECT_THAT(topology, is_refused(", line ")) << xml;
    }
  }
  EXPECT_GT(loaded, 100);
}

}  // namespace
}  // namespace railyard::test::hardware
