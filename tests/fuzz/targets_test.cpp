// Each fuzz target as a property, so that every check runs it: its samples, with seeded damage.

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "fuzz/target.hpp"

namespace railyard::test::fuzz {
namespace {

class Parsers : public testing::TestWithParam<const Target*> {};

TEST_P(Parsers, KeepTheirPromisesOnGoodInput) {
  for (const Buffer& sample : GetParam()->samples()) {
    EXPECT_NO_THROW(GetParam()->run(sample)) << testing::PrintToString(as_text(sample));
  }
}

TEST_P(Parsers, KeepTheirPromisesOnDamagedInput) {
  const std::vector<Buffer> samples = GetParam()->samples();
  EXPECT_TRUE(rc::check([&] {
    // At full size from the first case on, or the early ones would touch only the first bytes.
    const auto below = [](std::size_t end) {
      return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<std::size_t>(0, end));
    };
    Buffer input = samples[below(samples.size())];
    for (std::size_t edits = 1 + below(4); edits > 0 && !input.empty(); --edits) {
      const auto place = input.begin() + static_cast<std::ptrdiff_t>(below(input.size()));
      const auto value = static_cast<std::byte>(below(256));
      if (const std::size_t edit = below(8); edit < 6) {
        *place = value;
      } else if (edit == 6) {
        input.insert(place, value);
      } else {
        input = Buffer(input.begin(), place);
      }
    }
    GetParam()->run(input);
  }));
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Parsers, testing::ValuesIn(targets),
                         [](const auto& target) { return std::string(target.param->name); });

}  // namespace
}  // namespace railyard::test::fuzz
