#pragma once

// `PROGRAM [EAL arguments --] [COMMAND] [options]`, and the exit status.

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/config.hpp>

#include "base/errors.hpp"

namespace railyard::apps {

/// `--size` or `-c,--count` is an option, and `PEER` a positional argument.
struct Option {
  std::string_view names;
  std::string_view placeholder;  ///< empty for a switch or a positional argument
  std::string_view help;
  std::string_view default_value{};
  bool required = false;
};

/// What railyardd is called, and `railyard status` looks for, without `--name`.
inline constexpr const char* default_node_name = "default";

inline constexpr Option json_option{"--json", "", "Print only JSON on standard output"};
inline constexpr Option peer_worker_option{"--peer-worker", "N",
                                           "Which of the peer's workers (default: its choice)"};

/// A parsed command line. Options go by their long names, as in `--count`.
///
/// A value that does not parse gives zero and makes `status` fail for good, so check once.
class Arguments {
 public:
  struct Values {
    std::vector<std::string> given;
    std::string fallback;
  };
  using Map = std::map<std::string, Values, std::less<>>;

  Arguments(Config config, Status loaded, Map values)
      : config_(std::move(config)), loaded_(std::move(loaded)), values_(std::move(values)) {}

  /// The node's settings, with those of the environment and of `--config`.
  Config& config() { return config_; }
  /// An error only for a command that `runs_without_config`.
  Status config_loaded() const { return loaded_; }

  [[nodiscard]] std::span<const std::string> all(std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const { return !all(name).empty(); }
  /// The last value given, else the default.
  [[nodiscard]] const std::string& text(std::string_view name) const;
  std::uint64_t number(std::string_view name, std::uint64_t least, std::uint64_t most);
  /// `--peer-worker`, if it was given.
  std::optional<unsigned> peer_worker();

  /// Unwraps what was parsed from the option `name`.
  template <class T>
  T take(std::string_view name, Result<T> parsed) {
    if (!parsed) {
      refuse(fmt::format("{}: {}", name, parsed.error().detail()));
    }
    return std::move(parsed).value_or(T{});
  }
  /// Records wrong usage.
  void refuse(std::string reason);
  /// Refuses `name` if it was given although it is not `allowed`.
  void only_with(std::string_view name, bool allowed, std::string_view company);
  Status status() const { return status_; }

 private:
  Config config_;
  Status loaded_;
  Map values_;
  Status status_;
};

/// The position of `text` among `names`.
Result<std::size_t> find_choice(std::string_view text, std::span<const std::string_view> names);

/// `names` are in the order of the enumerators.
template <class Enum>
Result<Enum> parse_choice(std::string_view text, std::span<const std::string_view> names) {
  const auto index = find_choice(text, names);
  return index ? Result<Enum>(static_cast<Enum>(*index)) : index.error();
}

struct Command {
  std::string_view name;  ///< empty for a program's only command
  std::string_view help;
  std::vector<Option> options;
  Status (*run)(Arguments&) = nullptr;
  std::string_view details{};        ///< ends the command's own `--help`
  bool is_daemon = false;            ///< it also takes the settings that only railyardd acts on
  bool runs_without_config = false;  ///< even if the environment's or the file's settings are bad
};

/// Runs the command that was named, reports its error, and returns the exit status: 2 for
/// `Errc::bad_config`, and 1 for any other. Every command takes the node's settings as options.
int run_program(std::string_view name, std::string_view summary, std::span<const Command> commands,
                int argc, const char* const* argv);

}  // namespace railyard::apps
