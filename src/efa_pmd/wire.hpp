#pragma once

// The driver's wire formats, which are little-endian. docs/protocol.md explains them.

#include <array>
#include <compare>
#include <cstdint>

#include <railyard/result.hpp>

#include "base/codec.hpp"

namespace railyard::efa {

/// A device's address.
using Gid = std::array<std::uint8_t, 16>;

struct QueueAddress {
  std::uint32_t qkey = 0;
  std::uint32_t number = 0;

  bool operator==(const QueueAddress&) const = default;
};

/// Where a rail's manager queue pair is.
struct ManagerAddress {
  Gid gid{};
  QueueAddress queue{};

  bool operator==(const ManagerAddress&) const = default;
};

/// It is the same in every run, so that a node that has restarted hears its peers and can say so.
inline constexpr std::uint32_t manager_qkey = 0x5259;

/// A rail, as discovery describes it.
struct Metadata {
  ManagerAddress manager{};
  std::uint64_t incarnation = 0;  ///< of the rail; 0 if any will do
};

// The packets between managers.

struct Versions {
  std::uint8_t oldest = 1;
  std::uint8_t newest = 1;

  [[nodiscard]] bool has(std::uint8_t version) const {
    return oldest <= version && version <= newest;
  }
};

enum class PacketKind : std::uint8_t {
  probe = 1,
  probe_answer,
  message,  ///< a `MessageType`, and what goes with it
  ack,
  reset,  ///< the sender knows no such channel
};

inline constexpr std::uint32_t packet_magic = 0x4645'5952;  // "RYEF"

/// Begins every packet, in every version.
struct ControlHeader {
  std::uint32_t magic = packet_magic;
  std::uint8_t version = 0;
  PacketKind kind{};
  Versions speaks{};
  ManagerAddress from{};  ///< a completion names only senders that have an address handle
  std::uint64_t from_incarnation = 0;
  std::uint64_t to_incarnation = 0;
  /// The channel as its receiver numbers it: even on the side that opened it, and one more on the
  /// other.
  std::uint64_t channel = 0;
  std::uint32_t number = 0;    ///< of a message
  std::uint32_t received = 0;  ///< how many messages the sender has had
};
static_assert(sizeof(ControlHeader) == 64);

inline constexpr std::size_t packet_size = 2048;
inline constexpr std::size_t max_message_size = packet_size - sizeof(ControlHeader);

/// The first byte of a message. Unknown ones are skipped.
enum class MessageType : std::uint8_t {
  request = 1,  ///< begins a lane: the connector's offer
  answer = 2,   ///< the acceptor's offer, or a refusal
  hold = 4,     ///< the sender has no copy under way: hold a handle for it, and say where copies go
  held = 5,     ///< the `QueueAddress` for copies
  recall = 6,   ///< the handle is wanted for another peer
  released = 7,
  closed = 8,  ///< `Fin`
  ping = 9,

  stream = 32,  ///< begins a byte stream
  bytes = 33,
  end = 34,

  lane_query = 48,  ///< begins a question: has the receiver still a lane with this `u32` token?
  lane_present = 49,
  lane_absent = 50,
};

/// What a device, and the library above it, can do.
struct DeviceCaps {
  std::uint8_t reads = 0;
  std::uint8_t writes = 0;
  std::uint16_t part = 0;  ///< the PCI device id
};

/// A packet between workers whose token has this bit is a `ReadRequest`, and not a frame.
inline constexpr std::uint32_t read_request_flag = 1;

/// The terms of a lane's handshake.
struct LaneOffer {
  [[nodiscard]] bool is_valid() const { return (token & read_request_flag) == 0; }

  /// The lane's name at the sender, which is each frame's immediate data. It is random and even.
  std::uint32_t token = 0;
  QueueAddress frames{};
  DeviceCaps caps{};
};
static_assert(sizeof(LaneOffer) == 16);

struct Fin {
  Errc code = Errc::peer_lost;  ///< the other end should close with this code
  std::uint8_t quiet = 0;  ///< 1: no copy of the sender's can still reach the receiver's memory
  std::uint8_t batch = 0;  ///< with `mapping_failed`: the batch whose source could not be read
};

// The packets between workers.

/// Emulates an RDMA write by asking its target to read.
struct ReadRequest {
  enum class Kind : std::uint32_t {  // NOLINT(performance-enum-size)
    read = 1,                        ///< `ReadSegment`s follow
    done,
  };

  Kind kind{};
  std::uint32_t batch = 0;
};

struct ReadSegment {
  std::uint64_t source = 0;
  std::uint64_t destination = 0;
  std::uint32_t source_rkey = 0;
  std::uint32_t destination_lkey = 0;
  std::uint64_t size = 0;
};
static_assert(sizeof(ReadSegment) == 32);

/// For emulated writes each end needs both of a registration's keys, so they travel together.
constexpr std::uint64_t join_keys(std::uint32_t lkey, std::uint32_t rkey) {
  return std::uint64_t{lkey} << 32U | rkey;
}
constexpr std::uint32_t lkey_of(std::uint64_t keys) {
  return static_cast<std::uint32_t>(keys >> 32U);
}
constexpr std::uint32_t rkey_of(std::uint64_t keys) { return static_cast<std::uint32_t>(keys); }

}  // namespace railyard::efa
