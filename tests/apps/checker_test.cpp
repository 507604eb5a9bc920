// The instruments of railyard-perf: the payload checker, the histogram and the buffer layout.

#include "perf/checker.hpp"

#include <numeric>
#include <set>
#include <vector>

#include "base/codec.hpp"
#include "perf/histogram.hpp"
#include "perf/plan.hpp"
#include "support/expect.hpp"

namespace railyard::perf {
namespace {

Buffer message(std::uint64_t number, std::size_t page_size, std::size_t pages = 1) {
  Buffer bytes(page_size * pages);
  for (std::size_t page = 0; page < pages; ++page) {
    fill_page(std::span(bytes).subspan(page * page_size, page_size), number, page);
  }
  return bytes;
}

Faults judge(const std::vector<std::uint64_t>& arrivals, std::uint64_t sent, std::size_t size) {
  Checker checker(true);
  for (const std::uint64_t number : arrivals) {
    checker.check_message(message(number, size), size, 1);
  }
  return checker.faults(sent);
}

class CheckerOfSize : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(Sizes, CheckerOfSize, testing::Values(1, 3, 8, 9, 16, 1001));

TEST_P(CheckerOfSize, PassesAStreamLongerThanItsWindow) {
  std::vector<std::uint64_t> numbers(70'000);
  std::iota(numbers.begin(), numbers.end(), 1);
  EXPECT_EQ(judge(numbers, numbers.size(), GetParam()), Faults());
}

TEST_P(CheckerOfSize, FindsLoss) {
  EXPECT_EQ(judge({1, 4, 5}, 5, GetParam()), Faults{.lost = 2});
  EXPECT_EQ(judge({1, 2}, 3, GetParam()), Faults{.lost = 1});
}

TEST_P(CheckerOfSize, FindsDuplication) {
  EXPECT_EQ(judge({1, 2, 2, 3, 1}, 3, GetParam()), Faults{.duplicated = 2});
}

TEST_P(CheckerOfSize, FindsADuplicateThatHidesALoss) {
  EXPECT_EQ(judge({1, 1, 3}, 3, GetParam()), (Faults{.lost = 1, .duplicated = 1}));
}

TEST_P(CheckerOfSize, FindsReordering) {
  EXPECT_EQ(judge({1, 3, 2, 4}, 4, GetParam()), Faults{.reordered = 1});
}

TEST_P(CheckerOfSize, NoticesEveryFlippedBit) {
  const std::size_t size = GetParam();
  for (std::size_t bit = 0; bit < 8 * size; ++bit) {
    Buffer damaged = message(2, size);
    damaged[bit / 8] ^= std::byte{1} << (bit % 8);
    Checker checker(true);
    for (const Buffer& payload : {message(1, size), damaged, message(3, size)}) {
      checker.check_message(payload, size, 1);
    }
    // A short payload is little but its number, so damage can look like another fault.
    if (size >= 16) {
      ASSERT_EQ(checker.faults(3), Faults{.corrupt = 1}) << "bit " << bit;
    } else {
      ASSERT_NE(checker.faults(3), Faults()) << "bit " << bit;
    }
  }
}

TEST(Checker, CountsEmptyMessages) {
  EXPECT_EQ(judge({1, 2}, 2, 0), Faults());
  EXPECT_EQ(judge({1, 2}, 3, 0), Faults{.lost = 1});
  EXPECT_EQ(judge({1, 2, 2}, 2, 0), Faults{.duplicated = 1});
}

TEST(Checker, FindsAWrongLengthSwappedPagesAndZeros) {
  Buffer swapped = message(2, 32, 3);
  std::swap_ranges(swapped.begin() + 32, swapped.begin() + 64, swapped.begin() + 64);
  Checker checker(true);
  for (const Buffer& payload : {message(1, 32, 2), swapped, Buffer(96), message(4, 32, 3)}) {
    checker.check_message(payload, 32, 3);
  }
  EXPECT_EQ(checker.faults(4), Faults{.corrupt = 3});
}

TEST(Checker, AllowsTransfersAnyOrder) {
  Checker checker(false);
  for (const std::uint64_t number : {2U, 1U, 3U, 3U}) {
    checker.record(number, true);
  }
  EXPECT_EQ(checker.faults(3), Faults{.duplicated = 1});
}

TEST(Histogram, GivesQuantilesWithinOnePercent) {
  Histogram histogram;
  for (std::uint64_t value = 1; value <= 100'000; ++value) {
    histogram.record(value);
  }
  EXPECT_DOUBLE_EQ(histogram.mean(), 50'000.5);
  EXPECT_EQ(histogram.quantile(0.001), 100);
  EXPECT_THAT(histogram.quantile(0.5), testing::AllOf(testing::Ge(50'000), testing::Le(50'500)));
  EXPECT_THAT(histogram.quantile(0.9), testing::AllOf(testing::Ge(90'000), testing::Le(90'900)));
  EXPECT_EQ(histogram.quantile(1), 100'000);
  histogram.record(UINT64_MAX);
  EXPECT_EQ(histogram.quantile(1), UINT64_MAX);
}

TEST(Plan, ScattersPagesOverTheirSlot) {
  for (const std::uint32_t pages : {2U, 3U, 7U, 64U}) {
    const Plan plan{.test = perf::Test::pages, .op = Op::put, .size = 100, .pages = pages};
    for (const auto offset_of : {&Plan::local_offset, &Plan::remote_offset}) {
      std::set<std::size_t> offsets;
      for (std::size_t page = 0; page < pages; ++page) {
        const std::size_t offset = (plan.*offset_of)(0, page);
        offsets.insert(offset);
        EXPECT_TRUE(page == 0 || offset != (plan.*offset_of)(0, page - 1) + plan.size);
      }
      EXPECT_EQ(offsets.size(), pages);
      EXPECT_EQ(*offsets.rbegin() + plan.size, plan.bytes());
    }
  }
}

}  // namespace
}  // namespace railyard::perf
