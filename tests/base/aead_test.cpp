#include "base/aead.hpp"

#include <openssl/err.h>

#include "base/codec.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

constexpr Digest aead_secret{std::byte{1}};

Buffer sealed_by(Aead& aead, std::uint64_t number, std::string_view text) {
  Buffer sealed(text.size() + Aead::tag_size);
  aead.seal(number, as_bytes("header"), as_bytes(text), sealed.data());
  return sealed;
}

TEST(Aead, OpensWhatWasSealedInAnyOrderOfKeys) {
  Aead sealer(aead_secret);
  Aead opener(aead_secret);
  constexpr std::uint64_t limit = Aead::records_per_key;
  for (const std::uint64_t number : {0UL, limit, limit - 1, UINT64_MAX, 1UL}) {
    for (const std::size_t size : {0UL, 1UL, 17UL, Aead::max_text_size}) {
      const std::string text(size, 'x');
      Buffer sealed = sealed_by(sealer, number, text);
      EXPECT_EQ(as_text(sealed).find("xxxxxxxx"), std::string_view::npos);
      ASSERT_TRUE(opener.open(number, as_bytes("header"), sealed));
      EXPECT_EQ(as_text(sealed).substr(0, size), text);
    }
  }
}

TEST(Aead, AnyChangeFailsAndLeavesOnlyZeros) {
  Aead sealer(aead_secret);
  Aead opener(aead_secret);
  const Buffer genuine = sealed_by(sealer, 5, "a secret");
  const auto expect_failure = [](Aead& aead, std::uint64_t number, const char* header,
                                 Buffer sealed) {
    EXPECT_FALSE(aead.open(number, as_bytes(header), sealed));
    EXPECT_EQ(sealed, Buffer(sealed.size()));
  };
  for (std::size_t place = 0; place < genuine.size(); ++place) {
    Buffer changed = genuine;
    changed[place] ^= std::byte{1};
    expect_failure(opener, 5, "header", changed);
    expect_failure(opener, 5, "header", Encoder().append(Bytes(genuine).first(place)).take());
  }
  expect_failure(opener, 5, "Header", genuine);
  expect_failure(opener, 6, "header", genuine);
  expect_failure(opener, 5 + Aead::records_per_key, "header", genuine);
  Aead stranger(Digest{});
  expect_failure(stranger, 5, "header", genuine);

  EXPECT_EQ(ERR_peek_error(), 0U) << "the application's own TLS would take it for its own";
  Buffer intact = genuine;
  EXPECT_TRUE(opener.open(5, as_bytes("header"), intact));
}

}  // namespace
}  // namespace railyard::test
