#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/codec.hpp"

namespace railyard::shm {

/// Where a rail listens: its metadata in discovery.
struct Address {
  std::uint64_t id = 0;
  /// Names the boot and the network namespace, outside which the socket cannot be seen. Empty if
  /// /proc does not tell.
  std::string place;

  /// Makes a new address in the calling thread's network namespace.
  static Address generate();
  static std::optional<Address> decode(Bytes metadata);
  [[nodiscard]] Buffer encode() const;
  /// The name is derived from `id`, so that a peer cannot point us at another program's socket.
  [[nodiscard]] std::string socket_name() const;
};

}  // namespace railyard::shm
