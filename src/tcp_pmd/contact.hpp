#pragma once

// Where a rail takes connections: the metadata that it advertises, and how a peer reads that.

#include "base/interfaces.hpp"
#include "pmd/rail.hpp"

namespace railyard::tcp {

/// A rail's metadata.
struct Contact {
  enum class Kind : std::uint8_t {
    none,            ///< it only connects
    as_discovered,   ///< wherever the peer reached the discovery listener
    discovery_port,  ///< at its own address, through the discovery listener
    own_port,
  };

  Kind kind = Kind::none;
  std::uint16_t port = 0;
  /// Where it also listens by its own interface alone, if it shares its subnet with another.
  std::uint16_t pinned_port = 0;

  [[nodiscard]] Buffer encode() const;
  /// What cannot be understood becomes `Kind::none`.
  static Contact decode(Bytes metadata);
};

/// The addresses at which the rail `from` may reach a peer's rail, in the order to try them. `own`
/// lists all of this host's interfaces.
std::vector<SocketAddress> destinations_of(const pmd::RailInfo& peer, const pmd::Route& route,
                                           const Interface& from, std::span<const Interface> own);

/// Implements `pmd::Rail::distance_to` for one destination.
std::optional<unsigned> distance_between(const Interface& from, const SocketAddress& to,
                                         const pmd::Route& route, std::span<const Interface> own);

}  // namespace railyard::tcp
