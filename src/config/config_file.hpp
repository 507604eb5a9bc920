#pragma once

// The YAML of a configuration file: one map, of plain values and lists of them.

#include <string>
#include <vector>

#include <railyard/result.hpp>

namespace railyard {

struct ConfigEntry {
  std::string name;
  std::vector<std::string> items{};  ///< none for `name:` alone
  bool is_list = false;
  int line = 0;
};

/// Reads a file's entries. An error's detail begins with `PATH:LINE`.
Result<std::vector<ConfigEntry>> read_config_file(const std::string& path);
/// Whether the entry reads back the same once it is written. YAML holds only Unicode.
bool survives_formatting(const ConfigEntry& entry);
std::string format_config_file(const std::vector<ConfigEntry>& entries);

}  // namespace railyard
