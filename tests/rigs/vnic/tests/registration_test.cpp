// What registering costs, and where it ends.
#include <sys/mman.h>

#include <fstream>
#include <thread>

#include "tests/fixture.hpp"

namespace vnic::test {
namespace {

constexpr std::size_t mib = 1 << 20;
constexpr std::size_t gib = 1 << 30;
constexpr unsigned writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

/// Address space that is aligned for huge pages, and that nothing has touched.
class Space {
 public:
  explicit Space(std::size_t size)
      : size_(size + 2 * mib),
        start_(mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {}
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;
  ~Space() { munmap(start_, size_); }

  [[nodiscard]] char* data() const {
    return static_cast<char*>(start_) + -reinterpret_cast<std::uintptr_t>(start_) % (2 * mib);
  }

  /// Null, with errno set, if it is refused.
  [[nodiscard]] Owned<ibv_mr> on(const Endpoint& endpoint, std::size_t size,
                                 unsigned rights = IBV_ACCESS_LOCAL_WRITE) const {
    return Owned<ibv_mr>(ibv_reg_mr(endpoint.pd.get(), data(), size, rights));
  }

 private:
  std::size_t size_;
  void* start_;
};

std::size_t page() { return static_cast<std::size_t>(getpagesize()); }

TEST(Pages, RunOutOnOneDeviceAndComeBack) {
  const Endpoint first({.device = 0});
  const Endpoint second({.device = 1});
  const std::size_t half = (12 << 20) * page();
  const Space space(half);
  const auto before = figure(0, "pages");
  auto held = space.on(first, half);
  EXPECT_EQ(figure(0, "pages"), before + half / page());
  EXPECT_FALSE(space.on(first, half));
  EXPECT_EQ(errno, ENOMEM);
  EXPECT_TRUE(space.on(second, half));
  held.reset();
  EXPECT_EQ(figure(0, "pages"), before);
  EXPECT_TRUE(space.on(first, half));
}

TEST(Pages, AreSharedWithOtherProcessesUntilTheyDie) {
  const Endpoint own({.device = 0});
  const std::size_t rest = ((24 << 20) - figure(0, "pages")) * page();
  const Space space(rest);
  {
    const Peer peer("--host 0", own.address());
    EXPECT_FALSE(space.on(own, rest));
  }
  EXPECT_TRUE(space.on(own, rest));
}

TEST(Pages, AreFewerInARegistrationThatPeersMayWrite) {
  const Endpoint own({.device = 0});
  const std::size_t most = (1 << 20) * page();
  const Space space(most + 1);
  EXPECT_TRUE(space.on(own, most, writable));
  EXPECT_FALSE(space.on(own, most + 1, writable));
  EXPECT_EQ(errno, EINVAL);
}

TEST(Pages, CountAsOneIfTheyAreAllHuge) {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  if (modes.empty() || modes.ends_with("[never]")) {
    GTEST_SKIP() << "this kernel has no transparent huge pages";
  }
  if (const char* const tree = std::getenv("RAILYARD_TEST_TREE");
      tree != nullptr && std::string_view(tree) == "arm64") {
    GTEST_SKIP() << "qemu-user passes no advice on huge pages to the kernel";
  }
  const Endpoint own({.device = 0});
  const Space space(gib + 1);
  ASSERT_EQ(madvise(space.data(), gib, MADV_HUGEPAGE), 0);
  for (const auto& [size, pages] : {std::pair(gib, 512UL), {gib + 1, gib / page() + 1}}) {
    const auto before = figure(0, "pages_registered");
    EXPECT_TRUE(space.on(own, size));
    EXPECT_EQ(figure(0, "pages_registered") - before, pages);
  }
}

TEST(SlowRegistration, TakesItsTimeOnEachDeviceAtOnce) {
  const Endpoint first({.device = 0});
  const Endpoint second({.device = 1});
  const Space space(page());
  const auto before = figure(0, "registration_us");
  const auto start = std::chrono::steady_clock::now();
  {
    const std::jthread other([&] { EXPECT_TRUE(space.on(first, page())); });
    EXPECT_TRUE(space.on(first, page()));
  }
  EXPECT_EQ(figure(0, "registration_us") - before, 2 * 20'001);
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(40));
  EXPECT_EQ(figure(1, "registrations_at_once"), 1);
  wait_until([&] {
    const std::jthread other([&] { EXPECT_TRUE(space.on(first, page())); });
    EXPECT_TRUE(space.on(second, page()));
    return std::max(figure(0, "registrations_at_once"), figure(1, "registrations_at_once")) == 2;
  });
}

TEST(SlowRegistration, IsRefusedPastTheSizeThatTheDeviceReports) {
  const Endpoint own({.device = 0});
  ibv_device_attr attributes{};
  ASSERT_EQ(ibv_query_device(own.context.get(), &attributes), 0);
  ASSERT_EQ(attributes.max_mr_size, mib);
  const Space space(mib + 1);
  EXPECT_TRUE(space.on(own, mib));
  EXPECT_FALSE(space.on(own, mib + 1));
  EXPECT_EQ(errno, EINVAL);
}

}  // namespace
}  // namespace vnic::test
