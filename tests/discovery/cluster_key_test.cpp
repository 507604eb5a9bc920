#include "discovery/cluster_key.hpp"

#include "support/expect.hpp"
#include "support/scratch.hpp"

namespace railyard::test {
namespace {

Digest key_of_secret(std::string_view secret) {
  return authenticate({}, "cluster key", {as_bytes(secret)});
}

TEST(ClusterKey, IsTheSameHoweverItsFileWasSaved) {
  const Scratch scratch;
  for (const char* const content :
       {"0123456789#abcdef", "0123456789#abcdef\n", " 0123456789#abcdef\t\r\n\r\n",
        "\xef\xbb\xbf# ours\n\n0123456789#abcdef\n", "# caf\xe9\n0123456789#abcdef  # since May",
        "# ours\r0123456789#abcdef\r"}) {
    EXPECT_THAT(must(read_cluster_keys(scratch.file_with(content))),
                testing::ElementsAre(key_of_secret("0123456789#abcdef")))
        << content;
  }
}

TEST(ClusterKey, EachLineIsOneInOrder) {
  EXPECT_THAT(
      must(parse_cluster_keys("the newer of the two\n# until June\nthe older of the two", "it")),
      testing::ElementsAre(key_of_secret("the newer of the two"),
                           key_of_secret("the older of the two")));
}

TEST(ClusterKey, ABinaryFileCountsWhole) {
  const std::string content = "\n\x01\x80 random bytes with a newline \n";
  EXPECT_THAT(must(parse_cluster_keys(content, "it")),
              testing::ElementsAre(key_of_secret(content)));
}

TEST(ClusterKey, WhatWouldBeMisreadIsRefused) {
  std::string many;
  std::string utf16 = "\xff\xfe";
  for (int count = 0; count < 17; ++count) {
    many += "0123456789abcdef\n";
    utf16 += std::string("a\0", 2);
  }
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"", "has 0 bytes"},
      {"# only a comment, though a long one\n", "has 0 bytes"},
      {"0123456789abcdef\n\nshort\n", "line 3 of it has 5 bytes"},
      {"-----BEGIN PRIVATE KEY-----\n0123456789abcdef\n", "line 1 of it has 0 bytes"},
      {many, "more than 16 keys"},
      {utf16, "UTF-16"}};
  for (const auto& [content, complaint] : cases) {
    EXPECT_THAT(parse_cluster_keys(content, "it"), FailsWith(Errc::bad_config, complaint));
  }
}

TEST(ClusterKey, ABadFileIsNamedAndNeverMade) {
  const Scratch scratch;
  EXPECT_THAT(read_cluster_keys(scratch.file_with("short\n")),
              FailsWith(Errc::bad_config, "needs 16"));
  EXPECT_THAT(read_cluster_keys("/dev/zero"), FailsWith(Errc::auth_failed, "larger than 64 KiB"));
  EXPECT_THAT(read_cluster_keys(scratch.path()), FailsWith(Errc::auth_failed, "Is a directory"));
  EXPECT_THAT(read_cluster_keys(scratch.path() + "/none"),
              FailsWith(Errc::auth_failed, "No such file"));
  EXPECT_FALSE(std::filesystem::exists(scratch.path() + "/none"));
}

TEST(ClusterKey, TheDefaultIsMadeOnceAndKeptPrivate) {
  const Scratch scratch;
  ::setenv("XDG_CONFIG_HOME", scratch.path().c_str(), 1);
  const ClusterKeys first = must(read_cluster_keys(must(default_key_file())));
  EXPECT_EQ(must(read_cluster_keys(must(default_key_file()))), first);
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(scratch.path() + "/railyard/key").permissions(),
            perms::owner_read | perms::owner_write);
}

}  // namespace
}  // namespace railyard::test
