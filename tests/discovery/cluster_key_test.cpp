#include "discovery/cluster_key.hpp"

#include "support/expect.hpp"
#include "support/scratch.hpp"

namespace railyard::test {
namespace {

TEST(ClusterKey, IsTheSameHoweverItsFileWasSaved) {
  const Scratch scratch;
  const Digest key = must(cluster_key_from("0123456789abcdef"));
  for (const char* const content :
       {"0123456789abcdef", "0123456789abcdef\n", " 0123456789abcdef\t\r\n\r\n",
        "\xef\xbb\xbf# ours\n\n0123456789abcdef\nanother line\n"}) {
    EXPECT_EQ(must(read_cluster_key(scratch.file_with(content))), key) << content;
  }
}

TEST(ClusterKey, ABinaryFileCountsWhole) {
  const Scratch scratch;
  const std::string content = "\n\x01\x80 random bytes with a newline \n";
  EXPECT_EQ(must(read_cluster_key(scratch.file_with(content))), must(cluster_key_from(content)));
}

TEST(ClusterKey, ABadFileIsNamedAndNeverMade) {
  const Scratch scratch;
  EXPECT_THAT(read_cluster_key(scratch.file_with("short\n")),
              FailsWith(Errc::bad_config, "needs 16"));
  EXPECT_THAT(read_cluster_key("/dev/zero"), FailsWith(Errc::auth_failed, "larger than 64 KiB"));
  EXPECT_THAT(read_cluster_key(scratch.path()), FailsWith(Errc::auth_failed, "Is a directory"));
  EXPECT_THAT(read_cluster_key(scratch.path() + "/none"),
              FailsWith(Errc::auth_failed, "No such file"));
  EXPECT_FALSE(std::filesystem::exists(scratch.path() + "/none"));
}

TEST(ClusterKey, TheDefaultIsMadeOnceAndKeptPrivate) {
  const Scratch scratch;
  ::setenv("XDG_CONFIG_HOME", scratch.path().c_str(), 1);
  const Digest first = must(default_cluster_key());
  EXPECT_EQ(must(default_cluster_key()), first);
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(scratch.path() + "/railyard/key").permissions(),
            perms::owner_read | perms::owner_write);
}

}  // namespace
}  // namespace railyard::test
