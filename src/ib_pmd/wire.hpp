#pragma once

// What the driver tells its peers: a rail's metadata, and rdma_cm's private data.

#include <cstdint>
#include <optional>

#include <infiniband/verbs.h>

#include <railyard/result.hpp>

#include "base/codec.hpp"

namespace railyard::ib {

/// Only ports of one kind reach each other.
enum class Fabric : std::uint8_t { infiniband, roce_v1, roce_v2 };

struct Metadata {
  std::uint16_t port = 0;  ///< where rdma_cm listens
  Fabric fabric = Fabric::infiniband;

  [[nodiscard]] Buffer encode() const;
  static std::optional<Metadata> decode(Bytes bytes);
};

/// The private data of a request, and of its acceptance.
struct Offer {
  /// The largest that the sender allows.
  ibv_mtu mtu = IBV_MTU_4096;
  /// At most `pmd::max_ticket_size` bytes. A decoded one points into the input.
  Bytes ticket;

  [[nodiscard]] Buffer encode() const;
  static Result<Offer> decode(Bytes private_data);
};

/// The private data of a rejection. A long detail is cut short.
Buffer encode_refusal(const Error& error);
Error decode_refusal(Bytes private_data);

}  // namespace railyard::ib
