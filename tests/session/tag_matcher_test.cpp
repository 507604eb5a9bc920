#include "messages/tag_matcher.hpp"

#include <algorithm>
#include <deque>
#include <list>
#include <random>

#include <gtest/gtest.h>

namespace railyard::test {
namespace {

using Filter = TagMatcher::Filter;

/// Runs the matcher beside two plain lists that are searched from the front.
class Checked {
 public:
  /// Posts a receive, or if `takes` lets it take the message that it finds.
  void receive(const Filter& filter, bool takes) {
    const auto expected = std::ranges::find_if(
        messages_, [&](const auto& one) { return fits(filter, one.tag, one.source); });
    ASSERT_EQ(matcher_.find(filter), expected != messages_.end() ? &*expected : nullptr);
    if (takes && expected != messages_.end()) {
      matcher_.remove(*expected);
      messages_.erase(expected);
    } else if (takes) {
      receives_.emplace_back().filter = filter;
      matcher_.add(receives_.back());
    }
  }

  void arrive(std::uint64_t tag, const void* source) {
    const auto expected = std::ranges::find_if(
        receives_, [&](const auto& one) { return fits(one.filter, tag, source); });
    ASSERT_EQ(matcher_.find(tag, source), expected != receives_.end() ? &*expected : nullptr);
    if (expected != receives_.end()) {
      matcher_.remove(*expected);
      receives_.erase(expected);
    } else {
      TagMatcher::Unexpected& message = messages_.emplace_back();
      message.tag = tag;
      message.source = source;
      matcher_.add(message);
    }
  }

  /// Takes one of each out of the middle, as a cancel and a withdrawal do.
  void remove_any(std::size_t draw) {
    const auto remove_from = [&](auto& list) {
      if (!list.empty()) {
        const auto one = std::next(list.begin(), static_cast<std::ptrdiff_t>(draw % list.size()));
        matcher_.remove(*one);
        list.erase(one);
      }
    };
    remove_from(receives_);
    remove_from(messages_);
  }

  [[nodiscard]] std::size_t receives() const { return receives_.size(); }
  [[nodiscard]] std::size_t messages() const { return messages_.size(); }

 private:
  static bool fits(const Filter& filter, std::uint64_t tag, const void* source) {
    return (tag & filter.mask) == (filter.tag & filter.mask) &&
           (filter.source == nullptr || filter.source == source);
  }

  TagMatcher matcher_;
  std::list<TagMatcher::Posted> receives_;
  std::list<TagMatcher::Unexpected> messages_;
};

TEST(TagMatcher, AgreesWithASearchFromTheFront) {
  constexpr std::array<char, 3> sources{};
  // With and without a source, these are more shapes than there are indexes.
  constexpr std::array<std::uint64_t, 7> masks = {~0ULL, 0, 3, ~3ULL, 0xf0, 1ULL << 63U, 0xff};
  std::size_t most_receives = 0;
  std::size_t most_messages = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const std::uint64_t tag_bits = (std::uint64_t{4} << (seed % 8)) - 1 + (1ULL << 63U);
    const std::size_t masks_in_use = 1 + seed % masks.size();
    Checked checked;
    std::uint64_t arrival_percent = 50;
    for (unsigned step = 0; step < 2000 && !HasFatalFailure(); ++step) {
      // In spells, so that each queue grows long and runs empty.
      arrival_percent = step % 250 == 0 ? random() % 101 : arrival_percent;
      const void* const source = &sources.at(random() % sources.size());
      if (random() % 20 == 0) {
        checked.remove_any(random());
      } else if (random() % 100 < arrival_percent) {
        checked.arrive(random() & tag_bits, source);
      } else {
        checked.receive({random() & tag_bits, masks.at(random() % masks_in_use),
                         random() % 2 == 0 ? source : nullptr},
                        random() % 8 != 0);
      }
      most_receives = std::max(most_receives, checked.receives());
      most_messages = std::max(most_messages, checked.messages());
    }
  }
  EXPECT_GT(most_receives, 256) << "the tables never had to grow";
  EXPECT_GT(most_messages, 256) << "the indexes never had to grow";
}

// From the back, a search would take 5,000,000,000 steps. tests/bench/tags.cpp has the times.
TEST(TagMatcher, FindsEachOfAHundredThousandFromTheBack) {
  constexpr std::uint64_t count = 100'000;
  constexpr char source = 0;
  std::deque<TagMatcher::Posted> receives(count);
  std::deque<TagMatcher::Unexpected> messages(count);
  TagMatcher matcher;
  for (std::uint64_t index = 0; index < count; ++index) {
    receives[index].filter = {index << 40U, ~0ULL, index % 2 == 0 ? &source : nullptr};
    matcher.add(receives[index]);
    messages[index].tag = index;
    messages[index].source = &source;
    matcher.add(messages[index]);
  }
  for (std::uint64_t index = count; index-- != 0;) {
    ASSERT_EQ(matcher.find(index << 40U, &source), &receives[index]);
    matcher.remove(receives[index]);
    ASSERT_EQ(matcher.find({index, ~0ULL, index % 2 == 0 ? &source : nullptr}), &messages[index]);
    matcher.remove(messages[index]);
  }
}

}  // namespace
}  // namespace railyard::test
