#include <sstream>

#include "node/settings.hpp"
#include "support/expect.hpp"
#include "support/scratch.hpp"

namespace railyard::test {
namespace {

Result<Config> parse(std::vector<const char*> words) {
  words.insert(words.begin(), "program");
  return Config::from_arguments(static_cast<int>(words.size()), words.data());
}

TEST(Config, ReadsEalArgumentsAndOptions) {
  const Config config =
      must(parse({"-l", "0-1", "--", "--idle", "spin", "--no-auth", "--credits=64"}));
  EXPECT_THAT(config.eal_arguments(), testing::ElementsAre("-l", "0-1"));
  const Settings settings = must(resolve_settings(config));
  EXPECT_EQ(settings.idle, IdlePolicy::spin);
  EXPECT_EQ(settings.session.credits, 64);
  EXPECT_EQ(settings.discovery.peer_timeout, std::chrono::seconds(10));
  EXPECT_FALSE(settings.discovery.key);
}

TEST(Config, NamesEachMistake) {
  EXPECT_THAT(parse({"--lisen", "x"}), FailsWith(Errc::bad_config, "did you mean 'listen'?"));
  EXPECT_THAT(parse({"--listen"}), FailsWith(Errc::bad_config, "needs a value"));
  EXPECT_THAT(parse({"-l", "0"}), FailsWith(Errc::bad_config, "before '--'"));
  EXPECT_THAT(parse({"--key", "0123456789abcdef"}), FailsWith(Errc::bad_config, "--key-file"));
  EXPECT_THAT(parse({"--idle=nap"}),
              FailsWith(Errc::bad_config, "idle: 'nap' is not one of adaptive, spin"));
  EXPECT_THAT(parse({"--name=../x"}), FailsWith(Errc::bad_config, "not a name"));
  EXPECT_THAT(resolve_settings(must(parse({"-l", "0", "--", "--workers=2"}))),
              FailsWith(Errc::bad_config, "one worker per lcore"));
}

TEST(Config, ThePathCacheTrustsAUserByNameOrNumber) {
  const auto trusted = [](const char* option) {
    return must(apply_settings(must(parse({option})))).paths.trusted_user;
  };
  EXPECT_EQ(trusted("--paths-user=root"), 0U);
  EXPECT_EQ(trusted("--paths-user=4242"), 4242U);
  EXPECT_EQ(trusted("--share-paths"), std::nullopt);
}

TEST(Config, AFileFillsInWhatIsNotSet) {
  const Scratch scratch;
  Config config = must(parse({"--workers=3"}));
  must(
      config.load(scratch.file_with("\xef\xbb\xbf# ours\r\nworkers: 2\r\nPeer_Timeout: 2s  # "
                                    "short\r\nnet:\r\n  - shm\r\n  - tcp0(lo)\r\n")));
  EXPECT_EQ(config.get("workers"), "3");
  EXPECT_EQ(config.get("peer-timeout"), "2s");
  EXPECT_EQ(config.get("net"), "shm,tcp0(lo)");
}

TEST(Config, ABadFileGivesItsLineAndChangesNothing) {
  const Scratch scratch;
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"idle: spin\nworker: 2\n", "file:2: there is no setting 'worker'; did you mean 'workers'?"},
      {"idle: spin\nkeepalive: 5\n", "file:2: keepalive: '5' is not a duration"},
      {"idle: spin\nidle: spin\n", "file:2: 'idle' cannot be set here, or is set twice"},
      {"idle: spin\nnet: {a: b}\n", "file:2: a setting needs one plain value"},
      {"idle: spin\n---\nworkers: 2\n", "more than one YAML document"},
      {"idle: [spin\n", "not valid YAML"},
      {"idle spin", "expected lines like"},
      {std::string(100'000, '['), "not valid YAML"},
      {std::string(300'000, ' '), "larger than 256 KiB"}};
  for (const auto& [content, complaint] : cases) {
    Config config;
    EXPECT_THAT(config.load(scratch.file_with(content)), FailsWith(Errc::bad_config, complaint));
    EXPECT_FALSE(config.is_set("idle"));
  }
}

TEST(Config, TheManualListsEverySettingWithItsDefault) {
  std::ostringstream manual;
  manual << std::ifstream("docs/configuration.md").rdbuf();
  for (const Setting& setting : Config::settings()) {
    const std::string value =
        setting.default_value.empty() ? "" : "`" + std::string(setting.default_value) + "` ";
    const std::string row = "| `" + std::string(setting.name) + "` | " + value + "| " +
                            std::string(setting.help) + " |";
    EXPECT_NE(manual.str().find(row), std::string::npos) << row;
  }
}

}  // namespace
}  // namespace railyard::test
