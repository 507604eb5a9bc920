#include <sstream>

#include <fmt/core.h>

#include "base/file.hpp"
#include "config/settings.hpp"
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
  EXPECT_TRUE(settings.discovery.keys.empty());
}

TEST(Config, GivesASwitchInOneSpelling) {
  Config config;
  for (const auto& [given, read] : {std::pair("1", "true"), std::pair("Yes", "true"),
                                    std::pair("off", "false"), std::pair("0", "false")}) {
    must(config.set("no-auth", given));
    EXPECT_EQ(config.get("no-auth"), read) << given;
  }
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

TEST(Config, AFileOfAnotherKindIsRefusedAsWhatItIs) {
  const Scratch scratch;
  for (const auto& [text, words] : {
           std::pair("net:\n  - net type: tcp\n    local NI(s):\n      - nid: a\n", "lnetctl"),
           std::pair("global:\n  numa_range: 0\n", "lnetctl"),
           std::pair("export:\n  - models: /srv\n", "not nested; give each"),
           std::pair("net: [shm,\nlisten: 127.0.0.1\n", "`]` missing"),
           std::pair("```yaml\nidle: spin\n```\n", ":1: this is a Markdown fence"),
           std::pair("idle: spin\nname:\u00a0a\nworkers: 2\n",
                     ":2: this line has a no-break space"),
       }) {
    EXPECT_THAT(Config().load(scratch.file_with(text)), FailsWith(Errc::bad_config, words)) << text;
  }
}

TEST(Config, EveryKindOfLineEndEndsAComment) {
  const Scratch scratch;
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    Config config;
    const std::string file =
        scratch.file_with(fmt::format("# ours{0}idle: spin{0}workers: 2{0}", end));
    must(config.load(file));
    EXPECT_EQ(config.get("idle") + config.get("workers"), "spin2");
    EXPECT_EQ(config.origin("workers"), file + ":3");
  }
}

