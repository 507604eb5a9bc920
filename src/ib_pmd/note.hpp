#pragma once

#include "ib_pmd/bring_up.hpp"

namespace railyard::ib {

/// The little-endian header of what two rails tell each other over discovery. A message of the
/// handshake follows it, in which a scout's answer has no ticket.
struct Note {
  enum class Kind : std::uint8_t { request = 1, answer, closed, scout };

  /// Makes the answer, which describes the same path from its other end.
  [[nodiscard]] Note reply() const;
  void send(pmd::RailContext& context, std::uint64_t node, Bytes message = {}) const;

  /// Fills in the sender's end.
  void describe(const LocalEnd& local, const QueuePair& own);
  /// The way from the sender's port to `destination`.
  [[nodiscard]] ibv_ah_attr way_to(const Gid& destination, const LocalEnd& local,
                                   const ibv_port_attr& port) const;
  /// Connects `own_pair`, which `own` describes, to the sender's queue pair.
  Status connect(const LocalEnd& local, const QueuePair& own_pair, const Note& own) const;

  std::uint64_t to = 0;  ///< a `Metadata::rail_id`
  std::uint64_t from = 0;
  Gid gid{};                  ///< the sender's
  std::uint32_t tag = 0;      ///< the lane's token at the sender
  std::uint32_t answers = 0;  ///< the request's tag
  std::uint32_t pair = 0;
  std::uint32_t psn = 0;
  std::uint16_t slid = 0;
  std::uint16_t dlid = 0;
  std::uint16_t pkey = 0;
  Kind kind{};
  std::uint8_t mtu = 0;
  std::uint8_t sl = 0;
  std::uint8_t rate = 0;
  std::uint8_t hop_limit = 0;
  std::uint8_t traffic_class = 0;
  std::uint8_t reads_served = 0;
  std::uint8_t lane_index = 0;
  std::uint16_t reserved = 0;
};
static_assert(sizeof(Note) == 64);

struct PkeyEntry {
  std::uint16_t index;
  std::uint16_t pkey;
};
/// Finds the entry of the port's table to use for the wanted partition.
Result<PkeyEntry> find_pkey(const LocalEnd& local, const ibv_port_attr& port, std::uint16_t wanted);

}  // namespace railyard::ib
