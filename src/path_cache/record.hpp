#pragma once

// A PathRecord's 64 bytes, which the SA, rdma_cm and other nodes of the host all take.

#include <span>
#include <vector>

#include <infiniband/sa.h>

#include <railyard/paths.hpp>

#include "base/codec.hpp"

namespace railyard::path_cache {

inline constexpr std::size_t record_size = sizeof(ibv_path_record);
static_assert(record_size == 64);
/// Higher LIDs are those of multicast groups.
inline constexpr std::uint16_t last_unicast_lid = 0xbfff;

/// Drops the top bit, which is the kind of membership.
constexpr std::uint16_t partition_of(std::uint16_t pkey) { return pkey & 0x7fffU; }

Gid gid_from(const ibv_gid& raw);
ibv_gid raw_gid(const Gid& gid);

ibv_path_record raw_record(const PathRecord& record);
void put_records(Encoder& encoder, std::span<const PathRecord> records);
/// Appends the records of `bytes`, one every `stride` bytes. Fails if one is cut short, does not
/// start at `source`, or cannot be a path.
Status take_records(Bytes bytes, std::size_t stride, const Gid& source,
                    std::vector<PathRecord>& records);

}  // namespace railyard::path_cache
