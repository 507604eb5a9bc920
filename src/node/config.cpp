#include <algorithm>
#include <set>

#include <yaml-cpp/yaml.h>

#include <railyard/config.hpp>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "node/settings.hpp"

namespace railyard {
namespace {

constexpr std::size_t largest_file = 256 * kib;

/// `Peer_Timeout` is `peer-timeout`.
std::string canonical(std::string_view name) {
  std::string result = lower_case(trim(name));
  std::ranges::replace(result, '_', '-');
  return result;
}

const SettingRule* find_rule(std::string_view name) {
  const auto rules = setting_rules();
  const auto found = std::ranges::find(rules, canonical(name),
                                       [](const SettingRule& rule) { return rule.setting.name; });
  return found == rules.end() ? nullptr : &*found;
}

Error unknown_setting(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Setting& setting : Config::settings()) {
    names.push_back(setting.name);
  }
  const std::string hint = did_you_mean(canonical(name), names);
  return fail(Errc::bad_config, "there is no setting {}{}", quote(name),
              hint.empty() ? "; `railyardd --help` lists them" : hint);
}

/// A list is read as its items with commas between, which suits `net`.
Result<std::string> text_of(const YAML::Node& value) {
  if (value.IsScalar()) {
    return value.Scalar();
  }
  std::vector<std::string> items;
  if (value.IsSequence()) {
    for (const YAML::Node& item : value) {
      items.push_back(item.IsScalar() ? item.Scalar() : "");
    }
  }
  if (items.empty()) {
    return fail(Errc::bad_config, "a setting needs one plain value, as in `peer-timeout: 10s`");
  }
  return join(items, ",");
}

/// Every entry is checked, also those that `into` has already.
Status read_yaml(const std::string& text, const std::string& path, Config& into) {
  const std::vector<YAML::Node> documents = YAML::LoadAll(text);
  const auto has_content = [](const YAML::Node& document) { return !document.IsNull(); };
  if (documents.size() > 1 && std::any_of(documents.begin() + 1, documents.end(), has_content)) {
    return fail(Errc::bad_config, "{}: more than one YAML document; remove the `---` between them",
                printable(path));
  }
  const YAML::Node root = documents.empty() ? YAML::Node() : documents.front();
  if (!root.IsMap() && !root.IsNull()) {
    return fail(Errc::bad_config, "{}: expected lines like `peer-timeout: 10s`", printable(path));
  }
  for (const auto& entry : root) {
    const std::string& name = entry.first.Scalar();
    const auto value = text_of(entry.second);
    Status taken = value ? Status() : Status(value.error());
    if (into.is_set(name) || canonical(name) == "config") {
      taken =
          fail(Errc::bad_config, "{} cannot be set here, or is set twice; remove it", quote(name));
    } else if (value) {
      taken = into.set(name, *value);
    }
    if (!taken) {
      return fail(Errc::bad_config, "{}:{}: {}", printable(path), entry.first.Mark().line + 1,
                  taken.error().detail());
    }
  }
  return {};
}

}  // namespace

std::span<const Setting> Config::settings() {
  static const std::vector<Setting> all = [] {
    std::vector<Setting> settings;
    for (const SettingRule& rule : setting_rules()) {
      settings.push_back(rule.setting);
    }
    return settings;
  }();
  return all;
}

Status Config::set(std::string_view name, std::string_view value) {
  const SettingRule* const rule = find_rule(name);
  if (rule == nullptr) {
    return unknown_setting(name);
  }
  Settings scratch;
  if (const Status applied = rule->apply(scratch, value); !applied) {
    return fail(Errc::bad_config, "{}: {}", rule->setting.name, applied.error().detail());
  }
  values_[std::string(rule->setting.name)] = value;
  return {};
}

bool Config::is_set(std::string_view name) const { return values_.contains(canonical(name)); }

std::string Config::get(std::string_view name) const {
  if (const auto found = values_.find(canonical(name)); found != values_.end()) {
    return found->second;
  }
  const SettingRule* const rule = find_rule(name);
  return std::string(rule == nullptr ? "" : rule->setting.default_value);
}

Status Config::load(const std::string& yaml_file) {
  const auto text = read_small_file(yaml_file, largest_file);
  if (!text) {
    return fail(Errc::bad_config, "config: {}; check the path", text.error().detail());
  }
  Config file;
  try {
    if (Status read = read_yaml(*text, yaml_file, file); !read) {
      return read;
    }
  } catch (const YAML::Exception& error) {
    return fail(Errc::bad_config, "{}:{}: not valid YAML: {}", printable(yaml_file),
                error.mark.line + 1, printable(error.msg));
  }
  values_.merge(file.values_);
  return {};
}

Result<Config> Config::from_arguments(int argc, const char* const* argv) {
  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  Config config;
  auto word = words.begin();
  if (const auto dashes = std::ranges::find(words, "--"); dashes != words.end()) {
    config.eal_.assign(words.begin(), dashes);
    word = dashes + 1;
  }
  for (; word != words.end(); ++word) {
    if (!word->starts_with("--")) {
      return fail(Errc::bad_config, "{} is not an option; EAL arguments go before '--'",
                  quote(*word));
    }
    const std::size_t equals = word->find('=');
    const std::string name = word->substr(0, equals).substr(2);
    const SettingRule* const rule = find_rule(name);
    if (rule == nullptr) {
      return unknown_setting(name);
    }
    if (rule->setting.secret) {
      return fail(Errc::bad_config, "anyone can read a command line; use --key-file");
    }
    std::string value = equals == std::string::npos ? "true" : word->substr(equals + 1);
    if (equals == std::string::npos && !rule->setting.placeholder.empty()) {
      if (++word == words.end()) {
        return fail(Errc::bad_config, "--{} needs a value: {}", name, rule->setting.placeholder);
      }
      value = *word;
    }
    if (const Status taken = config.set(name, value); !taken) {
      return taken.error();
    }
  }
  return config;
}

}  // namespace railyard
