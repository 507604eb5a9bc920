#pragma once

// What the driver tells its peers: a rail's metadata, and rdma_cm's private data.

#include <cstdint>
#include <optional>

#include <infiniband/verbs.h>

#include <railyard/paths.hpp>
#include <railyard/result.hpp>

#include "base/codec.hpp"

namespace railyard::ib {

/// Only ports of one kind reach each other.
enum class Fabric : std::uint8_t { infiniband, roce_v1, roce_v2 };

enum class XrcMode : std::uint8_t { cannot, where_it_saves, always };

struct Metadata {
  std::uint16_t port = 0;  ///< where rdma_cm listens; 0 if it does not
  Fabric fabric = Fabric::infiniband;
  XrcMode xrc = XrcMode::cannot;
  // The rest serves to connect without rdma_cm.
  std::uint64_t rail_id = 0;  ///< random; it names the rail in notes
  Gid gid{};
  std::uint16_t lid = 0;  ///< 0 on RoCE, like the two below
  std::uint8_t lmc = 0;
  std::uint16_t manager_lid = 0;

  [[nodiscard]] Buffer encode() const;
  static std::optional<Metadata> decode(Bytes bytes);
};

/// The private data of a request, and of its acceptance, in either port space.
struct Offer {
  bool xrc = false;
  /// The acceptor is connecting back, for the other direction of an XRC lane.
  bool reciprocal = false;
  /// The largest MTU that the sender allows.
  ibv_mtu mtu = IBV_MTU_4096;
  /// The rdma_cm port on which the sender listens.
  std::uint16_t port = 0;
  /// The lane's token at the sender, or in the reciprocal exchange at the side that began.
  std::uint32_t tag = 0;
  /// The XRC target queue pair that a SIDR request names, or that an acceptance has made.
  std::uint32_t target = 0;
  /// The sender's XRC receive queue.
  std::uint32_t srq = 0;
  /// It has at most `pmd::max_ticket_size` bytes. A decoded ticket points into the input.
  Bytes ticket{};
  /// As in `pmd::Route`.
  unsigned lane_index = 0;

  [[nodiscard]] Buffer encode() const;
  static Result<Offer> decode(Bytes private_data);
};

/// The private data of a rejection. A long detail is cut short.
Buffer encode_refusal(const Error& error);
/// Gives nothing if the data is only padding, which means that the peer's kernel refused.
std::optional<Error> decode_refusal(Bytes private_data);

}  // namespace railyard::ib
