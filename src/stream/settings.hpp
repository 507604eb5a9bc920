#pragma once

#include <railyard/types.hpp>

namespace railyard {

/// docs/configuration.md gives their meanings and defaults.
struct SessionSettings {
  unsigned credits = 0;
  unsigned credit_pool = 0;
  unsigned credit_high_water_percent = 0;
  unsigned credit_reserve = 0;
  unsigned queue_depth = 0;
  unsigned operations = 0;
  std::size_t send_budget = 0;
  std::size_t receive_budget = 0;
  std::size_t max_message_size = 0;
  Duration close_timeout{};
  Duration fence_timeout{};
  Duration idle_timeout{};  ///< zero: never
  Duration tick{};          ///< how often an open session reports life and looks for idleness
  unsigned grants = 4096;   ///< how many of the peer's keys a lane remembers how to reach
  unsigned backlog = 0;
};

}  // namespace railyard
