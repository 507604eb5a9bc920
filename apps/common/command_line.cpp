#include "common/command_line.hpp"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <limits>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "base/descriptors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::apps {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;
constexpr std::size_t help_column = 32;

std::string long_name(const Option& option) { return std::string(split(option.names, ',').back()); }
std::string flag_of(const Setting& setting) { return fmt::format("--{}", setting.name); }

CLI::Option* declare(CLI::App& app, const Option& option) {
  const std::string names(option.names);
  const std::string help = option.default_value.empty()
                               ? std::string(option.help)
                               : fmt::format("{} (default: {})", option.help, option.default_value);
  if (option.placeholder.empty() && names.starts_with('-')) {
    return app.add_flag(names, help);
  }
  return app.add_option(names, CLI::callback_t{}, help)
      ->type_name(std::string(option.placeholder))
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

/// Lists the commands before the many options, and not after.
class CommandsFirst final : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    return make_description(app) + make_usage(app, name) + make_positionals(app) +
           make_subcommands(app, mode) + make_groups(app, mode) + '\n' + make_footer(app);
  }
};

/// CLI11 splits the words and writes the help; values and mistakes are judged here.
class Parser {
 public:
  Parser(std::string_view name, std::string_view summary, std::span<const Command> commands)
      : app_(std::string(summary), std::string(name)), commands_(commands) {
    app_.allow_extras()->fallthrough()->require_subcommand(0, 1);
    app_.formatter(std::make_shared<CommandsFirst>());
    app_.get_formatter()->column_width(help_column);
    app_.set_version_flag("--version", fmt::format("{} {}", name, RAILYARD_VERSION));
    app_.footer(fmt::format(
        "EAL arguments go first, and end with '--': {} -l 2-3 -- ...\n"
        "Each node option is also a variable, as RAILYARD_PEER_TIMEOUT, and a key of the --config "
        "file.",
        name));
    for (const Command& command : commands) {
      declare_command(command);
    }
    for (const Setting& setting : Config::settings()) {
      if (setting.use == Setting::Use::any ||
          (setting.use == Setting::Use::daemon && commands.front().is_daemon)) {
        declare(app_, {flag_of(setting), setting.placeholder, setting.help, setting.default_value})
            ->group("Node options");
      }
    }
  }

  Status run(std::vector<std::string> words) {
    Config config;
    if (const auto divider = std::ranges::find(words, "--"); divider != words.end()) {
      config.set_eal_arguments({words.begin(), divider});
      words.erase(words.begin(), divider + 1);
    }
    try {
      std::ranges::reverse(words);  // as CLI11 wants them
      app_.parse(words);
    } catch (const CLI::Success& help_or_version) {
      app_.exit(help_or_version);
      return {};
    } catch (const CLI::ParseError& error) {
      return misuse(error.what());
    }
    const auto command = std::ranges::find_if(commands_, [&](const Command& candidate) {
      return candidate.name.empty() || app_.got_subcommand(std::string(candidate.name));
    });
    if (const auto extras = app_.remaining(true); !extras.empty()) {
      return unexpected(extras.front(), command == commands_.end() ? nullptr : &*command);
    }
    if (command == commands_.end()) {
      return misuse("a command is missing");
    }
    if (auto read = read_settings(config); !read) {
      return read;
    }
    Status loaded = config.complete();
    if (!loaded && !command->runs_without_config) {
      return loaded;
    }
    return run_command(*command, std::move(config), std::move(loaded));
  }

 private:
  void declare_command(const Command& command) {
    CLI::App* app = &app_;
    if (!command.name.empty()) {
      app = app_.add_subcommand(std::string(command.name), std::string(command.help));
      app->footer(fmt::format("{}{}'{} --help' lists the node options.", command.details,
                              command.details.empty() ? "" : "\n\n", app_.get_name()));
    }
    for (const Option& option : command.options) {
      declare(*app, option);
    }
  }

  Status read_settings(Config& config) const {
    for (const Setting& setting : Config::settings()) {
      const CLI::Option* const option = app_.get_option_no_throw(flag_of(setting));
      if (option != nullptr && option->count() > 0) {
        const auto& given = option->results();
        if (auto set = config.set(setting.name,
                                  setting.separator == '\n' ? join(given, "\n") : given.back());
            !set) {
          return set;
        }
      }
    }
    return {};
  }

