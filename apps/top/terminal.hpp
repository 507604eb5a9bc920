#pragma once

#include <termios.h>

#include <optional>
#include <span>
#include <string>

#include "base/immovable.hpp"
#include "top/grid.hpp"

namespace railyard::apps::top {

/// Standard output as a whole screen, and standard input key by key, for as long as it lives.
class Terminal : Immovable {
 public:
  /// Whether standard output is a terminal that can move its cursor.
  static bool is_present();
  /// What standard output can show now, terminal or not.
  static Style style();
  static std::size_t rows();

  Terminal();
  ~Terminal();

  [[nodiscard]] bool has_keys() const { return before_.has_value(); }
  /// The lines must fit.
  static void draw(std::span<const std::string> lines);

 private:
  std::optional<termios> before_;
};

}  // namespace railyard::apps::top
