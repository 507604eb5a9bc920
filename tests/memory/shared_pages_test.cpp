// The pages of allocated regions. The suite `Pool` changes the system's pool, so only a guest runs
// it.

#include "memory/shared_pages.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/units.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

/// The kernel's two-letter flags for the mapping that starts at an address; empty if none does.
std::string flags_of(const void* address) {
  std::ifstream maps("/proc/self/smaps");
  const std::string start = fmt::format("{:x}-", reinterpret_cast<std::uintptr_t>(address));
  bool found = false;
  for (std::string line; std::getline(maps, line);) {
    found = found || line.starts_with(start);
    if (found && line.starts_with("VmFlags:")) {
      return line;
    }
  }
  return {};
}

std::string flags_of(const SharedPages& pages) { return flags_of(pages.mapping().bytes().data()); }

TEST(SharedPages, AskForHugePagesIfTheyFillOne) {
  if (const char* const tree = std::getenv("RAILYARD_TEST_TREE");
      tree != nullptr && std::string_view(tree) == "arm64") {
    GTEST_SKIP() << "qemu-user passes no advice on huge pages to the kernel";
  }
  const bool has_them = std::filesystem::exists("/sys/kernel/mm/transparent_hugepage");
  const auto asks = [](std::size_t size) {
    return flags_of(*must(SharedPages::allocate(size, false))).find(" hg") != std::string::npos;
  };
  EXPECT_EQ(asks(huge_page_size), has_them);
  EXPECT_FALSE(asks(huge_page_size - 1));
}

class Pool : public testing::Test {
 protected:
  static constexpr std::size_t count = 3;
  static constexpr std::size_t size = (count - 1) * huge_page_size + 1;

  void SetUp() override {
    ASSERT_NE(std::getenv("RAILYARD_TEST_OWNS_HUGE_PAGES"), nullptr) << "run it in a guest";
    std::ofstream(folder / "nr_hugepages") << count;
    ASSERT_EQ(free_pages(), count);
  }
  [[nodiscard]] std::size_t free_pages() const {
    std::size_t pages = 0;
    std::ifstream(folder / "free_hugepages") >> pages;
    return pages;
  }

  const std::filesystem::path folder = "/sys/kernel/mm/hugepages/hugepages-2048kB";
};

TEST_F(Pool, ServesWhileItHasEnoughAndOnlyIfAsked) {
  EXPECT_THAT(flags_of(*must(SharedPages::allocate(size, false))), testing::Not(HasSubstr(" ht")));
  const auto first = must(SharedPages::allocate(size, true));
  EXPECT_THAT(flags_of(*first), HasSubstr(" ht"));
  EXPECT_EQ(first->mapping().bytes().size(), size);
  EXPECT_EQ(free_pages(), 0U);
  const auto second = must(SharedPages::allocate(size, true));
  EXPECT_THAT(flags_of(*second), testing::Not(HasSubstr(" ht")));
  second->mapping().bytes().back() = std::byte{1};
}

TEST_F(Pool, GetsItsPagesBackWhenThePeerLetsGo) {
  auto own = must(SharedPages::allocate(size, true));
  Mapping peers = must(Mapping::of(Fd(::dup(own->file())), size));
  own.reset();
  const auto rival = must(SharedPages::allocate(size, true));
  peers.bytes().back() = std::byte{1};
  peers = {};
  EXPECT_EQ(free_pages(), count);
}

}  // namespace
}  // namespace railyard::test
