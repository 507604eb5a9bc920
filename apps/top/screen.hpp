#pragma once

#include <cstdint>
#include <string>

#include <railyard/result.hpp>

#include "top/view.hpp"

namespace railyard::apps::top {

struct Watch {
  std::string node_name;
  Duration interval{};
  std::uint64_t frames = 0;  ///< with rates; 0 for no end
};

/// Takes over the terminal until the user ends it. `view` has had its first update.
Status show_on_screen(const Watch& watch, View view);

}  // namespace railyard::apps::top
