#pragma once

#include <cstdint>

#include <infiniband/verbs.h>

namespace railyard::ib {

/// A failed completion does not say what it was for, so its id must. The id of a send, read or
/// write is its number in its send queue. The id of a receive has this flag and its buffer's index,
/// and between them how often the buffer was reclaimed.
inline constexpr std::uint64_t receive_flag = std::uint64_t{1} << 63U;

/// A work completion, from verbs or from mlx5's own queue.
struct Completion {
  std::uint64_t id;
  std::uint32_t qp_num;
  ibv_wc_status status;
  // These two are set only for a receive that succeeded.
  std::uint32_t size;
  std::uint32_t token;
};

// A frame's immediate data is the token of its lane at the receiver, since XRC lanes share their
// queue pairs. Tokens are random multiples of four. The low bits mark a FIN, a lane's last packet.

inline constexpr std::uint32_t fin_flag = 1;
/// The FIN's lane ended for no fault of its rails.
inline constexpr std::uint32_t rail_ok_flag = 2;
inline constexpr std::uint32_t token_flags = fin_flag | rail_ok_flag;

/// Where a lane's requests go, beyond its queue pair.
struct Destination {
  std::uint32_t token = 0;
  std::uint32_t srq = 0;  ///< for XRC
};

}  // namespace railyard::ib
