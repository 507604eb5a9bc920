// In a guest with two NUMA nodes, and a virtio NIC on each.

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "base/file.hpp"
#include "base/units.hpp"
#include "rails/topology.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;

void shell(const std::string& command) { ASSERT_EQ(std::system(command.c_str()), 0) << command; }

class NumaGuest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_THAT(must(read_small_file("/proc/cmdline", 4 * kib)), testing::HasSubstr("numa_guest"))
        << "this unplugs and renames NICs; run it through meson, which boots a guest";
  }

  static void name_nic(const std::string& pci, const std::string& name) {
    shell("modprobe virtio_net && ip link set $(ls /sys/bus/pci/devices/" + pci +
          "/virtio*/net) name " + name);
  }
};

TEST_F(NumaGuest, DevicesAreFoundThoughTheyCameAfterTheLoad) {
  shell("echo 1 > /sys/bus/pci/devices/0000:81:00.0/remove");
  const Topology before = must(Topology::load({}));
  ASSERT_EQ(before.machine().nics.size(), 1U);
  EXPECT_GT(before.machine().numa_nodes.size(), 1);
  shell("echo 1 > /sys/bus/pci/rescan");
  name_nic("0000:41:00.0", "near");
  name_nic("0000:81:00.0", "far");
  shell("ip link add link far name far.7 type vlan id 7 && rdma link add soft type rxe netdev far");

  EXPECT_EQ(before.locate("near").numa_node, 0);
  for (const char* device : {"far", "far.7", "soft:1"}) {
    const Position position = before.locate(device);
    EXPECT_EQ(position.pci, "0000:81:00.0") << device;
    EXPECT_EQ(position.numa_node, 1) << device;
    EXPECT_THAT(position.numa_distances, ElementsAre(33, 10)) << device;
  }

  shell("ip link add both type bond && ip link set near master both");
  EXPECT_EQ(before.locate("both").numa_node, 0);
  shell("ip link set far master both");
  EXPECT_EQ(before.locate("both").numa_node, unknown_numa_node);
}

TEST_F(NumaGuest, APageIsOnTheNodeThatItWasBoundTo) {
  for (const int node : {0, 1}) {
    void* const page = ::mmap(nullptr, 1, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const unsigned long mask = 1UL << node;
    ASSERT_EQ(::syscall(SYS_mbind, page, 1UL, long{MPOL_BIND}, &mask, 64UL, 0UL), 0);
    char* const byte = static_cast<char*>(page) + 100;
    *byte = 1;
    EXPECT_EQ(numa_node_of(byte), node);
    ::munmap(page, 1);
  }
}

}  // namespace
}  // namespace railyard::test
