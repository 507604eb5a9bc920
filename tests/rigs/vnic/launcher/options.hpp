// The command line of tools/vnic.
#pragma once

#include <set>

#include "core/fabric.hpp"
#include "launcher/hardware.hpp"

namespace vnic {

struct Options {
  enum class Action : std::uint8_t {
    run,
    cut,
    pause,
    restore,
    port_down,
    port_up,
    remove,
    add,
    stats,
    help
  };

  static const char* const usage;

  /// Throws std::invalid_argument, with the cause and the remedy.
  Options(int count, char** words);

  /// `devices` as the options change them. For a new host, pass none.
  [[nodiscard]] std::vector<Hardware> apply_to(std::vector<Hardware> devices) const;

  Action action = Action::run;
  Settings settings;
  std::string target;  // the device that the action is for, or "all"
  std::optional<std::chrono::milliseconds> pause_time;
  char** command = nullptr;

 private:
  void set(std::string_view option, const std::string& value);
  void check_model(Model model) const;
  void choose(Action chosen);

  std::set<std::string_view> given_;
  std::optional<Model> model_;
  std::optional<std::uint32_t> device_count_;
  /// Each with one value for all devices, or one for each.
  std::vector<std::pair<const HardwareOption*, std::vector<std::string>>> hardware_;
  std::vector<std::string> absent_;
  std::vector<std::string> names_;
  std::vector<std::string> addresses_;
};

inline constexpr std::array<std::string_view, 2> model_names{"efa", "mlx5"};

inline std::string_view name_of(Model model) {
  return model_names.at(static_cast<std::size_t>(model));
}

}  // namespace vnic
