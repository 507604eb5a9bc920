#pragma once

// The management datagrams (MADs) that pass between a port and the subnet administrator (SA), from
// chapters 13 to 15 of the InfiniBand Architecture Specification, volume 1.

#include <optional>
#include <vector>

#include "path_cache/record.hpp"

namespace railyard::path_cache {

inline constexpr std::size_t mad_size = 256;

enum class Trap : std::uint8_t { in_service = 64, out_of_service = 65 };

// Requests. An answer carries its request's `id`.

/// Asks for the paths to `destination`, or to everywhere.
Buffer ask_for_paths(std::uint32_t id, const Gid& source, const std::optional<Gid>& destination,
                     unsigned paths_per_dest);
Buffer ask_to_subscribe(std::uint32_t id, Trap trap, bool subscribe);
Buffer ask_for_subscriptions(std::uint32_t id, const Gid& subscriber);
/// Asks what the SA can do, which costs it nothing and which it tells anyone.
Buffer ask_for_class_info(std::uint32_t id);

/// Gives nothing if `mad` is too short to have an id.
std::optional<std::uint32_t> id_of(Bytes mad);
bool is_answer(Bytes mad);

// Answers. They fail with `Errc::rejected` if the SA says no, and otherwise if they are malformed
// or it is busy.

Result<std::vector<PathRecord>> read_paths(Bytes mad, const Gid& source,
                                           const std::optional<Gid>& destination);
Status read_subscription(Bytes mad);
Status read_class_info(Bytes mad);
/// Whether the port is subscribed to both traps.
Result<bool> read_subscriptions(Bytes mad);

struct Notice {
  Trap trap;
  Gid gid;
};

/// Gives nothing unless `mad` is a Report of one of the two traps.
std::optional<Notice> read_notice(Bytes mad);
/// Gives nothing unless `mad` is a Report.
std::optional<Buffer> acknowledge_report(Bytes mad);

}  // namespace railyard::path_cache
