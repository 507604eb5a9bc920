#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

namespace railyard {

/// One setting: `--NAME` on a command line, `NAME:` in YAML.
struct Setting {
  std::string_view name;
  std::string_view placeholder;  ///< as in `--name NAME`; empty for a switch
  std::string_view default_value;
  std::string_view help;
  bool secret = false;  ///< never taken from a command line, and never printed
};

/// A node's settings, by name. docs/configuration.md lists them.
class RAILYARD_API Config {
 public:
  static std::span<const Setting> settings();

  /// Reads `PROGRAM [EAL arguments --] [--NAME VALUE]...`.
  static Result<Config> from_arguments(int argc, const char* const* argv);

  /// Checks the value at once. A switch takes `true` or `false`.
  Status set(std::string_view name, std::string_view value);
  /// Takes from a YAML map each setting that has not been set yet.
  Status load(const std::string& yaml_file);

  [[nodiscard]] bool is_set(std::string_view name) const;
  /// The value that was set, else the default; empty for an unknown name.
  [[nodiscard]] std::string get(std::string_view name) const;

  /// Without the program's name. With any, the node has one worker per EAL lcore.
  void set_eal_arguments(std::vector<std::string> arguments) { eal_ = std::move(arguments); }
  [[nodiscard]] const std::vector<std::string>& eal_arguments() const { return eal_; }

 private:
  std::map<std::string, std::string, std::less<>> values_;
  std::vector<std::string> eal_;
};

}  // namespace railyard
