#pragma once

#include <bitset>
#include <memory>
#include <optional>

#include "discovery/handshake.hpp"

namespace railyard {

/// What the two ends of a new lane show each other. Its MAC ties it to one discovery exchange, and
/// its epoch is good only once.
struct Ticket {
  static constexpr std::uint16_t any_worker = UINT16_MAX;

  std::uint16_t connector_worker : 11 = 0;
  std::uint16_t in_clear : 1 = 0;    ///< the lane is not to be encrypted
  std::uint16_t lane_index : 4 = 0;  ///< among the session's lanes on this pair of rails
  std::uint16_t acceptor_worker = any_worker;
  std::uint16_t connector_rail = 0;  ///< a rail's `id`
  std::uint16_t acceptor_rail = 0;
  std::uint64_t exchange = 0;
  std::uint32_t epoch = 0;    ///< the lane's number
  std::uint32_t session = 0;  ///< 0 probes the slow path

  [[nodiscard]] Buffer sign(const Digest& secret, Side signer) const;
  /// Decodes a ticket without checking it, in order to find its exchange.
  static std::optional<Ticket> peek(Bytes signed_ticket);
  static std::optional<Ticket> verify(Bytes signed_ticket, const Digest& secret, Side signer);
};

/// The epochs that an exchange has used. Lanes may arrive somewhat out of order.
class EpochWindow {
 public:
  /// Marks an epoch as used. It fails if the epoch was used before, or is too old to tell.
  [[nodiscard]] bool use(std::uint32_t epoch);

 private:
  static constexpr std::size_t width = 4096;

  std::uint32_t newest_ = 0;
  /// Which epochs are used, by distance from the newest. It is null while all have come in order,
  /// as they do from most peers.
  std::unique_ptr<std::bitset<width>> used_;
};

}  // namespace railyard
