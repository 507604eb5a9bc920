// The options that describe a host's devices.
#pragma once

#include <charconv>
#include <string_view>

#include "core/host.hpp"

namespace vnic {

struct HardwareOption {
  static const HardwareOption* find(std::string_view name);

  std::string_view name;
  bool takes_value;
  std::optional<Model> only_for;
  /// Throws std::invalid_argument, with the cause and the remedy.
  void (*set)(Hardware& device, std::string_view option, std::string_view value);
};

/// A device for which no option has been given.
Hardware plain_device(Model model);

inline void expect(bool condition, const std::string& complaint) {
  if (!condition) {
    throw std::invalid_argument(complaint);
  }
}

template <class T>
T number_in(std::string_view option, std::string_view text, T least, T most) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  expect(error == std::errc() && end == text.end() && value >= least && value <= most,
         std::string(option) + " takes a number from " + std::to_string(least) + " to " +
             std::to_string(most) + ", not '" + std::string(text) + "'");
  return value;
}

}  // namespace vnic
