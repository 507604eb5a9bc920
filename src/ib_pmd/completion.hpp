#pragma once

#include <cstdint>

#include "verbs/receive_pool.hpp"

namespace railyard::ib {

// The id of a send, read or write is its number in its send queue.
using verbs::receive_flag;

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
