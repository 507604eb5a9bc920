// The checks of `railyard doctor`, on facts that no rig here can bring about.

#include <array>

#include "base/units.hpp"
#include "doctor/judge.hpp"
#include "support/expect.hpp"

namespace railyard::doctor {
namespace {

using enum Verdict;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

ib::PortAddress gid(const char* ip, ib::Fabric fabric, std::uint8_t index) {
  return {
      .interface = "eth2", .ip = SocketAddress::parse(ip), .fabric = fabric, .gid_index = index};
}

/// Two NUMA nodes, one InfiniBand port, one RoCE port, a GPU, and two workers on huge pages.
Facts healthy() {
  Facts facts;
  facts.requirements = {.eal = {.huge_pages = true, .needs_mount = true},
                        .receive_credits = 2048,
                        .send_credits = 512};
  facts.key = {.source = KeyFacts::Source::named_file, .path = "/k", .exists = true, .mode = 0640};
  facts.memory.pools = {{2 * mib, true, 200, 200, {{0, 100}, {1, 100}}, {{0, 100}, {1, 100}}},
                        {.page_size = gib}};
  facts.memory.mounts = {{"/dev/hugepages", 2 * mib, true}};
  RdmaPort port{.name = "mlx5_0:1", .lid = 4, .manager_lid = 1, .mtu = 4096, .largest_mtu = 4096};
  port.gids = 1;
  facts.rdma.devices.push_back({.name = "mlx5_0", .ports = {port}});
  port.name = "mlx5_1:1";
  port.layer = LinkLayer::ethernet;
  port.addresses = {gid("10.0.0.1", ib::Fabric::roce_v1, 2),
                    gid("10.0.0.1", ib::Fabric::roce_v2, 3)};
  port.interface_mtus["eth2"] = 9000;
  facts.rdma.devices.push_back({.name = "mlx5_1", .ports = {port}});
  facts.gpu = {.on_pci = 1, .trials = {{.gpu = "cuda:0", .nic = "mlx5_0", .nic_can_map = true}}};
  facts.layout = {.workers = {{{2}, 0}, {{3}, 0}},
                  .rails = {{"mlx5_0:1", true, 0}, {"eth0", false, 1}},
                  .cores = {{2, 2}, {3, 3}, {34, 2}},
                  .cpus_by_numa_node = {{0, "0-15"}, {1, "16-31"}}};
  return facts;
}

RdmaDevice& ib_device(Facts& facts) { return facts.rdma.devices.at(0); }
RdmaPort& ib_port(Facts& facts) { return ib_device(facts).ports.at(0); }
RdmaPort& roce_port(Facts& facts) { return facts.rdma.devices.at(1).ports.at(0); }
HugePool& pool(Facts& facts) { return facts.memory.pools.at(0); }
void use_nets(Facts& facts, const char* nets) {
  facts.requirements.nets = test::must(parse_net_spec(nets));
}
void unplug(RdmaPort& port, PhysicalState physical = PhysicalState::polling) {
  port.state = IBV_PORT_DOWN;
  port.physical = physical;
}
void shut_out(RdmaDevice& device, int error) {
  device.ports.clear();
  device.file_error = error;
}
void break_mappings(Facts& facts) {
  facts.gpu.trials.at(0).dma_buf = Error(Errc::mapping_failed, "no dma-buf");
  facts.gpu.trials.at(0).peermem = Error(Errc::mapping_failed, "Bad address; advice for hosts");
}

/// A change to a healthy machine, and the only complaint that it must bring.
struct Case {
  const char* name;
  void (*change)(Facts&);
  const char* check = nullptr;  ///< null if there must be none
  Verdict verdict = ok;
  const char* summary = "";
  const char* fix = "";
};

// clang-format off
constexpr auto cases = std::to_array<Case>({
  {"Healthy", [](Facts&) {}},
  {"NoRdmaAndNoGpu", [](Facts& f) { f.rdma = {.rdma_cm_error = ENOENT}; f.gpu = {.cuda = Error(Errc::no_device)}; f.memory.lock_limit = 0; }},

  {"BadConfig", [](Facts& f) { f.requirements.valid = Error(Errc::bad_config, "a.yaml:3: no setting 'nat'; did you mean 'net'?"); }, "config", failure, "a.yaml:3", "did you mean 'net'?"},
  {"NoAuth", [](Facts& f) { f.key = {}; }, "key", warning, "whoever reaches", "drop --no-auth"},
  {"EncryptOff", [](Facts& f) { f.requirements.encrypt = false; }, "encryption", warning, "can read and alter", "drop --encrypt off"},
  {"KeyForAll", [](Facts& f) { f.key.mode = 0644; }, "key", warning, "can read /k (mode 0644)", "chmod"},
  {"KeyThatAGroupWrites", [](Facts& f) { f.key.mode = 0660; }, "key", warning, "can change", "chmod"},
  {"KeyNotMadeYet", [](Facts& f) { f.key.exists = false; f.key.can_be_made = true; }},
  {"KeyCannotBeMade", [](Facts& f) { f.key.exists = false; }, "key", failure, "cannot be made", "--key-file"},
  {"PortTaken", [](Facts& f) { f.node.port_free = Error(Errc::in_use, "in use; choose"); }, "node", warning, "in use", "choose"},
  {"PortForbidden", [](Facts& f) { f.node.port_free = Error(Errc::system, "denied"); }, "node", failure, "denied", "--listen"},
  {"RailLeftOut", [](Facts& f) { f.node.warnings = {"not using efa: why; how"}; }, "node", warning, "not using efa: why", "how"},

  {"SameCpu", [](Facts& f) { f.layout.workers[1].cpus = {2}; }, "lcores", warning, "take turns on CPU 2", "-l"},
  {"Hyperthreads", [](Facts& f) { f.layout.workers[1].cpus = {34}; }, "lcores", warning, "hyperthreads", "lscpu"},
  {"Unpinned", [](Facts& f) { f.layout.workers[1].cpus = {4, 5}; }, "lcores", warning, "not pinned", "free CPUs"},
  {"NearOnlyToTcp", [](Facts& f) { f.layout.workers[1] = {{16}, 1}; }, "lcores", warning, "NUMA node 1, far", "CPUs of 0-15"},
  {"WithinNumaRange", [](Facts& f) { f.layout.workers[1] = {{16}, 1}; f.layout.near_numa_nodes = {{1, 0}}; }},
  {"NicsPlaceUnknown", [](Facts& f) { f.layout.workers[1] = {{16}, 1}; f.layout.rails[0].numa_node = -1; }},

  {"SmallEal", [](Facts& f) { f.requirements.eal = {.bytes = 64 * mib}; }},
  {"EalTooSmallForPorts", [](Facts& f) { f.requirements.eal = {.bytes = 64 * mib}; use_nets(f, "o2ib0,dpdk0(;mtu=9000)"); }, "eal-memory", failure, "need about 94 MiB", "-m 128"},
  {"NoPagesNeeded", [](Facts& f) { f.requirements.eal = {.bytes = gib}; f.memory = {}; }},
  {"KernelWithoutPages", [](Facts& f) { f.memory = {}; }, "huge-pages", failure, "kernel has none", "--no-huge"},
  {"NoneReserved", [](Facts& f) { pool(f) = {2 * mib, true}; }, "huge-pages", failure, "none are reserved", "vm.nr_hugepages=96`"},
  {"PagesTaken", [](Facts& f) { pool(f).available = 50; }, "huge-pages", failure, "100 MiB free", "vm.nr_hugepages=232`"},
  {"MoreAskedFor", [](Facts& f) { f.requirements.eal.bytes = gib; }, "huge-pages", failure, "needs about 1 GiB", "vm.nr_hugepages"},
  {"NoMount", [](Facts& f) { f.memory.mounts.clear(); }, "huge-pages", failure, "no hugetlbfs with pages of 2 MiB", "pagesize=2M"},
  {"MountOfAnotherSize", [](Facts& f) { f.memory.mounts[0].page_size = gib; }, "huge-pages", failure, "no hugetlbfs", "mount"},
  {"RootsMount", [](Facts& f) { f.memory.mounts[0].writable = false; }, "huge-pages", failure, "cannot write to '/dev/hugepages'", "--in-memory"},
  {"InMemory", [](Facts& f) { f.memory.mounts.clear(); f.requirements.eal.needs_mount = false; }},
  {"PagesOnTheOtherNode", [](Facts& f) { pool(f).free_by_numa_node[0] = 0; }, "huge-pages", warning, "NUMA node 0 has 0 B", "node0/hugepages/hugepages-2048kB"},
  {"SocketMem", [](Facts& f) { f.requirements.eal.bytes_by_numa_node = {0, 256 * mib}; }, "huge-pages", failure, "NUMA node 1 has 200 MiB", "echo 164 "},

  {"Yama", [](Facts& f) { f.attach = {.error = EPERM, .yama_scope = 1, .seccomp = true}; }, "attach", warning, "ptrace_scope is 1", "sysctl"},
  {"YamaForGood", [](Facts& f) { f.attach = {.error = EPERM, .yama_scope = 3}; }, "attach", warning, "ptrace_scope is 3", "reboot"},
  {"YamaButCapable", [](Facts& f) { f.attach.yama_scope = 2; }},
  {"Seccomp", [](Facts& f) { f.attach = {.error = ENOSYS, .yama_scope = 1, .seccomp = true}; }, "attach", warning, "seccomp", "SYS_PTRACE"},
  {"KernelWithoutAttach", [](Facts& f) { f.attach.error = ENOSYS; }, "attach", warning, "fails", "CONFIG_CROSS_MEMORY_ATTACH"},
  {"Killed", [](Facts& f) { f.attach.killed = true; }, "attach", failure, "killed", "attach=off"},
  {"KilledButOff", [](Facts& f) { f.attach.killed = true; use_nets(f, "shm(;attach=off)"); }},

  {"LowLimit", [](Facts& f) { f.memory.lock_limit = 64 * mib; }, "locked-memory", failure, "pin 82.64 MiB", "ulimit -l"},
  {"SomeLimit", [](Facts& f) { f.memory.lock_limit = gib; }, "locked-memory", warning, "leaves 941.4 MiB", "LimitMEMLOCK"},
  {"LimitWithoutRdma", [](Facts& f) { f.memory.lock_limit = 0; use_nets(f, "tcp"); }},

  {"OneDeviceDenied", [](Facts& f) { shut_out(ib_device(f), EACCES); }, "devices", warning, "Permission denied", "chmod"},
  {"OnlyDeviceDenied", [](Facts& f) { f.rdma.devices.pop_back(); shut_out(ib_device(f), EACCES); }, "devices", failure, "uverbs", "chmod"},
  {"NamedDeviceMissing", [](Facts& f) { shut_out(ib_device(f), ENOENT); use_nets(f, "o2ib(mlx5_0:1,mlx5_1)"); }, "devices", failure, "missing", "modprobe ib_uverbs"},
  {"DeviceCgroup", [](Facts& f) { shut_out(ib_device(f), EPERM); }, "devices", warning, "not permitted", "cgroup"},
  {"NoProvider", [](Facts& f) { ib_device(f) = {.name = "x", .kernel_driver = "bnxt_en", .has_provider = false}; }, "devices", warning, "no provider for the driver bnxt_en", "ibverbs-providers"},
  {"DoesNotOpen", [](Facts& f) { ib_device(f) = {.name = "x", .opened = Error(Errc::system, "EIO")}; }, "devices", warning, "EIO", "dmesg"},
  {"Iwarp", [](Facts& f) { f.rdma.devices = {{.name = "siw0", .unsupported = "iWARP"}}; }},
  {"NoKernelDriver", [](Facts& f) { f.rdma.without_driver = {"0000:43:00.0"}; }, "devices", warning, "no RDMA device", "modprobe mlx5_ib"},
  {"RoceWithoutCm", [](Facts& f) { f.rdma.rdma_cm_error = ENOENT; use_nets(f, "o2ib(eth2)"); }, "devices", warning, "rdma_cm is missing, so its lanes are RC only", "rdma_ucm"},
  {"InfinibandWithoutCm", [](Facts& f) { f.rdma.rdma_cm_error = EACCES; use_nets(f, "o2ib(mlx5_0)"); }, "devices", warning, "rdma_cm", "chmod"},
  {"NoNodeGuid", [](Facts& f) { ib_device(f).has_node_guid = false; }, "devices", warning, "node GUID is 0", "node_guid"},
  {"UmadIsRoots", [](Facts& f) { ib_port(f).umad_error = EACCES; }},
  {"UmadToShare", [](Facts& f) { ib_port(f).umad_error = EACCES; f.requirements.share_paths = true; }, "devices", warning, "paths are not cached", "as root"},

  {"SparePortDown", [](Facts& f) { unplug(ib_port(f)); }, "ports", warning, "polling", "cable"},
  {"NamedPortDown", [](Facts& f) { unplug(ib_port(f)); use_nets(f, "o2ib(mlx5_0,mlx5_1)"); }, "ports", failure, "polling", "cable"},
  {"OnlyPortDown", [](Facts& f) { unplug(ib_port(f)); f.rdma.devices.pop_back(); }, "ports", failure, "polling", "leave it out"},
  {"OtherPortDown", [](Facts& f) { unplug(ib_port(f)); use_nets(f, "o2ib(mlx5_1)"); }},
  {"Disabled", [](Facts& f) { unplug(ib_port(f), PhysicalState::disabled); }, "ports", warning, "disabled", "ibportstate"},
  {"Training", [](Facts& f) { unplug(ib_port(f), PhysicalState::training); }, "ports", warning, "training", "reseat"},
  {"RoceDown", [](Facts& f) { unplug(roce_port(f)); }, "ports", warning, "no carrier", "ip link set eth2 up"},

  {"RoceInOneSubnet", [](Facts& f) { f.shared_subnets = {{.interface = "eth2", .sibling = "eth3", .rdma = true, .shares_arp = true}}; }, "shared-subnet", warning, "wrong port", "arp_ignore=1"},

  {"NoManager", [](Facts& f) { ib_port(f).state = IBV_PORT_INIT; ib_port(f).lid = ib_port(f).manager_lid = 0; f.rdma.devices.pop_back(); }, "subnet-manager", failure, "no subnet manager", "opensm"},
  {"NoLid", [](Facts& f) { ib_port(f).state = IBV_PORT_INIT; ib_port(f).lid = 0; }, "subnet-manager", warning, "not given it a LID", "sminfo"},
  {"Armed", [](Facts& f) { ib_port(f).state = IBV_PORT_ARMED; }, "subnet-manager", warning, "not made it active", "sminfo"},

  {"NoGuid", [](Facts& f) { ib_port(f).gids = 0; }, "gids", warning, "empty", "GUID"},
  {"NoGids", [](Facts& f) { roce_port(f).gids = 0; roce_port(f).addresses = {}; }, "gids", warning, "empty", "network namespace"},
  {"OnlyLinkLocal", [](Facts& f) { roce_port(f).addresses = {gid("", ib::Fabric::roce_v2, 1)}; use_nets(f, "o2ib(mlx5_1)"); }, "gids", failure, "no GID holds an IP", "dev eth2"},
  {"OnlyV1", [](Facts& f) { roce_port(f).addresses.pop_back(); }, "gids", warning, "GID 2 (10.0.0.1) is RoCE v1", "enable RoCE v2"},
  {"WrongIndex", [](Facts& f) { use_nets(f, "o2ib(mlx5_1;gid_index=7)"); }, "gids", failure, "GID 7", "another gid_index"},

  {"PlainEthernet", [](Facts& f) { roce_port(f).mtu = 1024; roce_port(f).interface_mtus["eth2"] = 1500; }, "mtu", warning, "1024, where the port could do 4096", "ip link set eth2 mtu 4200"},
  {"NarrowVlan", [](Facts& f) { roce_port(f).interface_mtus["eth2"] = 4100; }, "mtu", failure, "do not fit eth2", "mtu 4200"},
  {"NarrowVlanAllowedFor", [](Facts& f) { roce_port(f).interface_mtus["eth2"] = 1500; use_nets(f, "o2ib(eth2;mtu=1024)"); }},
  {"PortsDiffer", [](Facts& f) { ib_device(f).ports.push_back(ib_port(f)); ib_port(f).mtu = ib_port(f).largest_mtu = 2048; }, "mtu", warning, "2048, where other ports have 4096", "switch port"},

  {"NoCuda", [](Facts& f) { f.gpu = {.on_pci = 8, .cuda = Error(Errc::no_device, "no driver; install it")}; }, "gpudirect", warning, "no driver", "install it"},
  {"PeermemSuffices", [](Facts& f) { break_mappings(f); f.gpu.trials[0].peermem = {}; }},
  {"Staged", break_mappings, "gpudirect", warning, "(dma-buf: no dma-buf; peermem: Bad address)", "nvidia-peermem"},
  {"MustNotBeStaged", [](Facts& f) { break_mappings(f); f.requirements.gpu_memory = GpuMemory::direct; }, "gpudirect", failure, "cannot move", "nvidia-peermem"},
  {"OnlyWayForbidden", [](Facts& f) { break_mappings(f); f.gpu.trials[0].peermem = {}; f.requirements.gpu_mapping = AllowedMapping::dma_buf; }, "gpudirect", warning, "forbids peermem", "--gpu-mapping auto"},
  {"MeantToBeStaged", [](Facts& f) { break_mappings(f); f.requirements.gpu_memory = GpuMemory::staged; }},
  {"GpuWithoutRdmaSupport", [](Facts& f) { f.gpu.trials[0].nic_can_map = false; }, "gpudirect", warning, "no GPUDirect RDMA", "data-centre"},
  {"GpuWithoutNic", [](Facts& f) { f.gpu.trials[0] = {.gpu = "cuda:0"}; }},
});
// clang-format on

class Checks : public testing::TestWithParam<Case> {};

TEST_P(Checks, Complain) {
  const Case& expected = GetParam();
  Facts facts = healthy();
  expected.change(facts);
  std::vector<Finding> complaints = judge(facts);
  std::erase_if(complaints, [](const Finding& finding) { return finding.verdict < warning; });
  ASSERT_EQ(complaints.size(), expected.check != nullptr ? 1 : 0)
      << (complaints.empty() ? "" : complaints.back().summary);
  for (const Finding& complaint : complaints) {
    EXPECT_EQ(complaint.check, expected.check);
    EXPECT_EQ(complaint.verdict, expected.verdict);
    EXPECT_THAT(complaint.summary, HasSubstr(expected.summary));
    EXPECT_THAT(complaint.fix, HasSubstr(expected.fix));
  }
}

INSTANTIATE_TEST_SUITE_P(Doctor, Checks, testing::ValuesIn(cases),
                         [](const auto& test) { return test.param.name; });

TEST(Doctor, SaysOnceWhatIsTrueOfManyDevices) {
  Facts facts = healthy();
  for (RdmaDevice& device : facts.rdma.devices) {
    shut_out(device, EACCES);
  }
  const Findings findings = check_devices(facts);
  ASSERT_EQ(findings.all().size(), 1);
  EXPECT_THAT(findings.all().front().subjects, ElementsAre("mlx5_0", "mlx5_1"));
}

TEST(EalArguments, TheTrialGetsTheLcoresButNoPageDeviceOrFile) {
  const std::vector<std::string> words = {
      "-l",     "2-5",           "--socket-mem=64,128", "-a",     "43:00.0",       "-b53:00.0",
      "--vdev", "net_tap0",      "--huge-dir",          "/mnt/h", "--huge-unlink", "--file-prefix",
      "x",      "--main-lcore=3"};
  EXPECT_THAT(harmless_eal_arguments(words),
              ElementsAre("--no-telemetry", "-l", "2-5", "--main-lcore", "3"));
  const EalMemory memory = eal_memory_for(words, {});
  EXPECT_TRUE(memory.huge_pages && memory.needs_mount);
  EXPECT_EQ(memory.huge_dir, "/mnt/h");
  EXPECT_EQ(memory.bytes, 192 * mib);
  EXPECT_THAT(memory.bytes_by_numa_node, ElementsAre(64 * mib, 128 * mib));
}

TEST(EalArguments, WithoutHugePagesTheSizeStaysAndSoDoMistakes) {
  const std::vector<std::string> words = {"-m256"};
  EXPECT_THAT(harmless_eal_arguments(words), ElementsAre("--no-telemetry", "-m", "256"));
  EXPECT_FALSE(eal_memory_for(words, {}).huge_pages);
  EXPECT_EQ(eal_memory_for(words, {}).bytes, 256 * mib);
  const std::vector<std::string> mistaken = {"--no-huge", "--in-memory"};
  EXPECT_EQ(harmless_eal_arguments(mistaken), mistaken);
  EXPECT_THAT(harmless_eal_arguments({}), IsEmpty());
}

}  // namespace
}  // namespace railyard::doctor
