// The handshake's messages, and the list in which its callers wait.

#include "pmd/offer.hpp"

#include "slowpath/waiting_list.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

struct EvenTerms {
  [[nodiscard]] bool is_valid() const { return number % 2 == 0; }

  std::uint32_t number;
};

TEST(Offers, SurvivePadding) {
  Buffer message = pmd::encode_offer(EvenTerms{6}, as_bytes("abc"));
  EXPECT_EQ(pmd::offer_size(message), message.size());
  message.resize(180);
  const auto offer = must(pmd::decode_offer<EvenTerms>(message));
  EXPECT_EQ(offer.terms.number, 6U);
  EXPECT_EQ(as_text(offer.ticket), "abc");
}

TEST(Offers, BadOnesAreRefused) {
  const auto changed = [](std::size_t index, std::uint8_t value) {
    Buffer message = pmd::encode_offer(EvenTerms{6}, as_bytes("abc"));
    message.resize(180);
    message.at(index) = std::byte{value};
    return pmd::decode_offer<EvenTerms>(message).transform([](const auto&) {});
  };
  EXPECT_THAT(changed(0, 9), FailsWith(Errc::incompatible, "versions 2 and 9"));
  EXPECT_THAT(changed(0, 0), FailsWith(Errc::incompatible));
  // By its own size, whatever it has been padded to.
  for (const std::uint8_t size : std::to_array<std::uint8_t>({0, 3, 45, 178})) {
    EXPECT_THAT(changed(1, size), FailsWith(Errc::protocol, "malformed")) << int{size};
  }
  EXPECT_THAT(changed(1, 4), Succeeds());
  EXPECT_THAT(changed(1, 44), Succeeds());
  EXPECT_THAT(changed(3, 7), FailsWith(Errc::protocol));
  EXPECT_THAT(pmd::decode_ticket({}), FailsWith(Errc::protocol));
}

TEST(Refusals, FitTheirRoomAndAreMadeSafe) {
  const Error reason(Errc::auth_failed, "\x1b" + std::string(5000, 'x'));
  EXPECT_EQ(pmd::encode_refusal(reason).size(), pmd::max_offer_size);
  const Buffer message = pmd::encode_refusal(reason, 136);
  EXPECT_EQ(message.size(), 136U);
  const auto refused = pmd::decode_ticket(message);
  ASSERT_THAT(refused, FailsWith(Errc::auth_failed, std::string(131, 'x')));
  EXPECT_EQ(refused.error().detail().find('\x1b'), std::string_view::npos);
  EXPECT_THAT(pmd::decode_ticket(pmd::encode_refusal({Errc{200}, "new"})),
              FailsWith(Errc::protocol, "new"));
}

TEST(WaitingLists, DropTheOldestWhenFullAndTheRestInTime) {
  const auto loop = must(EventLoop::create());
  const Duration lifetime = 1ms;
  std::vector<std::string> dropped;
  WaitingList<int, std::string> list(*loop, lifetime, 2, [&](std::string& value, bool timed_out) {
    dropped.push_back(value + (timed_out ? " timed out" : " made room"));
  });
  list.add(3, "replaced");
  list.add(2, "first");
  list.add(3, "erased");
  list.add(1, "last");
  list.erase(3);
  EXPECT_EQ(list.find(2), nullptr);
  EXPECT_EQ(*list.find(1), "last");
  while (list.find(1) != nullptr) {
    loop->run_once(1s);
  }
  EXPECT_THAT(dropped, ElementsAre("first made room", "last timed out"));
}

}  // namespace
}  // namespace railyard::test
