#pragma once

// The frames of a session, little-endian. docs/protocol.md explains them.

#include <cstdint>

#include "memory/key.hpp"
#include "pmd/rail.hpp"

namespace railyard::wire {

inline constexpr std::uint16_t oldest_version = 1;
inline constexpr std::uint16_t newest_version = 1;

/// What a credit stands for. A longer frame costs more.
inline constexpr std::size_t credit_size = pmd::standard_frame_size;
/// Each side has these when a lane opens, and never has to give them back.
inline constexpr unsigned base_credits = 8;
/// Keeps the 16-bit credit counts unambiguous.
inline constexpr unsigned max_credits = 16384;
/// A `get` or `put_from` costs a credit for each this many bytes that it asks to have moved.
inline constexpr std::size_t requested_bytes_per_credit = 32768;
constexpr unsigned surcharge(std::size_t requested_bytes) {
  return requested_bytes == 0
             ? 0
             : static_cast<unsigned>((requested_bytes - 1) / requested_bytes_per_credit);
}
/// A callee may end a session that has more calls than this unanswered.
inline constexpr unsigned max_open_calls = 8192;

enum class Kind : std::uint8_t {
  // Neither numbered nor paid for.
  ack = 1,
  close = 2,  ///< Close, text

  // Requests. The receiver may keep their credits for a while, so they cannot use the reserve.
  messages = 16,  ///< (Record, call number if it has one, payload padded to 8)...
  offer = 17,     ///< Offer
  put = 18,       ///< Data, bytes
  put_from = 19,  ///< Request, Piece...
  get = 20,       ///< Request, Piece...
  look_up = 21,   ///< KeyName

  // The rest is dealt with on arrival.
  hello = 32,  ///< the greeting
  welcome = 33,
  park = 34,
  parked = 35,
  stay = 36,
  give_back = 37,  ///< a 32-bit number of credits
  pull = 38,       ///< an offer's 32-bit number
  withdrawn = 39,  ///< the same: its tombstone
  chunk = 40,      ///< Data, bytes of an offered message
  get_data = 41,   ///< Data, bytes
  done = 42,       ///< Done
  grant = 43,      ///< Grant
  recall = 44,     ///< a pmd::GroupMask
  recalled = 45,
};

constexpr bool is_numbered(Kind kind) { return kind >= Kind::messages; }
constexpr bool is_request(Kind kind) { return is_numbered(kind) && kind < Kind::hello; }

namespace flag {
inline constexpr std::uint8_t ack_now = 1;  ///< a completion waits for this frame's delivery
inline constexpr std::uint8_t hungry = 2;   ///< the sender could use more credits
inline constexpr std::uint8_t last = 4;     ///< ends a put or get: answer with `done`
}  // namespace flag

/// Every count is cumulative, so that a lost or overtaken header costs nothing.
struct Header {
  std::uint32_t number;     ///< this frame's, or for an unnumbered one the next one's
  std::uint32_t received;   ///< every frame before this number has arrived
  std::uint32_t delivered;  ///< and every message before this one has been handled
  std::uint16_t credits;    ///< all that were ever granted
  Kind kind;
  std::uint8_t flags;
};
static_assert(sizeof(Header) == 16);

/// If checksums are on, each frame ends with the CRC-32C of all before it, and none has a tail.
using Trailer = std::uint32_t;

enum class RecordType : std::uint8_t { message = 1, barrier, call, reply };

constexpr bool has_call_number(RecordType type) { return type >= RecordType::call; }

struct Record {
  std::uint32_t size;
  HandlerId handler;
  RecordType type;
  /// In a reply, 0 or an `Errc`. The payload of `application` is a 32-bit code and a text.
  std::uint8_t status;
};
static_assert(sizeof(Record) == 8);

/// Announces a message that does not fit a frame. It is known by its frame's number.
struct Offer {
  Record record;
  std::uint64_t call;
  pmd::RemoteMemory source;  ///< with no rights if it must be pulled
};
static_assert(sizeof(Offer) == 40);

/// Where bytes belong, so that they can come in any order and by any lane.
struct Data {
  std::uint64_t id;       ///< the initiator's operation, or the offer
  std::uint64_t offset;   ///< into the message, the key's range or the segment
  std::uint64_t segment;  ///< `get_data` only
  KeyName key;            ///< `put` only
};
static_assert(sizeof(Data) == 48);

struct Request {
  std::uint64_t operation;
};

struct Piece {
  KeyName key;
  std::uint64_t offset;
  std::uint64_t size;
  /// The initiator's side: a `get` gives a segment and an offset to echo, and a `put_from` the key
  /// and address of exposed memory.
  std::uint64_t place;
  std::uint64_t place_offset;
};
static_assert(sizeof(Piece) == 56);

struct Done {
  enum class Verdict : std::uint8_t {
    complete,  ///< answers the frame marked `last`, unless that one failed
    failed,
    resend,  ///< a `put_from` could not be read: once complete, send it all in frames
  };

  std::uint64_t operation;
  Verdict verdict;
  std::uint8_t began;  ///< not 0 if the frame that failed had already moved bytes
  std::uint16_t reserved;
  std::uint32_t error;  ///< an `Errc`
};

/// Answers `look_up`. With no rights, the key can be used only through frames.
struct Grant {
  std::uint64_t key_id;
  std::uint64_t size;
  pmd::RemoteMemory memory;
};

struct Close {
  std::uint32_t error;  ///< an `Errc`
};

/// Whether `first` comes before `second`, among numbers that wrap.
constexpr bool before(std::uint32_t first, std::uint32_t second) {
  return static_cast<std::int32_t>(first - second) < 0;
}

}  // namespace railyard::wire
