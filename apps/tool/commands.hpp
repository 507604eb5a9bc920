#pragma once

// The commands of `railyard`, one to a file.

#include "common/command_line.hpp"

namespace railyard::apps {

inline constexpr Option peer_argument{.names = "PEER",
                                      .placeholder = "",
                                      .help = "HOST[:PORT], or a NID such as 10.0.0.5@o2ib1",
                                      .required = true};

Command ping_command();
Command discover_command();
Command status_command();
Command top_command();
Command config_command();
Command net_command();
Command fault_command();
Command cp_command();
Command topo_command();
Command paths_command();
Command doctor_command();

}  // namespace railyard::apps
