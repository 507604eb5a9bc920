// What EFA models say to each other. It is not the real wire format.
#pragma once

#include "core/wire.hpp"
#include "efa/descriptors.hpp"

namespace vnic::efa {

/// The header. Each request is answered with a copy that has another kind and a status.
struct Packet {
  enum class Kind : std::uint8_t {
    send,
    read,    // a piece
    write,   // a piece
    notice,  // the immediate of a write, once every piece has landed
    answer,
    lost,  // the request met a cut. Hardware would notice by a timer, and send it again
  };

  std::uint64_t work;  // rises in the order of posting
  Buffer remote;       // the whole operation
  std::uint32_t offset;
  std::uint32_t length;
  std::uint32_t qkey;
  std::uint32_t immediate;
  Place from;
  Place to;
  std::uint16_t from_qp;
  std::uint16_t to_qp;
  std::uint32_t flight_us;
  Kind kind;
  Kind asked;
  Status status;
  bool reliable;
  bool has_immediate;
  std::array<std::uint8_t, 3> padding;
};
static_assert(std::has_unique_object_representations_v<Packet> &&
              sizeof(Packet) <= Wire::max_header);

}  // namespace vnic::efa