  Status run_command(const Command& command, Config config, Status loaded) const {
    const CLI::App& app =
        command.name.empty() ? app_ : *app_.get_subcommand(std::string(command.name));
    Arguments::Map values;
    for (const Option& option : command.options) {
      const std::vector<std::string>& given = app.get_option(long_name(option))->results();
      if (option.required && given.empty()) {
        return misuse(fmt::format("{} is missing", option.names));
      }
      values[long_name(option)] = {given, std::string(option.default_value)};
    }
    Arguments arguments(std::move(config), std::move(loaded), std::move(values));
    return command.run(arguments);
  }

  Error unexpected(std::string_view word, const Command* command) const {
    std::vector<std::string> known;
    std::string_view kind = "unexpected argument";
    if (word.starts_with('-')) {
      kind = "unknown option";
      word = word.substr(0, word.find('='));
      for (const CLI::Option* option : app_.get_options()) {
        known.push_back(option->get_name());
      }
      if (command != nullptr) {
        std::ranges::transform(command->options, std::back_inserter(known), long_name);
      }
    } else if (command == nullptr) {
      kind = "unknown command";
      for (const Command& candidate : commands_) {
        known.emplace_back(candidate.name);
      }
    }
    const std::vector<std::string_view> views(known.begin(), known.end());
    const std::string problem = fmt::format("{} {}", kind, quote(word));
    const std::string hint = did_you_mean(word, views);
    return hint.empty() ? misuse(problem) : Error(Errc::bad_config, problem + hint);
  }

  [[nodiscard]] Error misuse(std::string_view problem) const {
    return fail(Errc::bad_config, "{}; see '{} --help'", problem, app_.get_name());
  }

  CLI::App app_;
  std::span<const Command> commands_;
};

}  // namespace

std::span<const std::string> Arguments::all(std::string_view name) const {
  return values_.at(std::string(name)).given;
}

const std::string& Arguments::text(std::string_view name) const {
  const Values& values = values_.at(std::string(name));
  return values.given.empty() ? values.fallback : values.given.back();
}

std::uint64_t Arguments::number(std::string_view name, std::uint64_t least, std::uint64_t most) {
  return take(name, parse_number(text(name), least, most));
}

std::optional<unsigned> Arguments::peer_worker() {
  if (!has(peer_worker_option.names)) {
    return std::nullopt;
  }
  return number(peer_worker_option.names, 0, std::numeric_limits<std::uint16_t>::max());
}

void Arguments::refuse(std::string reason) {
  if (status_) {
    status_ = Error(Errc::bad_config, std::move(reason));
  }
}

void Arguments::only_with(std::string_view name, bool allowed, std::string_view company) {
  if (!allowed && has(name)) {
    refuse(fmt::format("{} goes only with {}", name, company));
  }
}

Result<std::size_t> find_choice(std::string_view text, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, text);
  if (found == names.end()) {
    const std::vector<std::string> choices(names.begin(), names.end());
    return fail(Errc::bad_config, "{} is not one of {}{}", quote(text), join(choices),
                did_you_mean(text, names));
  }
  return static_cast<std::size_t>(found - names.begin());
}

int run_program(std::string_view name, std::string_view summary, std::span<const Command> commands,
                int argc, const char* const* argv) {
  // A write past `ulimit -f` must be an error like a full disk, not the end of the process.
  (void)std::signal(SIGXFSZ, SIG_IGN);
  raise_descriptor_limit();
  Status outcome;
  try {
    outcome = Parser(name, summary, commands).run({argv + std::min(argc, 1), argv + argc});
  } catch (const std::exception& exception) {
    outcome = Error(Errc::system, exception.what());
  }
  if (outcome && (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)) {
    outcome = fail(Errc::system, "cannot write to standard output");
  }
  if (outcome) {
    return 0;
  }
  const std::string line = fmt::format("{}: {}\n", name, printable(outcome.error().message()));
  (void)std::fputs(line.c_str(), stderr);
  return outcome.error().code() == Errc::bad_config ? exit_usage : exit_failure;
}

}  // namespace railyard::apps
