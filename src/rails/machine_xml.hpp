#pragma once

#include <string>
#include <string_view>

#include <railyard/result.hpp>

#include "rails/machine.hpp"

namespace railyard::topo {

/// Reads what hwloc 1, 2 or 3 exports. hwloc's own reader trusts its input, and may crash on a
/// damaged file.
Result<Machine> parse_machine_xml(std::string_view xml);
Result<Machine> read_machine_file(const std::string& path);

}  // namespace railyard::topo
