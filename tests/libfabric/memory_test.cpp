// Reads, writes and atomics. The target never calls libfabric while they are under way.

#include <array>

#include <railyard/device.hpp>
#include <railyard/node.hpp>

#include "endpoint.hpp"
#include "support/must.hpp"

namespace railyard::test {
namespace {

using Memory = Pair;
ON_EACH_NET(Memory);

TEST_P(Memory, IsWrittenAndReadBack) {
  constexpr std::size_t offset = 3;
  for (const std::size_t size : {0U, 1U, 8192U, 8193U, 1U << 20U}) {
    for (const bool is_registered : {false, true}) {
      std::string target(offset + size, '?');
      const auto exposed = far.expose(target.data(), target.size());
      const std::uint64_t key = fi_mr_key(exposed.get());
      std::string local = pattern(size) + std::string(size, '?');
      const auto own = near.expose(local.data(), local.size(), FI_READ | FI_WRITE);
      void* const descriptor = is_registered ? fi_mr_desc(own.get()) : nullptr;
      ok(retried([&] {
        return fi_write(near, local.data(), size, descriptor, to_far, offset, key, nullptr);
      }));
      EXPECT_EQ(near.done().flags, FI_RMA | FI_WRITE);
      ok(fi_read(near, &local[size], size, descriptor, to_far, offset, key, nullptr));
      EXPECT_EQ(near.done().flags, FI_RMA | FI_READ);
      EXPECT_TRUE(local == pattern(size) + pattern(size)) << size;
      EXPECT_TRUE(far.has_no_entry());
      EXPECT_TRUE(target == "???" + pattern(size)) << size;
    }
  }
}

TEST_P(Memory, TakesInjectedWritesAndReportsTheirData) {
  std::vector<std::uint32_t> target(1000);
  const auto exposed = far.expose(target.data(), target.size() * sizeof target[0]);
  for (std::uint32_t index = 0; index < target.size(); ++index) {
    ok(retried([&] {
      return fi_inject_writedata(near, &index, sizeof index, index, to_far, index * sizeof index,
                                 fi_mr_key(exposed.get()));
    }));
  }
  for (std::size_t count = 0; count < target.size(); ++count) {
    const Entry entry = far.done();
    ASSERT_EQ(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    ASSERT_EQ(target.at(entry.data), entry.data);
  }
  ok(fi_cntr_wait(near.counter.get(), target.size(), patience_ms));
  EXPECT_TRUE(near.has_no_entry());
}

TEST_P(Memory, IsGuardedByItsKey) {
  std::string target = "intact";
  auto exposed = far.expose(target.data(), target.size(), FI_REMOTE_READ);
  const std::uint64_t key = fi_mr_key(exposed.get());
  char local = '?';
  const auto error_of = [&](auto call, std::uint64_t offset, std::uint64_t with) {
    ok(retried([&] { return call(near, &local, 1, nullptr, to_far, offset, with, nullptr); }));
    return near.next().err;
  };
  EXPECT_EQ(error_of(fi_read, 0, key), 0);
  EXPECT_EQ(error_of(fi_write, 1, key), FI_EACCES);
  EXPECT_EQ(error_of(fi_read, target.size(), key), FI_EACCES);
  EXPECT_EQ(error_of(fi_read, 0, key + 1), FI_EKEYREJECTED);
  exposed.reset();
  EXPECT_EQ(error_of(fi_read, 0, key), FI_EKEYREJECTED);
  EXPECT_EQ(fi_cntr_readerr(near.counter.get()), 4);
  EXPECT_EQ(target, "intact");
}

TEST_P(Memory, ChangesAtomicallyAndInOrder) {
  std::array<std::uint32_t, 2> words{12, 99};
  const auto exposed = far.expose(words.data(), sizeof words);
  const std::uint64_t key = fi_mr_key(exposed.get());
  constexpr std::array<std::pair<fi_op, std::uint32_t>, 6> steps{{{FI_SUM, -2U},
                                                                  {FI_BOR, 5},
                                                                  {FI_BAND, 6},
                                                                  {FI_BXOR, 3},
                                                                  {FI_ATOMIC_READ, 0},
                                                                  {FI_ATOMIC_WRITE, 8}}};
  std::array<std::uint32_t, steps.size()> old{};
  for (std::size_t step = 0; step < steps.size(); ++step) {
    ok(retried([&] {
      return fi_fetch_atomic(near, &steps.at(step).second, 1, nullptr, &old.at(step), nullptr,
                             to_far, 0, key, FI_UINT32, steps.at(step).first, nullptr);
    }));
  }
  ok(fi_cntr_wait(near.counter.get(), steps.size(), patience_ms));
  EXPECT_THAT(old, testing::ElementsAre(12, 10, 15, 6, 5, 5));

  const std::uint64_t expected = std::uint64_t{99} << 32U | 9;
  const std::uint64_t desired = 1;
  std::uint64_t before = 0;
  ok(fi_inject_atomic(near, &desired, 1, to_far, 0, key, FI_UINT64, FI_SUM));
  ok(fi_compare_atomic(near, &desired, 1, nullptr, &expected, nullptr, &before, nullptr, to_far, 0,
                       key, FI_UINT64, FI_CSWAP, nullptr));
  ok(fi_cntr_wait(near.counter.get(), steps.size() + 2, patience_ms));
  EXPECT_EQ(before, expected);
  EXPECT_TRUE(far.has_no_entry());
  EXPECT_THAT(words, testing::ElementsAre(1, 0));

  std::size_t count = 0;
  EXPECT_EQ(fi_atomicvalid(near, FI_DOUBLE, FI_SUM, &count), -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_atomic(near, &desired, 1, nullptr, to_far, 0, key, FI_DOUBLE, FI_SUM, nullptr),
            -FI_EOPNOTSUPP);
}

#ifdef RAILYARD_HAS_CUDA
TEST_P(Memory, MayBeAGpus) {
  const EndpointOptions options{.caps = FI_MSG | FI_RMA | FI_HMEM};
  const Endpoint sender(options);
  const Endpoint receiver(options);
  const fi_addr_t to = sender.insert(receiver.name());
  Node allocator = must(Node::start());
  for (const std::size_t size : {8U, 300'000U}) {
    const std::array regions{must(allocator.allocate_on("cuda:0", size)),
                             must(allocator.allocate_on("cuda:0", size)),
                             must(allocator.allocate_on("cuda:0", size))};
    const auto at = [&](std::size_t index) { return regions.at(index).bytes().data(); };
    must(copy_memory(regions[0].bytes(), as_bytes(pattern(size))));
    ok(fi_recv(receiver, at(1), size, nullptr, FI_ADDR_UNSPEC, nullptr));
    ok(fi_send(sender, at(0), size, nullptr, to, nullptr));
    receiver.done();
    sender.done();
    const auto exposed = receiver.expose(at(1), size);
    ok(retried([&] {
      return fi_read(sender, at(2), size, nullptr, to, 0, fi_mr_key(exposed.get()), nullptr);
    }));
    sender.done();
    std::string got(size, '?');
    must(copy_memory(std::as_writable_bytes(std::span(got)), regions[2].bytes()));
    EXPECT_TRUE(got == pattern(size)) << size;
  }
}
#endif

}  // namespace
}  // namespace railyard::test
