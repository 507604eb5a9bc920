#pragma once

// What the provider offers, and `fi_getinfo`, which holds that against an application's hints.

#include <cstddef>
#include <cstdint>

#include <rdma/fabric.h>

#include <railyard/types.hpp>

namespace railyard::ofi {

inline constexpr std::size_t inject_size = small_message_size;
/// The operations that a session accepts beyond `queue-depth`, unless `backlog` is set.
inline constexpr std::size_t queue_size = 16384;

/// Untagged messages are matched as tagged ones that have this bit, so no application's tag may.
inline constexpr std::uint64_t untagged_bit = std::uint64_t{1} << 63U;
/// Completion data has the bits below this one, which says whether a message has any.
inline constexpr std::uint64_t has_data_bit = std::uint64_t{1} << 32U;

inline constexpr std::uint64_t transmit_flags = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE |
                                                FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE |
                                                FI_MATCH_COMPLETE;
inline constexpr std::uint64_t receive_flags = FI_COMPLETION | FI_MULTI_RECV;

/// It starts no node, since every libfabric program on the host calls it.
int get_info(std::uint32_t version, const char* host, const char* service, std::uint64_t flags,
             const fi_info* hints, fi_info** result);

}  // namespace railyard::ofi
