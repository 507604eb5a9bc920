#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "memory/key.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

class RemoteAtomics : public Pair {
 protected:
  void start_with_words(const Overrides& both = {}) {
    start_and_connect(both);
    region = must(server->node.register_memory(std::as_writable_bytes(std::span(words))));
    key = region.key();
  }
  Result<std::uint64_t> apply(const Atomic& atomic) {
    return session.atomic_and_wait(atomic, after(patience));
  }
  /// Adds 1 to the first word, as soon as there is room, and keeps the old value.
  void add_one() {
    const auto keep = [this](const Result<std::uint64_t>& old) { olds.push_back(must(old)); };
    until([&] { return !session.atomic({AtomicOp::add, &key, 0, 1}, keep).try_again(); });
  }

  std::array<std::uint64_t, 4> words{};
  Region region;
  Key key;
  std::vector<std::uint64_t> olds;
};

TEST_P(RemoteAtomics, EachOperationGivesTheOldValueAndChangesOnlyItsWord) {
  using enum AtomicOp;
  struct Case {
    AtomicOp op;
    std::uint64_t operand;
    std::uint64_t expected;
    std::uint64_t after_8;
    std::uint64_t after_4;
  };
  constexpr std::uint64_t before = 0x1234'5678'ffff'00f0;
  constexpr std::uint64_t mask = 0xff00'0000'0001'0ff0;
  start_with_words();
  for (const Case& row :
       std::vector<Case>{{add, 0x1'0000, 0, 0x1234'5679'0000'00f0, 0x1234'5678'0000'00f0},
                         {add, ~std::uint64_t{0}, 0, before - 1, before - 1},
                         {swap, mask, 0, mask, 0x1234'5678'0001'0ff0},
                         {compare_swap, mask, before, mask, 0x1234'5678'0001'0ff0},
                         {compare_swap, mask, 0xffff'00f0, before, 0x1234'5678'0001'0ff0},
                         {compare_swap, mask, before + 1, before, before},
                         {bit_and, mask, 0, 0x1200'0000'0001'00f0, 0x1234'5678'0001'00f0},
                         {bit_or, mask, 0, 0xff34'5678'ffff'0ff0, 0x1234'5678'ffff'0ff0},
                         {bit_xor, mask, 0, 0xed34'5678'fffe'0f00, 0x1234'5678'fffe'0f00}}) {
    SCOPED_TRACE(static_cast<int>(row.op));
    words = {1, before, before, 2};
    EXPECT_EQ(must(apply({row.op, &key, 8, row.operand, row.expected, 8})), before);
    EXPECT_EQ(must(apply({row.op, &key, 16, row.operand, row.expected, 4})), 0xffff'00f0);
    EXPECT_EQ(words, (std::array<std::uint64_t, 4>{1, row.after_8, row.after_4, 2}));
  }
}

TEST_P(RemoteAtomics, TakeEffectInOrderAndBeforeAFlush) {
  constexpr std::size_t count = 3000;
  start_with_words();
  for (std::size_t index = 0; index < count; ++index) {
    add_one();
    until([&] { return !session.atomic({AtomicOp::add, &key, 8, 2}).try_again(); });
  }
  must(session.flush_and_wait(after(patience)));
  std::vector<std::uint64_t> expected(count);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(olds, expected);
  EXPECT_EQ(words[1], 2 * count);
}

TEST_P(RemoteAtomics, AreAtomicAgainstTheOwnersThreads) {
  constexpr std::size_t count = 2000;
  start_with_words();
  std::uint64_t own = 0;
  {
    const std::jthread owner([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++own) {
        ++std::atomic_ref(words[0]);
      }
    });
    for (std::size_t index = 0; index < count; ++index) {
      add_one();
    }
    must(session.flush_and_wait(after(patience)));
  }
  EXPECT_EQ(words[0], own + count);
}

TEST_P(RemoteAtomics, HappenExactlyOnceWhileRailsDropFrames) {
  start_with_words();
  for (End* const end : {&*client, &*server}) {
    must(end->node.change_rails({.kind = RailChange::Kind::drop, .rails = "all", .share = 0.2}));
  }
  std::size_t count = 0;
  // Requests and answers must both have been lost.
  until([&] {
    if (olds.size() == count) {
      add_one();
      ++count;
    }
    return std::min(client->counters().fault_drops, server->counters().fault_drops) >= 8;
  });
  until([&] { return olds.size() == count; });
  EXPECT_EQ(words[0], count);
  EXPECT_EQ(olds.back(), count - 1);
}

TEST_P(RemoteAtomics, AreRefusedWithTheirCauseAndNoEffect) {
  constexpr AtomicOp add = AtomicOp::add;
  start_with_words();
  const auto expect_refusal = [&](const Atomic& atomic, Errc code, const char* text) {
    const Result<std::uint64_t> old = apply(atomic);
    ASSERT_THAT(old, FailsWith(code, text));
    EXPECT_EQ(old.error().outcome(), Outcome::not_delivered);
  };
  const auto altered = [](const Key& given, const auto& change) {
    KeyFields fields = fields_of(given);
    change(fields);
    return must(Key::decode(bytes_of(fields)));
  };
  expect_refusal({add, nullptr, 0, 1}, Errc::invalid_argument, "needs a key");
  expect_refusal({add, &key, 0, 1, 0, 2}, Errc::invalid_argument, "4 or 8");
  expect_refusal({add, &key, 4, 1}, Errc::invalid_argument, "not aligned");
  expect_refusal({add, &key, 2, 1, 0, 4}, Errc::invalid_argument, "not aligned");
  expect_refusal({add, &key, 32, 1}, Errc::out_of_range, "do not fit");
  const Key longer = altered(key, [](KeyFields& fields) { fields.size = 64; });
  expect_refusal({add, &longer, 32, 1}, Errc::out_of_range, "");
  const Key stale = altered(key, [](KeyFields& fields) { ++fields.incarnation; });
  expect_refusal({add, &stale, 0, 1}, Errc::stale_key, "");
  for (const Rights rights : {Rights::read, Rights::write}) {
    const Key weak = must(region.issue_key(0, 8, rights));
    const Key raised = altered(weak, [](KeyFields& fields) { fields.rights = Rights::read_write; });
    expect_refusal({add, &weak, 0, 1}, Errc::access_denied, "read_write");
    expect_refusal({add, &raised, 0, 1}, Errc::access_denied, "read_write");
  }
  must(region.revoke_and_wait(key));
  expect_refusal({add, &key, 0, 1}, Errc::bad_key, "");
  must(session.atomic({add, &key, 0, 1}));
  EXPECT_THAT(session.flush_and_wait(after(patience)), FailsWith(Errc::bad_key, "earlier"));
  EXPECT_EQ(words, decltype(words){});
}

TEST_P(RemoteAtomics, OneThatTimedOutHappensInItsPlaceAndOneHeldBackKeepsIt) {
  start_with_words();
  std::optional<Result<std::uint64_t>> late;
  must(session.atomic({AtomicOp::swap, &key, 0, 5}, [&](const auto& old) { late.emplace(old); },
                      {after(1ms)}));
  alone_until([&] { return late.has_value(); });
  ASSERT_THAT(*late, FailsWith(Errc::timed_out));
  EXPECT_EQ(late->error().outcome(), Outcome::unknown);

  bool may_go = false;
  must(session.atomic({AtomicOp::add, &key, 0, 10}, {}, {.precondition = [&] {
                        return may_go ? Status() : Error(Errc::try_again);
                      }}));
  add_one();
  must(session.call_and_wait(echo, {}, after(patience)));
  EXPECT_EQ(words[0], 5);
  may_go = true;
  until([&] { return !olds.empty(); });
  EXPECT_EQ(olds.front(), 15);
}

TEST_P(RemoteAtomics, EndWithTheirSession) {
  start_with_words();
  std::optional<Result<std::uint64_t>> ending;
  must(session.atomic({AtomicOp::add, &key, 0, 1}, [&](const auto& old) { ending.emplace(old); }));
  session.close(Clock::now());
  alone_until([&] { return ending.has_value(); });
  EXPECT_THAT(*ending, FailsWith(Errc::closed));
  EXPECT_THAT(session.atomic({AtomicOp::add, &key, 0, 1}), FailsWith(Errc::closed));
}

INSTANTIATE_TEST_SUITE_P(On, RemoteAtomics, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
