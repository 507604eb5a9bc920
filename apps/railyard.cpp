// railyard: the operator's tool.

#include <array>

#include "tool/commands.hpp"

int main(int argc, char** argv) {
  using namespace railyard::apps;
  const std::array commands = {ping_command(),   discover_command(), status_command(),
                               top_command(),    net_command(),      fault_command(),
                               cp_command(),     topo_command(),     paths_command(),
                               config_command(), doctor_command()};
  return run_program(
      "railyard",
      "Looks at Railyard nodes, changes their rails, and copies files between them.\n"
      "Each command has its own --help.",
      commands, argc, argv);
}
