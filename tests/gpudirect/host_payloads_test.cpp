// Which payloads are known to be the host's without a question to a device provider, and for how
// long.

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <thread>

#include "memory/providers.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

constexpr std::size_t page = 64 * kib;  // a whole number of pages on every processor

/// Private pages that belong to no stack, heap or region.
class Pages : Immovable {
 public:
  explicit Pages(std::size_t size)
      : bytes(static_cast<std::byte*>(::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
              size) {}
  ~Pages() { ::munmap(bytes.data(), bytes.size()); }

  const MutableBytes bytes;
};

/// Bytes of the caller's real stack. ASan may keep a local variable elsewhere.
#define ON_THE_STACK() Bytes(static_cast<const std::byte*>(__builtin_frame_address(0)), 8)

/// Moves the break by `size`, and gives the bytes that it passed over. malloc steps around them.
MutableBytes grow_heap(std::size_t size) {
  return {static_cast<std::byte*>(::sbrk(static_cast<std::intptr_t>(size))), size};
}

/// qemu-user shows an emulated program a /proc/self/stat with no start of the heap, in field 47.
bool is_heap_shown() {
  std::ifstream stat("/proc/self/stat");
  std::string field;
  for (int number = 1; number <= 47; ++number) {
    stat >> field;
  }
  return field != "0";
}
#define NEEDS_HEAP() \
  if (!is_heap_shown()) GTEST_SKIP() << "the heap's start is not shown here"

/// Counts the questions that it is asked, and takes for its own the range that it is told to.
class Claimant final : public DeviceProvider {
 public:
  [[nodiscard]] std::string name() const override { return "claimant"; }
  [[nodiscard]] Capabilities capabilities() const override {
    return {.recognises = true, .locates = true, .copies = true};
  }
  Result<std::optional<DeviceAllocation>> recognise(const std::byte* address) override {
    ++questions;
    const bool own = address >= claimed.data() && address < claimed.data() + claimed.size();
    return own ? std::optional(DeviceAllocation{.extent = claimed}) : std::nullopt;
  }
  Result<std::string> pci_address(unsigned /*device*/) override { return "0000:ab:00.0"; }
  Result<std::unique_ptr<DeviceQueue>> open_queue(unsigned /*device*/) override {
    return std::make_unique<Queue>();
  }

  std::atomic<unsigned> questions = 0;
  MutableBytes claimed;

 private:
  struct Queue final : DeviceQueue {
    Status start(std::span<const DeviceCopy> batch) override {
      for (const DeviceCopy& copy : batch) {
        std::memcpy(copy.to, copy.from, copy.size);
      }
      return {};
    }
    Status take_oldest() override { return {}; }
    void wait() override {}
  };
};

class HostPayloads : public testing::Test {
 protected:
  void SetUp() override {
    must(session.send_and_wait(inbox, ON_THE_STACK(), after(patience)));
    auto made = std::make_unique<Claimant>();
    provider = made.get();
    must(register_device_provider(std::move(made)));
  }
  void TearDown() override { must(unregister_device_provider("claimant", {})); }

  /// Sends the payload in every way there is, and says how often the provider was asked.
  unsigned questions_about(Bytes payload, bool promised = false) {
    const unsigned before = provider->questions;
    const std::array<OutgoingMessage, 2> burst{{{inbox, payload}, {inbox, payload}}};
    end.worker.on_call(echo, [&](const Message&, Responder responder) {
      must(responder.reply(payload, {.on_host = promised}));
    });
    end.received.clear();
    Ending sent;
    Ending called;
    must(promised ? session.send(inbox, payload, on_host) : session.send(inbox, payload));
    EXPECT_EQ(must(promised ? session.send_burst(burst, on_host) : session.send_burst(burst)), 2);
    must(session.send_gather(inbox, std::array{payload}, {.on_host = promised}));
    must(session.send(inbox, payload, {.on_done = sent.callback(), .on_host = promised}));
    must(session.call(echo, payload, called.reply_handler(), {.on_host = promised}));
    poll_until({&end}, [&] { return sent.status && called.status; });
    EXPECT_EQ(end.received.size(), 5);
    EXPECT_TRUE(std::ranges::all_of(end.received, [&](Bytes got) { return same(got, payload); }));
    EXPECT_TRUE(same(called.reply, payload));
    return provider->questions - before;
  }

  [[nodiscard]] std::uint64_t staged_bytes() const {
    const auto gpus = must(end.node.status()).gpus;
    return gpus.empty() ? 0 : gpus.front().staged_bytes;
  }

