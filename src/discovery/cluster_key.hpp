#pragma once

#include <string>
#include <vector>

#include <railyard/result.hpp>

#include "base/crypto.hpp"

namespace railyard {

inline constexpr std::size_t most_keys = 16;

/// The secrets that a cluster's nodes share. A node shows the first, and accepts any.
using ClusterKeys = std::vector<Digest>;

/// Text gives a key for each line that is more than a `#` comment. Anything else is one key.
Result<ClusterKeys> parse_cluster_keys(std::string_view content, std::string_view source);
Result<ClusterKeys> read_cluster_keys(const std::string& path);
/// The path of `railyard/key` in the user's configuration folder.
std::string default_key_path();
/// Returns `default_key_path`, after making a key there if there is none.
Result<std::string> default_key_file();

}  // namespace railyard