TEST(Config, EalArgumentsAreOneSettingHoweverTheyAreWritten) {
  const Scratch scratch;
  const std::vector<std::string> words = {"-l", "2-3", "--huge-dir", "/huge \"pages\""};
  Config given;
  given.set_eal_arguments(words);
  for (const std::string& content :
       {given.to_yaml(), std::string(R"(eal: -l 2-3 --huge-dir "/huge \"pages\"")"),
        std::string(R"(eal: [-l 2-3, --huge-dir, '"/huge \"pages\""'])")}) {
    Config config;
    must(config.load(scratch.file_with(content)));
    EXPECT_EQ(config.eal_arguments(), words) << content;
  }
}

TEST(Config, AValueThatYamlWouldAlterIsNamedAndLeftOut) {
  Config config;
  must(config.set("key-file", "/caf\xe9 #1"));
  EXPECT_THAT(config.to_yaml(),
              testing::HasSubstr("# `key-file` is set to bytes that YAML cannot"));
  EXPECT_THAT(config.to_yaml(), testing::Not(testing::HasSubstr("/caf")));
  must(config.set("key-file", "/caf\u00e9 #1"));
  EXPECT_THAT(config.to_yaml(), testing::HasSubstr("key-file: \"/caf\u00e9 #1\""));
}

TEST(Config, ACarriageReturnInAValueIsReadBack) {
  const Scratch scratch;
  Config config;
  must(config.set("key-file", "/one\rtwo"));
  must(config.set("export", "a=/one\rtwo\nb=/three"));
  Config again;
  must(again.load(scratch.file_with(config.to_yaml())));
  EXPECT_EQ(again.get("key-file"), "/one\rtwo");
  EXPECT_EQ(again.get("export"), "a=/one\rtwo\nb=/three");
}

TEST(Config, OnlyAKeyMayHoldANulByte) {
  const std::string value = std::string("/0123456789abcdef") + '\0' + "/more";
  EXPECT_THAT(Config().set("key-file", value), FailsWith(Errc::bad_config, "NUL byte"));
  EXPECT_THAT(Config().set("key", value), Succeeds());
}

TEST(Config, OneOfTwoAlternativesHidesBothInALesserSource) {
  const Scratch scratch;
  Config config = must(parse({"--workers=3", "--key-file=/mine"}));
  must(config.load(scratch.file_with("eal: -l 0\nkey: 0123456789abcdef\nexport: []\n")));
  EXPECT_FALSE(config.is_set("eal") || config.is_set("key") || config.is_set("export"));
}

TEST(Config, EalArgumentsThatChooseNoLcoresGoWithWorkers) {
  const Scratch scratch;
  for (const auto& [flag, line] :
       {std::pair("--workers=3", "eal: -m 256"), std::pair("--eal=-m 256", "workers: 3")}) {
    Config config = must(parse({flag}));
    must(config.load(scratch.file_with(line)));
    EXPECT_EQ(must(apply_settings(config)).workers, 3U);
    EXPECT_EQ(config.get("eal"), "-m 256");
    EXPECT_THAT(config.to_yaml(), testing::HasSubstr("workers: 3"));
  }
}

TEST(Config, APathInAFileStartsFromItsFolderOrFromHome) {
  const Scratch scratch;
  Config config;
  const std::string file = scratch.file_with("key-file: keys/ours\ntopology-file: ~/machine.xml");
  must(config.load(file));
  EXPECT_EQ(config.get("key-file"), scratch.path() + "/keys/ours");
  EXPECT_EQ(config.get("topology-file"), home_folder() / "machine.xml");
  EXPECT_EQ(config.origin("topology-file"), file + ":2");
}

TEST(Config, ABadFileGivesItsLineAndChangesNothing) {
  const Scratch scratch;
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"idle: spin\nworker: 2\n", "file:2: there is no setting 'worker'; did you mean 'workers'?"},
      {"idle: spin\nkeepalive: 5\n", "file:2: keepalive: '5' is not a duration"},
      {"idle: spin\nidle: spin\n", "file:2: 'idle' cannot be set here, or is set twice"},
      {"idle: spin\nnet: {a: b}\n", "file:2: settings are not nested"},
      {"idle: spin\nnet: [[a]]\n", "file:2: settings are not nested"},
      {"idle: spin\nlisten:\n", "file:2: listen needs one plain value"},
      {"idle: spin\nlisten: [::1]\n", "put quotes around"},
      {"idle: spin\nlisten: [::1]:7988\n", "put quotes around"},
      {"idle: spin\nexport: [a=/b,rw]\n", "file:2: export: 'rw' is not NAME=DIR"},
      {"idle: spinn\n", "file:1: idle: 'spinn' is not one of adaptive, spin; did you mean 'spin'?"},
      {"checksums: ture\n", "did you mean 'true'?"},
      {"net: tpc0(lo)\n", "did you mean 'tcp'?"},
      {"keepalive: 10 seconds\n", "did you mean '10s'?"},
      {"keepalive: 5 Millis\n", "did you mean '5ms'?"},
      {"keepalive: 2min\n", "did you mean '2m'?"},
      {"keepalive: 2msec\n", "did you mean '2ms'?"},
      {"send-budget: 1.5 gigs\n", "did you mean '1.5GiB'?"},
      {",", "file:1: expected lines like"},
      {"name: &a " + std::string(200'000, 'a') + "\nnet: [*a, *a]", "aliases make it too large"},
      {"net: &a [*a]", "file:1: settings are not nested"},
      {"net: " + std::string(100'000, '{'), "file:1: "},
      {"idle: spin\n---\nworkers: 2\n", "more than one YAML document"},
      {"idle: [spin\n", "file:1: a list holds plain values only; is its `]` missing?"},
      {"idle: spin\n\tworkers: 2\n", "file:2: not valid YAML"},
      {"idle spin", "expected lines like"},
      {std::string(100'000, '['), "file:1: expected lines like"},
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
