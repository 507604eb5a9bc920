// EAL's arguments, and the memory that a node takes without huge pages.

#include "lcore/eal.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include <fmt/core.h>

#include "base/text.hpp"
#include "base/units.hpp"
#include "lcore/muted_output.hpp"
#include "rings/numa_memory.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

EalArguments arguments_of(std::string_view line, unsigned release = dpdk_release()) {
  const auto words = line.empty() ? std::vector<std::string_view>() : split(line, ' ');
  return EalArguments(std::vector<std::string>(words.begin(), words.end()), release);
}

/// Leaves out the default lcore and prefix.
std::string planned(std::string_view line, const EalNeeds& needs = {}) {
  std::string text = join(EalPlan(arguments_of(line), needs).command_line(), " ");
  for (const std::string& usual : {fmt::format("--lcores 0@({})", CpuSet::of_process().to_string()),
                                   std::string("--file-prefix railyard")}) {
    if (const std::size_t place = text.find(usual); place != std::string::npos) {
      text.erase(place, usual.size() + 1);
    }
  }
  return std::string(trim(text));
}

TEST(EalPlan, AnArgumentReplacesOnlyTheDefaultThatItSpeaksOf) {
  EXPECT_EQ(planned(""), "--no-huge --no-shconf -m 1024 --no-pci");
  EXPECT_EQ(planned("-m 4096"), "--no-huge --no-shconf --no-pci -m 4096");
  EXPECT_EQ(planned("-l2-5"), "--no-huge --no-shconf -m 1024 --no-pci -l 2-5");
  EXPECT_EQ(planned("--no-pci --no-huge"), "--no-shconf -m 1024 --no-pci --no-huge");
  EXPECT_EQ(planned("--in-memory"), "--no-pci --in-memory");
  EXPECT_EQ(planned("--socket-mem=64,64"), "--no-pci --socket-mem 64,64");
  EXPECT_EQ(planned("-a 00:06.0"), "-a 00:06.0");
  EXPECT_EQ(planned("-a 00:06.0 --no-huge"), "--no-shconf -m 1024 -a 00:06.0 --no-huge");
  EXPECT_EQ(planned("--vdev net_bonding0,member=00:06.0"), "--vdev net_bonding0,member=00:06.0");
}

TEST(EalPlan, PortsDecideTheHeapAndWhetherNicsAreProbed) {
  const EalNeeds two_virtual{.workers = 8, .ports = {"net_tap0", "net_tap1"}};
  EXPECT_THAT(planned("--vdev net_tap0", two_virtual), HasSubstr("-m 2048 --no-pci"));
  EXPECT_THAT(planned("-l 0-15", two_virtual), HasSubstr("-m 3072 --no-pci"));
  const EalNeeds nic{.ports = {"0000:00:06.0"}};
  EXPECT_EQ(planned("-l 2", nic), "-l 2");
  EXPECT_THAT(planned("", nic), HasSubstr("--no-pci"));
}

// From release 25.11 on, EAL would exit at each of these.
TEST(EalPlan, NothingRepeatedOrAbbreviatedReachesEal) {
  EXPECT_EQ(
      planned("-m 1 --in-mem -m 2 -l 0 --lcores=1 --in-memory -b a -b b --huge-unlink=always"),
      "-m 2 --lcores 1 --in-memory -b a -b b --huge-unlink=always");
}

TEST(EalArguments, EachReleaseHasItsOwnOptions) {
  EXPECT_THAT(arguments_of("--numa-mem 1", 2411).status(),
              FailsWith(Errc::bad_config, "not an EAL argument of DPDK 24.11"));
  EXPECT_THAT(arguments_of("--numa-mem 1 --socket-mem 2 -R", 2511).options(), testing::SizeIs(2));
  EXPECT_THAT(arguments_of("--syslog", 2211).status(), FailsWith(Errc::bad_config, "no value"));
  EXPECT_THAT(arguments_of("--syslog", 2411).status(), Succeeds());
}

TEST(EalArguments, EachFormOfLcoresIsRead) {
  const auto cpus = [](std::string_view line) {
    std::vector<std::string> lists;
    for (const CpuSet& lcore : arguments_of(line).lcores()) {
      lists.push_back(lcore.to_string());
    }
    return lists;
  };
  EXPECT_THAT(cpus("-l 1,3-4"), ElementsAre("1", "3", "4"));
  EXPECT_THAT(cpus("-c 0x12"), ElementsAre("1", "4"));
  EXPECT_THAT(cpus("--lcores 1,(2,3),4@(5-6,8),7-8@9"),
              ElementsAre("1", "2,3", "2,3", "5,6,8", "9", "9"));
}

// EAL aborts if a cgroup keeps it from pinning an lcore.
TEST(EalPlan, AnLcoreNeedsAPermittedCpu) {
  const CpuSet permitted = CpuSet::of({2, 3});
  EXPECT_THAT(EalPlan(arguments_of("-l 2-4"), {}).check(permitted),
              FailsWith(Errc::bad_config, "cannot run on CPU 4; choose lcores among 2,3"));
  EXPECT_THAT(EalPlan(arguments_of("--lcores 9@(0-2)"), {}).check(permitted), Succeeds());
}

TEST(MutedOutput, OtherThreadsAreStillHeard) {
  testing::internal::CaptureStdout();
  (void)std::puts("before");
  {
    const MutedOutput muted;
    (void)std::puts("muted");
    std::jthread([] { (void)std::puts("other"); }).join();
  }
  (void)std::puts("after");
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "before\nother\nafter\n");
}

TEST(NumaMemory, OutgrowsEalsHeapAndPrefersItsNode) {
  must(start_eal());
  const NumaMemory memory = must(allocate_numa_memory(2 * gib, 0, "a test"));
  memory.get()[2 * gib - 1] = std::byte{1};
  const std::string start = fmt::format("{:x} ", reinterpret_cast<std::uintptr_t>(memory.get()));
  if (int policy = 0; ::syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) != 0) {
    GTEST_SKIP() << "this process may not set NUMA policies";
  }
  std::ifstream maps("/proc/self/numa_maps");
  std::string line;
  while (std::getline(maps, line) && !line.starts_with(start)) {
  }
  EXPECT_THAT(line, HasSubstr(" prefer:0 "));
}

}  // namespace
}  // namespace railyard::test
