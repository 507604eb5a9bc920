#pragma once

#include <string>
#include <vector>

#include "pmd/rail.hpp"

namespace railyard {

struct VersionRange {
  std::uint16_t oldest = 0;
  std::uint16_t newest = 0;
};

/// What a node says about itself when it is pinged.
struct NodeInfo {
  std::uint64_t incarnation = 0;
  VersionRange versions{};
  std::uint16_t workers = 0;
  bool checksums = false;
  bool allows_clear = false;  ///< it runs with `encrypt` off
  std::uint64_t max_message_size = 0;
  std::string name{};
  std::string address{};
  std::vector<pmd::RailInfo> rails{};
  /// The two ends of the discovery connection as the sender sees them, its own first. They reveal
  /// address translation and proxies. Discovery fills them in.
  std::string channel_end{};
  std::string channel_far_end{};

  [[nodiscard]] Buffer encode() const;
  /// Skips what a later release may add: fields at the end, and rails on nets of a new kind.
  static Result<NodeInfo> decode(Bytes bytes);
};

/// Lists each rail's NID, and whether it is down, for an error message.
std::string list_nids(std::span<const pmd::RailInfo> rails);

}  // namespace railyard
