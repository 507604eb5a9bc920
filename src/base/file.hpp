#pragma once

#include <filesystem>
#include <string>

#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

/// Reads a whole file, and refuses one of more than `limit` bytes without reading the rest.
Result<std::string> read_small_file(const std::string& path, std::size_t limit);

/// Returns `$HOME`, or else the home folder in the password file.
std::filesystem::path home_folder();
/// Takes `~/` for the home folder, and a relative path from `folder` or the working directory.
std::string absolute_path(std::string_view path, const std::filesystem::path& folder);

}  // namespace railyard
