#pragma once

// What the driver tells its peers: a rail's metadata, and its terms in rdma_cm's private data.

#include <railyard/paths.hpp>

#include "ib_pmd/completion.hpp"
#include "pmd/offer.hpp"

namespace railyard::ib {

/// Only ports of one kind reach each other.
enum class Fabric : std::uint8_t { infiniband, roce_v1, roce_v2 };

enum class XrcMode : std::uint8_t { cannot, where_it_saves, always };

struct Metadata {
  std::uint16_t port = 0;  ///< where rdma_cm listens; 0 if it does not
  Fabric fabric = Fabric::infiniband;
  XrcMode xrc = XrcMode::cannot;
  std::uint32_t workers = 1;
  // The rest serves to connect without rdma_cm.
  std::uint64_t rail_id = 0;  ///< random; it names the rail in notes
  Gid gid{};
  std::uint16_t lid = 0;  ///< 0 on RoCE, like the two below
  std::uint16_t manager_lid = 0;
  std::uint8_t lmc = 0;
  std::array<std::uint8_t, 3> reserved{};

  [[nodiscard]] Buffer encode() const { return Encoder().put(*this).take(); }
  static std::optional<Metadata> decode(Bytes bytes) {
    return bytes.size() >= sizeof(Metadata) ? std::optional(load<Metadata>(bytes.data()))
                                            : std::nullopt;
  }
};

/// The numbers of queue pairs and of receive queues have 24 bits.
inline constexpr std::uint32_t number_mask = 0xff'ffff;

/// The terms of a request, and of its acceptance, in either port space.
struct [[gnu::packed]] CmTerms {
  [[nodiscard]] bool is_xrc() const { return port != 0; }
  [[nodiscard]] bool is_valid() const {
    return mtu >= IBV_MTU_256 && mtu <= IBV_MTU_4096 && (tag & token_flags) == 0;
  }

  /// The lane's token at the sender, or in the reciprocal exchange at the side that began.
  std::uint32_t tag = 0;
  /// The largest `ibv_mtu` that the sender allows.
  std::uint32_t mtu : 3 = IBV_MTU_4096;
  /// The acceptor is connecting back, for the other direction of an XRC lane.
  std::uint32_t reciprocal : 1 = 0;
  /// As in `pmd::Route`.
  std::uint32_t lane_index : 4 = 0;
  // The rest is 0 for RC.
  /// The XRC target queue pair that a SIDR request names, or that an acceptance has made.
  std::uint32_t target : 24 = 0;
  /// The sender's XRC receive queue.
  std::uint32_t srq : 24 = 0;
  /// The rdma_cm port on which the sender listens.
  std::uint16_t port = 0;
};

// How much private data rdma_cm carries, in the port space that carries less.
inline constexpr std::size_t request_room = 56;
inline constexpr std::size_t rejection_room = 136;
static_assert(pmd::offer_header_size + sizeof(CmTerms) + pmd::max_ticket_size <= request_room);
static_assert(pmd::short_refusal_size <= rejection_room && pmd::max_lanes_per_pair <= 16);

}  // namespace railyard::ib
