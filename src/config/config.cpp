// The public `Config`: where settings come from, and which source wins.

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <map>
#include <sstream>

#include <railyard/config.hpp>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "config/config_file.hpp"
#include "config/settings.hpp"

namespace railyard {
namespace {

constexpr std::string_view variable_prefix = "RAILYARD_";

bool chooses_lcores(const Config& config) {
  return EalArguments(config.eal_arguments()).chooses_lcores();
}

/// Turns a name such as `Peer_Timeout` into `peer-timeout`.
std::string canonical(std::string_view name) {
  std::string result = lower_case(trim(name));
  std::ranges::replace(result, '_', '-');
  return result;
}

std::string variable_of(const Setting& setting) {
  std::string variable(variable_prefix);
  for (const char letter : setting.name) {
    variable += letter == '-' ? '_' : static_cast<char>(letter - 'a' + 'A');
  }
  return variable;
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

/// This only warns, and only of a near miss, since others set such variables too: Kubernetes sets
/// RAILYARD_SERVICE_HOST.
void warn_of_misspelt_variables() {
  std::vector<std::string> known;
  for (const Setting& setting : Config::settings()) {
    known.push_back(variable_of(setting).substr(variable_prefix.size()));
  }
  const std::vector<std::string_view> names(known.begin(), known.end());
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable = split(*entry, '=').front();
    if (!variable.starts_with(variable_prefix) || variable == "RAILYARD_PORT") {
      continue;
    }
    const std::string_view name = variable.substr(variable_prefix.size());
    if (const std::string hint = did_you_mean(name, names);
        !hint.empty() && std::ranges::find(names, name) == names.end()) {
      log(LogLevel::warning, "{} is ignored, since there is no setting {}{}", variable, quote(name),
          hint);
    }
  }
}

/// The entry's value as one text. A list with no items gives an empty one, which sets nothing.
Result<std::string> text_of(const ConfigEntry& entry, const Setting& setting) {
  if (setting.separator != 0) {
    return join(entry.items, {&setting.separator, 1});
  }
  if (entry.is_list || entry.items.empty() || entry.items.front().empty()) {
    return fail(Errc::bad_config, "{} needs one plain value, as in `{}: {}`{}", setting.name,
                setting.name, setting.placeholder.empty() ? "true" : setting.placeholder,
                entry.is_list ? "; put quotes around one that begins with a bracket" : "");
  }
  return entry.items.front();
}

/// Where a file's relative paths start. That of a pipe is the working directory.
std::filesystem::path folder_of(const std::string& file) {
  std::error_code ignored;
  const bool placed = std::filesystem::is_regular_file(file, ignored) &&
                      !file.starts_with("/dev/std") && !file.starts_with("/dev/fd/");
  return placed ? std::filesystem::path(file).parent_path() : "";
}

}  // namespace

struct RAILYARD_LOCAL Config::State {
  struct Value {
    std::string text;
    std::string origin;
  };

  std::map<std::string, Value, std::less<>> values;
  bool completed = false;
};

Config::Config() noexcept = default;
Config::Config(const Config& other) : state_(std::make_unique<State>(other.state())) {}
Config::Config(Config&& other) noexcept = default;
Config::~Config() = default;

Config& Config::operator=(Config other) noexcept {
  state_ = std::move(other.state_);
  return *this;
}

const Config::State& Config::state() const {
  static const State empty;
  return state_ ? *state_ : empty;
}

Config::State& Config::state() {
  if (!state_) {
    state_ = std::make_unique<State>();
  }
  return *state_;
}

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
  return set_from({}, name, value);
}

Status Config::set_from(std::string origin, std::string_view name, std::string_view value) {
  const SettingRule* const rule = find_rule(name);
  if (rule == nullptr) {
    return unknown_setting(name);
  }
  // The system would cut a path or a name short at a NUL byte.
  if (rule->setting.use != Setting::Use::secret && value.find('\0') != std::string_view::npos) {
    return fail(Errc::bad_config, "{}: the value has a NUL byte; remove it", rule->setting.name);
  }
  Settings scratch;
  if (const Status applied = rule->apply(scratch, value); !applied) {
    return fail(Errc::bad_config, "{}: {}", rule->setting.name, applied.error().detail());
  }
  // A switch has several spellings, and whoever asks `get` should need to know only one.
  if (rule->setting.placeholder.empty()) {
    value = *parse_switch(value) ? "true" : "false";
  }
  state().values[std::string(rule->setting.name)] = {std::string(value), std::move(origin)};
  return {};
}

void Config::unset(std::string_view name) { state().values.erase(canonical(name)); }

bool Config::is_set(std::string_view name) const {
  return state().values.contains(canonical(name));
}

std::string Config::get(std::string_view name) const {
  if (const auto found = state().values.find(canonical(name)); found != state().values.end()) {
    return found->second.text;
  }
  const SettingRule* const rule = find_rule(name);
  return std::string(rule == nullptr ? "" : rule->setting.default_value);
}

std::string Config::origin(std::string_view name) const {
  const auto found = state().values.find(canonical(name));
  return found == state().values.end() ? "" : found->second.origin;
}

