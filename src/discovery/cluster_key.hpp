#pragma once

#include <array>
#include <initializer_list>
#include <string>

#include <railyard/result.hpp>

namespace railyard {

using Digest = std::array<std::byte, 32>;

/// Keyed BLAKE2b. Each use has its own `label`, so that no result can stand in for another.
Digest authenticate(const Digest& key, std::string_view label, std::initializer_list<Bytes> parts);
/// In constant time.
bool same_secret(Bytes first, Bytes second);

/// The secret that a cluster's nodes share, from any text or bytes that are long enough.
Result<Digest> cluster_key_from(std::string_view secret, std::string_view source = "the key");
/// The first line that is neither blank nor a `#` comment; of a binary file, all of it.
Result<Digest> read_cluster_key(const std::string& path);
/// Reads `railyard/key` in the user's configuration folder, making it first if it is missing.
Result<Digest> default_cluster_key();

}  // namespace railyard
