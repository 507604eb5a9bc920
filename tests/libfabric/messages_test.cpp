#include <algorithm>
#include <array>
#include <filesystem>
#include <numeric>

#include "endpoint.hpp"

namespace railyard::test {
namespace {

using Messages = Pair;
ON_EACH_NET(Messages);

constexpr fi_addr_t anyone = FI_ADDR_UNSPEC;

ssize_t receive_with(std::uint64_t flags, fid_ep* endpoint, std::uint64_t tag, void* context,
                     iovec buffer = {}) {
  const fi_msg_tagged message{&buffer, nullptr, 1, anyone, tag, 0, context, 0};
  return fi_trecvmsg(endpoint, &message, flags);
}

TEST_P(Messages, ArriveWholeWhetherOrNotTheyAreExpected) {
  for (const std::size_t size : {0U, 1U, 8192U, 8193U, 32768U, 65537U, (1U << 20U) + 3}) {
    for (const bool is_expected : {true, false}) {
      std::string sent = pattern(size);
      std::string got(size, '?');
      const auto receive = [&] {
        ok(fi_trecv(far, got.data(), size, nullptr, to_near, 7, 0, &got));
      };
      const auto send = [&] {
        ok(fi_tsenddata(near, sent.data(), size, nullptr, 0xfedc'ba98, to_far, 7, &sent));
      };
      is_expected ? (receive(), send()) : (send(), receive());
      const Entry entry = far.done();
      EXPECT_EQ(entry.op_context, &got);
      EXPECT_EQ(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
      EXPECT_EQ(std::tuple(entry.len, entry.tag, entry.data), std::tuple(size, 7, 0xfedc'ba98));
      EXPECT_TRUE(got == sent) << size;
      EXPECT_EQ(near.done().op_context, &sent);
    }
  }
  EXPECT_EQ(fi_cntr_read(near.counter.get()), 14);
}

TEST_P(Messages, MatchByKindTagAndSource) {
  const fi_addr_t to_self = far.insert(far.name());
  std::array<char, 4> got{};
  ok(fi_trecv(far, got.data(), 1, nullptr, to_self, 0, ~std::uint64_t{0}, nullptr));
  ok(fi_trecv(far, &got[1], 1, nullptr, to_near, 0x20, 0x0f, nullptr));
  ok(fi_trecv(far, &got[2], 1, nullptr, anyone, 0, ~std::uint64_t{0}, nullptr));
  ok(fi_recv(far, &got[3], 1, nullptr, anyone, nullptr));
  ok(fi_inject(near, "d", 1, to_far));
  ok(fi_tinject(near, "c", 1, to_far, 0x13));
  ok(fi_tinject(near, "b", 1, to_far, 0x23));
  EXPECT_EQ(far.done().flags, FI_MSG | FI_RECV);
  EXPECT_EQ(far.done().tag, 0x13);
  EXPECT_EQ(far.done().tag, 0x23);
  ok(fi_tinject(far, "a", 1, to_self, 0));
  far.done();
  EXPECT_THAT(got, testing::ElementsAre('a', 'b', 'c', 'd'));
  EXPECT_TRUE(near.has_no_entry());
}

TEST_P(Messages, ThatBreakALimitAreRefused) {
  const std::string payload = pattern(near.info->tx_attr->inject_size + 1);
  EXPECT_EQ(fi_inject(near, payload.data(), payload.size(), to_far), -FI_EMSGSIZE);
  EXPECT_EQ(fi_tinject(near, "", 0, to_far, std::uint64_t{1} << 63U), -FI_EINVAL);
  const std::array<iovec, 2> parts{};
  EXPECT_EQ(fi_sendv(near, parts.data(), nullptr, parts.size(), to_far, nullptr), -FI_EINVAL);
}

TEST_P(Messages, AreCutToTheirBuffer) {
  for (const std::size_t size : {100U, 100'000U}) {
    const std::string sent = pattern(size);
    std::string got(11, '?');
    ok(fi_recv(far, got.data(), 10, nullptr, anyone, nullptr));
    ok(fi_send(near, sent.data(), size, nullptr, to_far, nullptr));
    const Entry entry = far.next();
    EXPECT_EQ(std::tuple(entry.err, entry.len, entry.olen), std::tuple(FI_ETRUNC, 10, size - 10));
    EXPECT_EQ(got, sent.substr(0, 10) + '?');
    near.done();
  }
}

TEST_P(Messages, CanBePeekedAtClaimedAndDiscarded) {
  fi_context claim{};
  ok(receive_with(FI_PEEK, far, 1, &claim));
  const Entry none = far.next();
  EXPECT_EQ(std::tuple(none.err, none.err_data), std::tuple(FI_ENOMSG, nullptr));
  const std::string sent = pattern(50'000);
  ok(fi_tsend(near, sent.data(), sent.size(), nullptr, to_far, 1, nullptr));
  ok(fi_tinject(near, "unwanted", 8, to_far, 1));
  ok(fi_tinject(near, "", 0, to_far, 2));
  ok(receive_with(0, far, 2, nullptr));
  far.done();

  for (const std::uint64_t flags : {FI_PEEK, FI_PEEK | FI_CLAIM}) {
    ok(receive_with(flags, far, 1, &claim));
    EXPECT_EQ(far.done().len, sent.size());
  }
  ok(receive_with(FI_PEEK | FI_DISCARD, far, 1, nullptr));
  EXPECT_EQ(far.done().len, 8);
  ok(receive_with(FI_PEEK, far, 1, nullptr));
  EXPECT_EQ(far.next().err, FI_ENOMSG);

  std::string got(sent.size(), '?');
  ok(receive_with(FI_CLAIM, far, 1, &claim, {got.data(), got.size()}));
  EXPECT_EQ(far.done().op_context, &claim);
  EXPECT_TRUE(got == sent);
  near.done();
  EXPECT_EQ(receive_with(FI_CLAIM, far, 1, &claim), -FI_EINVAL);
}

TEST_P(Messages, PassACancelledReceive) {
  std::array<char, 2> got{'?', '?'};
  for (char& place : got) {
    ok(fi_trecv(far, &place, 1, nullptr, anyone, 1, 0, &place));
  }
  ok(fi_cancel(&far.ep->fid, got.data()));
  const Entry entry = far.next();
  EXPECT_EQ(std::tuple(entry.err, entry.op_context), std::tuple(FI_ECANCELED, got.data()));
  ok(fi_tinject(near, "a", 1, to_far, 1));
  far.done();
  EXPECT_THAT(got, testing::ElementsAre('?', 'a'));
}

TEST_P(Messages, FillMultiReceiveBuffersInTurn) {
  constexpr std::size_t least = 4;
  ok(fi_setopt(&far.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
  std::array<std::string, 2> buffers{"..........", ".........."};
  for (std::string& buffer : buffers) {
    const iovec part{buffer.data(), buffer.size()};
    const fi_msg message{&part, nullptr, 1, anyone, &buffer, 0};
    ok(fi_recvmsg(far, &message, FI_MULTI_RECV));
  }
  for (const char* const text : {"aaa", "bbb", "ccc", "ddd"}) {
    ok(fi_inject(near, text, 3, to_far));
  }
  for (std::size_t index = 0; index < 4; ++index) {
    const Entry entry = far.done();
    EXPECT_EQ(entry.buf, &buffers.at(index / 3)[index % 3 * 3]);
    EXPECT_EQ((entry.flags & FI_MULTI_RECV) != 0, index == 2);
  }
  EXPECT_THAT(buffers, testing::ElementsAre("aaabbbccc.", "ddd......."));
}

TEST_P(Messages, CompleteSelectively) {
  const Endpoint quiet({.queue_flags = FI_SELECTIVE_COMPLETION});
  const fi_addr_t to = quiet.insert(far.name());
  int context = 0;
  ok(fi_send(quiet, "", 0, nullptr, to, nullptr));
  const fi_msg message{nullptr, nullptr, 0, to, &context, 0};
  ok(fi_sendmsg(quiet, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
  EXPECT_EQ(quiet.done().op_context, &context);
  EXPECT_EQ(fi_cntr_read(quiet.counter.get()), 2);
}

TEST_P(Messages, CanCompleteOnlyOnceTheyAreMatched) {
  const fi_msg_tagged message{nullptr, nullptr, 0, to_far, 1, 0, nullptr, 0};
  ok(fi_tsendmsg(near, &message, FI_MATCH_COMPLETE));
  ok(fi_tinject(near, "", 0, to_far, 2));
  ok(receive_with(0, far, 2, nullptr));
  far.done();
  EXPECT_TRUE(near.has_no_entry());
  ok(receive_with(0, far, 1, nullptr));
  near.done();
}

TEST(MessagesOverTcp, OfUpTo32KiBCompleteOnceTheyAreCopied) {
  const Variable net("RAILYARD_NET", "tcp0(lo)");
  const Endpoint near;
  const Endpoint far;
  const fi_addr_t to_far = near.insert(far.name());
  std::string sent = pattern(32768);
  std::string got(sent.size(), '?');
  // The first send opens the session, which tells the provider that it is on TCP.
  ok(receive_with(0, far, 1, nullptr, {got.data(), got.size()}));
  ok(fi_tsend(near, sent.data(), sent.size(), nullptr, to_far, 1, nullptr));
  near.done();
  far.done();

  // A send that waited for its acknowledgement would complete after the empty one.
  ok(fi_tsend(near, sent.data(), sent.size(), nullptr, to_far, 2, &sent));
  ok(fi_tsend(near, "", 0, nullptr, to_far, 3, nullptr));
  EXPECT_EQ(near.done().op_context, &sent);
  std::ranges::fill(sent, '!');
  std::ranges::fill(got, '?');
  ok(receive_with(0, far, 2, nullptr, {got.data(), got.size()}));
  far.done();
  EXPECT_TRUE(got == pattern(got.size()));
}

TEST_P(Messages, AreNotCopiedPastWhatASlowReceiverTakes) {
  constexpr std::size_t count = 300;
  for (const char* const largest : {"1G", "8K"}) {
    const Variable limit("RAILYARD_MAX_MESSAGE_SIZE", largest);
    const Variable budget("RAILYARD_RECEIVE_BUDGET", "1M");
    const Endpoint slow;
    const fi_addr_t to_slow = near.insert(slow.name());
    const std::string sent = pattern(30'000);
    std::string got(sent.size(), '?');
    const auto round_trip = [&] {
      ok(fi_tinject(near, "", 0, to_slow, 2));
      ok(receive_with(0, slow, 2, nullptr));
      slow.done();
    };
    const std::uint64_t before = fi_cntr_read(near.counter.get());
    for (std::size_t index = 0; index < count; ++index) {
      round_trip();
      ok(fi_tsend(near, sent.data(), sent.size(), nullptr, to_slow, 1, nullptr));
    }
    EXPECT_LT(fi_cntr_read(near.counter.get()) - before, count + count / 2);
    for (std::size_t index = 0; index < count; ++index) {
      ok(receive_with(0, slow, 1, nullptr, {got.data(), got.size()}));
      slow.done();
      near.done();
    }
    EXPECT_TRUE(got == sent);
  }
}

TEST_P(Messages, KeepTheirOrderWhenBothSidesDialAtOnce) {
  constexpr int count = 3000;
  const auto exchange = [](const Endpoint& self, fi_addr_t other) {
    for (int number = 0; number < count; ++number) {
      ok(retried([&] { return fi_inject(self, &number, sizeof number, other); }));
    }
    for (int number = 0, got = -1; number < count; ++number) {
      ok(fi_recv(self, &got, sizeof got, nullptr, other, nullptr));
      self.done();
      ASSERT_EQ(got, number);
    }
  };
  const std::jthread other([&] { exchange(far, to_near); });
  exchange(near, to_far);
}

TEST_P(Messages, EndUpOnOneSessionWhenBothSidesDialAtOnce) {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto receive = [](const Endpoint& self, std::uint64_t tag, const std::string& expected) {
    std::string got(expected.size(), '?');
    ok(fi_trecv(self, got.data(), got.size(), nullptr, anyone, tag, 0, nullptr));
    self.done();
    EXPECT_TRUE(got == expected);
  };
  const Endpoint one;
  const Endpoint other;
  const auto at_first = descriptors();
  ok(fi_tinject(one, "a", 1, one.insert(other.name()), 1));
  receive(other, 1, "a");
  const auto for_a_session = descriptors() - at_first;

  // An offer on the session that is given up must wait for its receive.
  const std::string offered = pattern(1U << 20U);
  for (const auto& [self, to] : {std::pair(&near, to_far), std::pair(&far, to_near)}) {
    ok(fi_tsend(*self, offered.data(), offered.size(), nullptr, to, 2, nullptr));
  }
  for (int round = 0; round < 10; ++round) {
    ok(fi_tinject(near, "b", 1, to_far, 1));
    receive(far, 1, "b");
    ok(fi_tinject(far, "c", 1, to_near, 1));
    receive(near, 1, "c");
  }
  for (const auto& [self, sender] : {std::pair(&near, &far), std::pair(&far, &near)}) {
    receive(*self, 2, offered);
    sender->done();
  }
  constexpr int for_a_second_discovery = 2;
  const auto expected = at_first + 2 * for_a_session + for_a_second_discovery;
  ok(retried([&] { return descriptors() <= expected ? 0 : -FI_EAGAIN; }));
}

TEST_P(Messages, ComeFromManyThreadsAtOnce) {
  constexpr std::size_t threads = 3;
  constexpr int count = 300;
  std::array<std::array<int, count>, threads> got{};
  std::array<std::jthread, threads> running;
  for (std::size_t tag = 0; tag < threads; ++tag) {
    running.at(tag) = std::jthread([&, tag] {
      for (int number = 0; int& place : got.at(tag)) {
        ok(fi_trecv(far, &place, sizeof place, nullptr, anyone, tag, 0, nullptr));
        ok(retried([&] { return fi_tinject(near, &number, sizeof number, to_far, tag); }));
        far.done();
        ++number;
      }
    });
  }
  running = {};
  std::array<int, count> expected{};
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_THAT(got, testing::Each(expected));
}

TEST_P(Messages, ThatHaveCompletedOutliveTheirSender) {
  constexpr int count = 2000;
  for (int number = 0; number < count; ++number) {
    ok(retried([&] { return fi_inject(near, &number, sizeof number, to_far); }));
  }
  near.ep.reset();
  for (int number = 0, got = -1; number < count; ++number) {
    ok(fi_recv(far, &got, sizeof got, nullptr, to_near, nullptr));
    far.done();
    ASSERT_EQ(got, number);
  }
}

}  // namespace
}  // namespace railyard::test