void Config::fill_from(Config lesser) {
  // Of two settings that say one thing, a source that gives either hides both in lesser sources.
  if (is_set("key") || is_set("key-file")) {
    lesser.unset("key");
    lesser.unset("key-file");
  }
  if (chooses_lcores(*this)) {
    lesser.unset("workers");
  } else if (is_set("workers") && chooses_lcores(lesser)) {
    lesser.unset("eal");
  }
  state().values.merge(lesser.state().values);
}

Status Config::load(const std::string& yaml_file) {
  const auto entries = read_config_file(yaml_file);
  if (!entries) {
    return entries.error();
  }
  const std::filesystem::path folder = folder_of(yaml_file);
  Config file;  // Every entry is checked, also those that are set already.
  const auto take = [&](const ConfigEntry& entry, const std::string& where) -> Status {
    const SettingRule* const rule = find_rule(entry.name);
    if (rule == nullptr) {
      return unknown_setting(entry.name);
    }
    if (file.is_set(entry.name) || rule->setting.name == "config") {
      return fail(Errc::bad_config, "{} cannot be set here, or is set twice; remove it",
                  quote(entry.name));
    }
    const auto text = text_of(entry, rule->setting);
    if (!text || text->empty()) {
      return text ? Status() : text.error();
    }
    return file.set_from(where, entry.name, rule->anchor ? rule->anchor(*text, folder) : *text);
  };
  for (const ConfigEntry& entry : *entries) {
    const std::string where = fmt::format("{}:{}", printable(yaml_file), entry.line);
    if (const Status taken = take(entry, where); !taken) {
      return fail(Errc::bad_config, "{}: {}", where, taken.error().detail());
    }
  }
  fill_from(std::move(file));
  return {};
}

Status Config::complete() {
  if (state().completed) {
    return {};
  }
  warn_of_misspelt_variables();
  Config environment;
  for (const Setting& setting : settings()) {
    const std::string variable = variable_of(setting);
    const char* const value = ::secure_getenv(variable.c_str());
    if (value == nullptr || *value == 0) {
      continue;
    }
    if (const Status taken = environment.set_from(variable, setting.name, value); !taken) {
      return fail(Errc::bad_config, "{}: {}", variable, taken.error().detail());
    }
  }
  Config whole = *this;
  whole.fill_from(std::move(environment));
  if (Status loaded = whole.is_set("config") ? whole.load(whole.get("config")) : Status();
      !loaded) {
    return loaded;
  }
  *this = std::move(whole);
  state().completed = true;
  return {};
}

std::string Config::to_yaml() const {
  std::vector<ConfigEntry> entries;
  std::string remarks;
  for (const Setting& setting : settings()) {
    const std::string text = get(setting.name);
    const bool overruled = setting.name == "workers" && chooses_lcores(*this);
    if (text.empty() || overruled || setting.name == "config") {
      continue;
    }
    ConfigEntry entry{std::string(setting.name), {text}, setting.separator == '\n'};
    if (entry.is_list) {
      const auto items = split(text, '\n');
      entry.items = {items.begin(), items.end()};
    }
    if (setting.use == Setting::Use::secret) {
      remarks += fmt::format("# `{}` is set, and is secret: give it again.\n", setting.name);
    } else if (!survives_formatting(entry)) {
      remarks += fmt::format("# `{}` is set to bytes that YAML cannot hold: give it again.\n",
                             setting.name);
    } else {
      entries.push_back(std::move(entry));
    }
  }
  return remarks + format_config_file(entries);
}

void Config::set_eal_arguments(const std::vector<std::string>& arguments) {
  std::ostringstream text;
  for (const std::string& word : arguments) {
    text << (&word == arguments.data() ? "" : " ");
    if (word.empty() || word.find_first_of("\" \t\n\v\f\r") != std::string::npos) {
      text << std::quoted(word);
    } else {
      text << word;
    }
  }
  unset("eal");
  if (!arguments.empty()) {
    state().values["eal"].text = text.str();
  }
}

std::vector<std::string> Config::eal_arguments() const {
  std::vector<std::string> arguments;
  std::istringstream text(get("eal"));
  for (std::string word; text >> std::quoted(word);) {
    arguments.push_back(word);
  }
  return arguments;
}

Result<Config> Config::from_arguments(int argc, const char* const* argv) {
  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  Config config;
  auto word = words.begin();
  if (const auto dashes = std::ranges::find(words, "--"); dashes != words.end()) {
    config.set_eal_arguments({words.begin(), dashes});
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
    if (rule->setting.use == Setting::Use::secret) {
      return fail(Errc::bad_config, "anyone can read a command line; use --key-file");
    }
    std::string value = equals == std::string::npos ? "true" : word->substr(equals + 1);
    if (equals == std::string::npos && !rule->setting.placeholder.empty()) {
      if (++word == words.end()) {
        return fail(Errc::bad_config, "--{} needs a value: {}", name, rule->setting.placeholder);
      }
      value = *word;
    }
    if (rule->setting.separator == '\n' && config.is_set(name)) {
      value = fmt::format("{}\n{}", config.get(name), value);
    }
    if (const Status taken = config.set(name, value); !taken) {
      return taken.error();
    }
  }
  return config;
}

}  // namespace railyard
