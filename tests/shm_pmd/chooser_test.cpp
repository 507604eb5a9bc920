#include "shm_pmd/chooser.hpp"

#include <gtest/gtest.h>

namespace railyard::shm {
namespace {

enum class Method : bool { first, second };
using MethodChooser = Chooser<Method>;

/// Makes `uses` uses at these costs, and says how many were of the second method.
unsigned use(MethodChooser& chooser, unsigned uses, std::uint64_t first, std::uint64_t second) {
  unsigned seconds = 0;
  for (; uses > 0; --uses) {
    const Method method = chooser.due().value_or(chooser.current());
    seconds += method == Method::second ? 1 : 0;
    if (chooser.due()) {
      chooser.record(method == Method::second ? second : first);
    } else {
      chooser.count(1);
    }
  }
  return seconds;
}

TEST(Chooser, FindsTheCheaperMethodInAFewUses) {
  MethodChooser chooser;
  EXPECT_EQ(chooser.current(), Method::first);
  use(chooser, 6, 200, 100);
  EXPECT_EQ(chooser.current(), Method::second);
}

TEST(Chooser, RarelyTriesTheDearerMethod) {
  MethodChooser chooser;
  const unsigned trials = use(chooser, 100'000, 100, 200);
  EXPECT_GT(trials, 100U);
  EXPECT_LT(trials, 250U);
}

TEST(Chooser, FollowsEachChangeWithinAnInterval) {
  constexpr unsigned bound = MethodChooser::longest_interval + 2 * MethodChooser::wins_needed + 2;
  MethodChooser chooser;
  for (unsigned settled = 5000; settled < 5600; settled += 7) {
    use(chooser, settled, 100, 200);
    ASSERT_EQ(chooser.current(), Method::first);
    use(chooser, bound, 200, 100);
    ASSERT_EQ(chooser.current(), Method::second);
  }
}

TEST(Chooser, KeepsItsMethodAgainstASlightlyCheaperOne) {
  MethodChooser chooser;
  use(chooser, 10'000, 100, 95);
  EXPECT_EQ(chooser.current(), Method::first);
}

TEST(Chooser, InterruptedUsesChangeNothing) {
  MethodChooser chooser;
  for (int round = 0; round < 10; ++round) {
    chooser.count(SIZE_MAX);
    use(chooser, 2, UINT64_MAX, 200);
    use(chooser, 2, 100, 200);
    EXPECT_EQ(chooser.current(), Method::first);
  }
}

TEST(Chooser, SizesShareAChooserOnlyWithinAPowerOfTwo) {
  ChoosersBySize<Method, 1024, 4096> choosers;
  EXPECT_EQ(&choosers[0], &choosers[2047]);
  EXPECT_NE(&choosers[2047], &choosers[2048]);
  EXPECT_NE(&choosers[4095], &choosers[4096]);
  EXPECT_EQ(&choosers[4096], &choosers[SIZE_MAX]);
}

}  // namespace
}  // namespace railyard::shm