  Pages pages{page};
  End end{Overrides{{"net", "shm"}}};
  Session session = must(end.worker.connect(end.node.address()));
  Claimant* provider = nullptr;
};

TEST_F(HostPayloads, OnTheStackOrHeapOrInARegionCostNoQuestion) {
  NEEDS_HEAP();
  const Region registered = must(end.node.register_memory(pages.bytes));
  const Region allocated = must(end.node.allocate(page));
  const MutableBytes heap = grow_heap(page);
  for (int round = 0; round < 2; ++round) {  // There are more of them than a worker remembers.
    EXPECT_EQ(questions_about(ON_THE_STACK()), 0);
    EXPECT_EQ(questions_about(heap.last(8)), 0);
    EXPECT_EQ(questions_about(registered.bytes().last(8)), 0);
    EXPECT_EQ(questions_about(allocated.bytes().first(20 * kib)), 0);
  }
}

TEST_F(HostPayloads, FromAnotherThreadCostNoQuestionEither) {
  const Region region = must(end.node.allocate(page));
  const unsigned before = provider->questions;
  std::jthread([&] {
    must(session.send(inbox, ON_THE_STACK()));
    must(session.send(inbox, region.bytes().first(8)));
    must(session.send(inbox, pages.bytes.first(8), on_host));
  }).join();
  poll_until({&end}, [&] { return end.received.size() == 4; });
  EXPECT_EQ(provider->questions, before);
}

TEST_F(HostPayloads, ElsewhereAreAskedAboutEachTimeUnlessTheyArePromised) {
  for (const std::size_t size : {std::size_t{8}, 20 * kib}) {
    EXPECT_GE(questions_about(pages.bytes.first(size)), 7);
    EXPECT_EQ(questions_about(pages.bytes.first(size), true), 0);
  }
}

TEST_F(HostPayloads, AreTheDevicesOnceItHasTheAddressesOfARegionThatHasGone) {
  Region region = must(end.node.register_memory(pages.bytes));
  EXPECT_EQ(questions_about(pages.bytes.first(8)), 0);
  region = {};
  provider->claimed = pages.bytes;
  must(session.send(inbox, pages.bytes.first(8)));
  EXPECT_EQ(staged_bytes(), 8);
}

TEST_F(HostPayloads, AreNotVouchedForByANodeThatIgnoresDevices) {
  provider->claimed = pages.bytes;
  End blind(Overrides{{"net", "shm"}, {"gpu-memory", "off"}});
  const Region region = must(blind.node.register_memory(pages.bytes));
  must(session.send(inbox, pages.bytes.first(8)));
  EXPECT_EQ(staged_bytes(), 8);
}

TEST(HostRanges, TheHeapsEndsWhenTheHeapShrinks) {
  NEEDS_HEAP();
  std::ignore = find_host_range(nullptr);  // The first call allocates, which may move the break.
  const std::byte* const top = &grow_heap(page).back();
  const auto range = find_host_range(top);
  const bool held = range && range->holds(top);
  ::sbrk(-static_cast<std::intptr_t>(page));
  const bool still_held = (range && range->holds(top)) || find_host_range(top);
  EXPECT_TRUE(held);
  EXPECT_FALSE(still_held);
}

TEST(HostRanges, AStacksEndsWithItsThread) {
  KnownHost cache;
  const std::byte* frame = nullptr;
  std::jthread([&] {
    frame = ON_THE_STACK().data();
    cache.remember(find_host_range(frame).value_or(HostRange()));
    EXPECT_TRUE(cache.holds(frame));
  }).join();
  EXPECT_FALSE(cache.holds(frame));
  EXPECT_FALSE(find_host_range(frame));
}

TEST(HostRanges, OfRegionsMayOverlapAndEndInAnyOrder) {
  const Pages pages(page);
  const auto known = [&] {
    std::string marks;
    for (const std::byte& byte : pages.bytes.first(8)) {
      const auto range = find_host_range(&byte);
      marks += range && range->holds(&byte) ? '#' : '.';
    }
    return marks;
  };
  std::optional<HostRegionEntry> outer(pages.bytes.subspan(1, 6));
  std::optional<HostRegionEntry> inner(pages.bytes.subspan(3, 1));
  std::optional<HostRegionEntry> prefix(pages.bytes.subspan(1, 1));
  std::optional<HostRegionEntry> twin(pages.bytes.subspan(3, 1));
  EXPECT_EQ(known(), ".######.");
  outer.reset();
  inner.reset();
  EXPECT_EQ(known(), ".#.#....");
  twin.reset();
  prefix.reset();
  EXPECT_EQ(known(), "........");
}

TEST(HostRanges, OfRegionsBeyondTheLimitAreNotKnown) {
  const Pages pages(page);
  std::deque<HostRegionEntry> entries;
  for (std::size_t index = 0; index <= HostRegionEntry::most; ++index) {
    entries.emplace_back(pages.bytes.subspan(index, 1));
  }
  EXPECT_TRUE(find_host_range(&pages.bytes[HostRegionEntry::most - 1]));
  EXPECT_FALSE(find_host_range(&pages.bytes[HostRegionEntry::most]));
  entries.clear();
  EXPECT_FALSE(find_host_range(pages.bytes.data()));
}

TEST(HostRanges, NeverCoverTheGapsBetweenRegionsThatComeAndGo) {
  constexpr std::size_t regions = 64;
  const Pages pages(page);
  std::atomic<bool> done = false;
  const std::jthread writer([&] {
    for (int round = 0; round < 500; ++round) {
      std::deque<HostRegionEntry> entries;
      for (std::size_t index = regions; index-- > 0;) {
        entries.emplace_back(pages.bytes.subspan(2 * index, 1));
      }
    }
    done = true;
  });
  unsigned wrong = 0;
  for (std::size_t index = 0; !done; index = (index + 1) % regions) {
    const auto range = find_host_range(&pages.bytes[2 * index]);
    wrong += (range && range->size != 1) || find_host_range(&pages.bytes[2 * index + 1]) ? 1U : 0U;
  }
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace railyard::test
