#include "discovery/cluster_key.hpp"

#include <fmt/core.h>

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

constexpr const char* hex_key = "9c1185a5c5e9fc54612808977ee8f548b2258d31";

TEST(ClusterKey, EachLineIsOneInOrder) {
  for (const char* const newer :
       {"9C1185A5C5E9FC54612808977EE8F548", "0x9c1185a5c5e9fc54612808977ee8f548",
        "f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
        "//8Ab3+q9ZkP0mXcT1uVvw==", "--8Ab3_q9ZkP0mXcT1uVvw", "k3x9q0z7m2w8v5n1t6r4y0p3"}) {
    EXPECT_THAT(must(parse_cluster_keys(fmt::format("{}\n# until June\n{}", newer, hex_key), "it")),
                testing::ElementsAre(key_of_secret(newer), key_of_secret(hex_key)));
  }
}

TEST(ClusterKey, AHeadingIsNoKey) {
  for (const char* const heading :
       {"// This file is managed centrally.", "; managed by Puppet", "[the keys of the cluster]",
        "The keys of the cluster", "////////////////////////",
        "========================", "________________________", "production-cluster-key-2",
        "DO_NOT_EDIT_THIS_KEYFILE", "TheKeysOfOurCluster12", "TheKeysOfOurClusters12",
        "//8Ab3+q9ZkP0mXcT1uVvw=", "//8Ab3_q9ZkP0mXcT1uVvw", "/etc/railyard/production",
        "; g\xe9r\xe9 par le service", "\x1b[1mThe cluster's keys"}) {
    EXPECT_THAT(parse_cluster_keys(fmt::format("{}\n{}\n", heading, hex_key), "it"),
                FailsWith(Errc::bad_config, "line 1 of it is neither hex nor base64"))
        << heading;
    const auto below = parse_cluster_keys(fmt::format("{}\r\n\r\n{}", hex_key, heading), "it");
    ASSERT_THAT(below, FailsWith(Errc::bad_config, "line 3 of it")) << heading;
    EXPECT_THAT(below.error().message(), testing::Not(testing::HasSubstr(heading)));
  }
  EXPECT_THAT(parse_cluster_keys("// The key goes below this line.\n\n", "it"),
              FailsWith(Errc::bad_config, "line 1 of it"));
}

TEST(ClusterKey, APassphraseIsTheSameKeyAloneAndBesideAnother) {
  const Digest key = key_of_secret("correct horse battery staple");
  for (const char* const alone :
       {"# ours\ncorrect horse battery staple\n", "literal: correct horse battery staple"}) {
    EXPECT_THAT(must(parse_cluster_keys(alone, "it")), testing::ElementsAre(key));
  }
  const std::string both = fmt::format("literal:correct horse battery staple\n{}\n", hex_key);
  EXPECT_THAT(must(parse_cluster_keys(both, "it")),
              testing::ElementsAre(key, key_of_secret(hex_key)));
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
