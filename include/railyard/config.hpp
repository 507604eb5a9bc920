#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

namespace railyard {

/// One setting: `--some-name` on a command line, `RAILYARD_SOME_NAME` in the environment, and
/// `some-name:` in YAML.
struct Setting {
  enum class Use : std::uint8_t {
    any,
    secret,  ///< never taken from a command line, and never printed
    daemon,  ///< railyardd acts on it; a node only carries it
  };

  std::string_view name;
  std::string_view placeholder;  ///< as in `--name NAME`; empty for a switch
  std::string_view default_value;
  std::string_view help;
  Use use = Use::any;
  /// The character that joins the items of a list, if the setting takes one. If it is a newline,
  /// the flag may be repeated.
  char separator = 0;
  detail::Reserved<2> reserved{};
};

/// A node's settings, by name. docs/configuration.md lists them.
class RAILYARD_API Config {
 public:
  Config() noexcept;
  Config(const Config& other);
  Config(Config&& other) noexcept;
  Config& operator=(Config other) noexcept;
  ~Config();

  static std::span<const Setting> settings();

  /// Reads `PROGRAM [EAL arguments --] [--NAME VALUE]...`.
  static Result<Config> from_arguments(int argc, const char* const* argv);

  /// Checks the value at once, and sets it. A switch takes `true` or `false`.
  Status set(std::string_view name, std::string_view value);
  void unset(std::string_view name);
  /// Takes from a YAML map each setting that has not been set yet.
  Status load(const std::string& yaml_file);
  /// Takes what has not been set yet from the environment, and then from the file that `config`
  /// names. Only the first call does so, and `Node::start` makes one.
  Status complete();

  [[nodiscard]] bool is_set(std::string_view name) const;
  /// Returns the value that was set, or else the default. It is empty for an unknown name.
  [[nodiscard]] std::string get(std::string_view name) const;
  /// Says where a value came from, as `FILE:LINE` or a variable's name. It is empty for a default,
  /// a flag or a call of `set`.
  [[nodiscard]] std::string origin(std::string_view name) const;
  /// Writes every setting that has a value, in a form that `load` reads. A comment stands for a
  /// secret, and for bytes that YAML cannot hold.
  [[nodiscard]] std::string to_yaml() const;

  /// Sets `eal` word by word, without the program's name. If the arguments choose lcores, the node
  /// has one worker on each.
  void set_eal_arguments(const std::vector<std::string>& arguments);
  [[nodiscard]] std::vector<std::string> eal_arguments() const;

 private:
  struct State;

  [[nodiscard]] RAILYARD_LOCAL const State& state() const;
  RAILYARD_LOCAL State& state();
  RAILYARD_LOCAL Status set_from(std::string origin, std::string_view name, std::string_view value);
  RAILYARD_LOCAL void fill_from(Config lesser);

  std::unique_ptr<State> state_;  ///< null until something is set
};

/// Asks the node of this name, which must run on this host as this user, for `Node::config` as
/// YAML.
RAILYARD_API Result<std::string> query_config(std::string_view name);

}  // namespace railyard
