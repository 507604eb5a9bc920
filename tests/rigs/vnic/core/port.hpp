// The addresses and the link of an mlx5 port, on InfiniBand or RoCE.
#pragma once

#include <bit>

#include "core/host.hpp"

namespace vnic {

/// How a packet is framed and addressed. Both ends of a connection must agree.
enum class Framing : std::uint8_t { infiniband, v1_link_local, v2_link_local, v1_ipv4, v2_ipv4 };

inline bool has_ipv4(Framing framing) { return framing >= Framing::v1_ipv4; }
inline bool is_v2(Framing framing) {
  return framing == Framing::v2_link_local || framing == Framing::v2_ipv4;
}

struct Port {
  static constexpr std::uint32_t roce_gids = 32;
  static constexpr std::uint32_t most_gid_holes = roce_gids - 4;

  static bool holds_ipv4(const Gid& gid) {
    return std::equal(gid.begin(), gid.end() - 4, gid_of({}, Framing::v2_ipv4).begin());
  }

  /// The device that a GID of this framing names, if it is well formed.
  static std::optional<Place> named_by(const Gid& gid, Framing framing) {
    if (!has_ipv4(framing)) {
      return Place::of(gid);
    }
    return holds_ipv4(gid) ? Place::of_ip(be32toh(read_as<std::uint32_t>(bytes_of(gid).last(4))))
                           : std::nullopt;
  }

  static Gid gid_of(Place place, Framing framing) {
    if (!has_ipv4(framing)) {
      return place.gid();
    }
    return std::bit_cast<Gid>(std::array{0U, 0U, htobe32(0xffff), htobe32(place.ip())});
  }

  [[nodiscard]] std::uint32_t gid_count() const { return hardware.roce ? roce_gids : 1; }
  /// The entry that rdma_cm sends from.
  [[nodiscard]] std::uint32_t cm_gid_index() const {
    return hardware.roce ? 3 + hardware.gid_holes : 0;
  }
  /// None where the table of GIDs is empty.
  [[nodiscard]] std::optional<Framing> framing_at(std::uint32_t index) const {
    if (!hardware.roce) {
      return index == 0 ? std::optional(Framing::infiniband) : std::nullopt;
    }
    if (index < 2) {
      return index == 0 ? Framing::v1_link_local : Framing::v2_link_local;
    }
    if (hardware.ip && cm_gid_index() - index < 2) {
      return index == cm_gid_index() ? Framing::v2_ipv4 : Framing::v1_ipv4;
    }
    return std::nullopt;
  }

  [[nodiscard]] std::uint16_t lid() const { return hardware.roce ? 0 : place.lid(); }
  [[nodiscard]] std::uint64_t guid() const {
    const Gid gid = place.gid();
    return read_as<std::uint64_t>(bytes_of(gid).last(8));
  }
  [[nodiscard]] std::uint64_t node_guid() const { return hardware.virtual_function ? 0 : guid(); }

  [[nodiscard]] bool has_interface() const { return hardware.ip || hardware.roce; }
  [[nodiscard]] std::string interface() const {
    const char* const ethernet = hardware.bond_members > 0 ? "bond" : "roce";
    return (hardware.roce ? ethernet : "ib") + std::to_string(place.device);
  }
  /// Above those of the machine's real interfaces.
  [[nodiscard]] unsigned interface_index() const { return 1'000'000U + place.device; }

  /// The active one, in bytes.
  [[nodiscard]] std::uint32_t mtu() const {
    return hardware.mtu.value_or(hardware.roce ? 1024 : 4096);
  }
  /// As `ibv_mtu` numbers it.
  [[nodiscard]] std::uint8_t mtu_code() const {
    return static_cast<std::uint8_t>(std::countr_zero(mtu() / 128));
  }
  /// Of one member, if it is a bond.
  [[nodiscard]] unsigned gigabits() const { return 100U << static_cast<unsigned>(hardware.speed); }

  Place place;
  const Hardware& hardware;
};

}  // namespace vnic
