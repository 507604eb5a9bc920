#include <gtest/gtest.h>

#include <railyard/result.hpp>

#include "base/access.hpp"

namespace railyard::test {
namespace {

static_assert(!std::is_copy_constructible_v<Result<std::unique_ptr<int>>>);
static_assert(!std::is_copy_assignable_v<Result<std::unique_ptr<int>>>);
static_assert(std::is_nothrow_move_assignable_v<Result<std::unique_ptr<int>>>);
static_assert(!std::is_convertible_v<Result<int>, Status>);
static_assert(!std::is_default_constructible_v<Error>);

TEST(Error, KeepsItsDetailThroughCopiesWithOtherOutcomes) {
  Error copy = Errc::closed;
  {
    const Error first(Errc::application, "no such key", 404);
    copy = first.with(Outcome::delivered).with(Outcome::unknown);
    EXPECT_EQ(first.outcome(), Outcome::none);
  }
  EXPECT_EQ(copy.code(), Errc::application);
  EXPECT_EQ(copy.application_code(), 404U);
  EXPECT_EQ(copy.message(), "no such key (outcome unknown)");
}

TEST(Error, WithNoDetailGivesItsCodesText) {
  const Error plain(Errc::timed_out, Outcome::not_delivered);
  EXPECT_EQ(plain.message(), "the deadline passed (not delivered)");
  EXPECT_EQ(plain.application_code(), 0U);
  EXPECT_EQ(Error(Errc::timed_out, "").detail(), plain.detail());
}

TEST(Result, IsExactlyOneOfThreeThings) {
  const auto kinds = [](const Status& status) {
    return std::array{status.has_value(), status.try_again(), status.failed()};
  };
  EXPECT_EQ(kinds({}), (std::array{true, false, false}));
  EXPECT_EQ(kinds(Error(Errc::try_again)), (std::array{false, true, false}));
  EXPECT_EQ(kinds(Error(Errc::try_again, "later")), (std::array{false, true, false}));
  EXPECT_EQ(kinds(Error(Errc::closed)), (std::array{false, false, true}));
}

TEST(Result, OwnsItsValueThroughEveryAssignment) {
  const auto value = std::make_shared<int>(7);
  {
    Result<std::shared_ptr<int>> one = value;
    Result<std::shared_ptr<int>> other = Error(Errc::closed, "gone");
    one.swap(other);
    EXPECT_EQ(one.error().detail(), "gone");
    EXPECT_EQ(value.use_count(), 2);
    one = other;
    one = other;
    EXPECT_EQ(value.use_count(), 3);
    other = Error(Errc::closed);
    EXPECT_EQ(value.use_count(), 2);
    const Result<std::shared_ptr<const int>> converted = std::move(one);
    EXPECT_TRUE(converted == value);
    EXPECT_EQ(value.use_count(), 2);
  }
  EXPECT_EQ(value.use_count(), 1);
}

TEST(Result, ThrowsItsErrorForAMissingValue) {
  const Result<int> missing = Error(Errc::closed, "gone");
  EXPECT_EQ(missing.value_or(3), 3);
  EXPECT_EQ(Result<int>(4).value(), 4);
  EXPECT_EQ(Status().error_or(Errc::closed).code(), Errc::closed);
  EXPECT_THROW(Status(Errc::closed).value(), BadResultAccess);
  try {
    ADD_FAILURE() << missing.value();
  } catch (const BadResultAccess& thrown) {
    EXPECT_STREQ(thrown.what(), "gone");
    EXPECT_EQ(thrown.error().code(), Errc::closed);
  }
}

TEST(Result, ChainsAsTheStandardsDoes) {
  const auto boxed = [](int number) { return std::make_unique<int>(number); };
  const auto halved = [](std::unique_ptr<int> number) -> Result<int> {
    return *number % 2 == 0 ? Result<int>(*number / 2) : Error(Errc::out_of_range);
  };
  EXPECT_TRUE(Result<int>(8).transform(boxed).and_then(halved) == 4);
  const Result<int> odd = Status().transform([] { return 7; }).transform(boxed).and_then(halved);
  const Status skipped = odd.transform([](int) { ADD_FAILURE(); });
  EXPECT_EQ(skipped.error().code(), Errc::out_of_range);
  EXPECT_TRUE(odd.or_else([](const Error&) { return Result<int>(0); }) == 0);
  const auto unsure = [](const Error& error) { return error.with(Outcome::unknown); };
  EXPECT_EQ(odd.transform_error(unsure).error().outcome(), Outcome::unknown);
}

TEST(Reference, KeepsItsObjectUntilTheLastCopyGoes) {
  const auto object = std::make_shared<int>();
  detail::Extension<1> copy;
  {
    const detail::Extension<1> first{.storage = Access::share<detail::Reference>(object)};
    copy = first;
  }
  EXPECT_EQ(object.use_count(), 2);
  copy = {};
  EXPECT_EQ(object.use_count(), 1);
}

}  // namespace
}  // namespace railyard::test
