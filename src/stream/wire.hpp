#pragma once

// The frames of a session, little-endian. docs/protocol.md explains them.

#include <array>
#include <cstdint>

#include <railyard/atomic.hpp>

#include "memory/key.hpp"
#include "pmd/rail.hpp"

namespace railyard::wire {

inline constexpr std::uint16_t oldest_version = 2;
inline constexpr std::uint16_t newest_version = 2;

/// The body that one credit pays for. With a header and a checksum it fits any lane.
inline constexpr std::size_t credit_size = pmd::standard_frame_size - 24;
/// Each side has this many credits when a session opens, and never has to give them back.
inline constexpr unsigned base_credits = 8;
/// This limit keeps the 16-bit credit counts unambiguous.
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
/// A receiver may end a session that has more tagged offers than this waiting for receives.
inline constexpr unsigned max_tag_offers = 16384;
inline constexpr std::size_t most_tags_in_a_frame = 1024;

enum class Kind : std::uint8_t {
  // These frames have no number, and cost no credit.
  ack = 1,       ///< nothing; or Ack, bitmap, padding
  close = 2,     ///< Close, text
  probe = 3,     ///< Probe, padding
  fragment = 4,  ///< Fragment, bytes; under the number of the frame that they are part of

  // Requests. The receiver may keep their credits for a while, so they cannot use the reserve.
  messages = 16,    ///< (Record, call number if it has one, payload padded to 8)...
  offer = 17,       ///< Offer
  put = 18,         ///< Data, bytes
  put_from = 19,    ///< Request, Piece...
  get = 20,         ///< Request, Piece...
  look_up = 21,     ///< LookUp
  put_shared = 22,  ///< Request, Share, Piece...
  atomics = 27,     ///< Atomic...

  // The remaining kinds are dealt with on arrival, whatever their order.
  hello = 32,  ///< the greeting
  welcome = 33,
  fence = 34,      ///< Fence
  fenced = 35,     ///< a lane's 32-bit number: nothing can land through it any more
  give_back = 37,  ///< a 32-bit number of credits
  pull = 38,       ///< an offer's 32-bit number; for one `by_put`, a key to put it to
  withdrawn = 39,  ///< Withdrawn
  chunk = 40,      ///< Data, bytes of an offered message
  get_data = 41,   ///< Data, bytes
  done = 42,       ///< Done
  grant = 43,      ///< Grant; for device memory on this host, Share
  recall = 44,     ///< a pmd::GroupMask, and the 64-bit ids of single keys
  recalled = 45,
  filled = 46,        ///< the 32-bit number of an offer `by_put`: all its bytes are there
  lane_request = 47,  ///< LaneRequest
  nack = 48,          ///< Nack...
  draining = 49,      ///< the sender is shutting down, and refuses new calls
  tag_pause = 50,     ///< a 32-bit 1: offer all tagged messages from now on; or 0: no longer
  tag_paused = 51,    ///< answers a 1: no tagged message that follows is whole
  tag_ask = 52,       ///< tags, of messages that there is no room to offer
  tag_permit = 53,    ///< those that are expected; with none or any, the others may be asked again
  fetched = 54,       ///< Fetched...
  extents = 55,       ///< a lane's 64-bit number, Extent...
};

constexpr bool is_numbered(Kind kind) { return kind >= Kind::messages; }
constexpr bool is_request(Kind kind) { return is_numbered(kind) && kind < Kind::hello; }

constexpr bool is_data(Kind kind) {
  return kind == Kind::put || kind == Kind::chunk || kind == Kind::get_data;
}

namespace flag {
inline constexpr std::uint8_t ack_now = 1;  ///< a completion, or a lane's timing, waits for it
inline constexpr std::uint8_t credit_request = 2;  ///< the sender could use more credits
inline constexpr std::uint8_t last = 4;            ///< ends a put or get: answer with `done`
/// A replay of bulk data whose source has been taken back: a 64-bit size stands for the bytes.
inline constexpr std::uint8_t tombstone = 8;
/// An offer from device memory, which its sender puts instead of sending chunks.
inline constexpr std::uint8_t by_put = 16;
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

/// Asks for an `ack` on the same lane; a padded one if the probe is padded.
struct Probe {
  std::uint32_t serial = 0;   ///< to be echoed
  std::uint32_t suspect = 0;  ///< another lane, which the sender has stopped using; or 0
  std::uint16_t drained = 0;  ///< 1: the sender is done with this lane; close it when you are
  std::uint8_t busy = 0;      ///< 1: it carries so much that its rails should have more lanes
  std::uint8_t bulk = 0;      ///< 1: the sender has bulk data, for which every rail should have one
};

struct Ack {
  std::uint32_t answers;  ///< 1 if it answers a probe, whose `serial` follows
  std::uint32_t serial;
  std::uint32_t bitmap_size;  ///< bit `n` says that frame `received + n` has arrived
};

/// Tells the peer that a lane is closed here, so that it closes its end too.
struct Fence {
  std::uint32_t lane;
  std::uint32_t excused;  ///< not 0 if its rails are not to blame
};

inline constexpr std::size_t fragment_size = 8192;
inline constexpr std::size_t max_fragments = 256;

struct Fragment {
  std::uint32_t size;  ///< of the whole body
  std::uint16_t index;
  Kind kind;
  std::uint8_t reserved;
};
static_assert(sizeof(Fragment) + fragment_size <= credit_size);

enum class RecordType : std::uint8_t {
  message = 1,
  barrier,
  call,
  reply,
  cancel,         ///< the caller no longer waits for the reply to this call
  tag_taken,      ///< the receiver has finished with the offer of this operation
  tag_withdrawn,  ///< the sender has given that offer up
  tagged,         ///< its call number is the tag, and a word of data follows that
  tag_offer,      ///< the same, with a `TagOffer` in place of the payload
};

constexpr bool has_call_number(RecordType type) { return type >= RecordType::call; }
constexpr bool has_tag(RecordType type) { return type >= RecordType::tagged; }
constexpr bool reaches_handler(RecordType type) {
  return type != RecordType::barrier && (type < RecordType::cancel || has_tag(type));
}

struct Record {
  /// In `status`: the sender waits for the record's ending, so a failure is answered with a `Nack`.
  static constexpr std::uint8_t watched = 0x80;

  std::uint32_t size;
  HandlerId handler;
  RecordType type;
  /// In a reply or a `tag_taken`, 0 or an `Errc`. The payload of `application` is a 32-bit code and
  /// a text.
  std::uint8_t status;
};
static_assert(sizeof(Record) == 8);

/// Says that a watched record was not handled. Until this has arrived, no header calls the record's
/// frame delivered. For a flush it names the first unwatched message that failed since the last.
struct Nack {
  std::uint32_t frame;
  std::uint16_t index;  ///< of the record in that frame
  HandlerId handler;
  RecordType type;
  std::uint8_t error;  ///< an `Errc`
  std::uint16_t reserved = 0;
};
static_assert(sizeof(Nack) == 12);

/// Announces a message that does not fit a frame. It is known by its frame's number.
struct Offer {
  Record record;
  std::uint64_t call;
  pmd::RemoteMemory source;  ///< with no rights if it must be pulled
  std::uint64_t lane;        ///< through which `source` can be read
};
static_assert(sizeof(Offer) == 48);

/// Announces a tagged message whose payload stays with its sender, until a receive gets it.
struct TagOffer {
  std::uint64_t operation;
  std::uint64_t size;
  std::array<std::byte, Key::encoded_size> key;  ///< zeros if the payload is empty
};
static_assert(sizeof(TagOffer) == 64);

/// Stands in for the payload of an offer that its sender has withdrawn.
struct Withdrawn {
  std::uint32_t number;
  std::uint32_t error;  ///< an `Errc`
};

/// Says where a frame's bytes belong, so that they can come in any order and by any lane.
struct Data {
  std::uint64_t id;       ///< the initiator's operation, or the offer
  std::uint64_t offset;   ///< into the message, the key's range or the segment
  std::uint64_t segment;  ///< `get_data` only
  KeyName key;            ///< `put` only
};
static_assert(sizeof(Data) == 48);

struct Request {
  std::uint64_t operation;
  std::uint64_t lane;  ///< `put_from` only: through which its pieces can be read
};

struct Piece {
  KeyName key;
  std::uint64_t offset;
  std::uint64_t size;
  /// The initiator's side: a `get` gives a segment and an offset to echo, and a `put_from` the key
  /// and address of exposed memory. A `put_shared` gives the lane's stamp, and an offset into its
  /// `Share`.
  std::uint64_t place;
  std::uint64_t place_offset;
};
static_assert(sizeof(Piece) == 56);

struct Done {
  enum class Verdict : std::uint8_t {
    complete,  ///< answers the frame marked `last`, unless that one failed
    failed,
    resend,  ///< a `put_from` could not be read: once complete, send it all in frames
    stale,   ///< the stamp of a `put_shared` had been withdrawn: once complete, send it all again
  };

  std::uint64_t operation;
  Verdict verdict;
  std::uint8_t began;  ///< not 0 if the frame that failed had already moved bytes
  std::uint16_t reserved;
  std::uint32_t error;  ///< an `Errc`
};

struct LookUp {
  KeyName key;
  std::uint64_t lane;
};

/// Answers `look_up`. With no rights, the key can be used only through frames. Its `memory` holds
/// what the extents that came just before it leave of `size`.
struct Grant {
  std::uint64_t key_id;
  std::uint64_t size;
  pmd::RemoteMemory memory;  ///< with a `Share`, its `key` is the lane's stamp
  std::uint32_t lane;
  /// Not 0 if writes show only after a `get` of no pieces, at which the target flushes its device.
  std::uint32_t needs_flush = 0;
};

/// A part of a key's memory that is contiguous, and lies in one of the NIC's registrations.
struct Extent {
  /// So many may precede a grant. Memory beyond them is reached through frames.
  static constexpr std::size_t most = std::size_t{1} << 20U;

  std::uint64_t size;
  std::uint64_t address;
  std::uint64_t key;
};

/// How another process on the host can read the device memory of a key.
struct Share {
  std::uint64_t key_id;
  std::uint64_t size;
  DeviceHandle handle;
};

struct Atomic {
  static constexpr std::size_t most_in_frame = 128;

  std::uint64_t operation;
  KeyName key;
  std::uint64_t offset;
  std::uint64_t operand;
  std::uint64_t expected;
  AtomicOp op;
  std::uint8_t size;
  std::array<std::uint8_t, 6> reserved{};
};
static_assert(sizeof(Atomic) == 64 && Atomic::most_in_frame * sizeof(Atomic) <= credit_size);

/// Answers an `Atomic`.
struct Fetched {
  std::uint64_t operation;
  std::uint64_t old_value;
  std::uint32_t error;  ///< 0, or the `Errc` for which the word was left alone
  std::uint32_t reserved = 0;
};

/// Asks the connector for lanes between the rails of two GPUs.
struct LaneRequest {
  std::uint32_t senders_gpu;
  std::uint32_t receivers_gpu;
};

struct Close {
  std::uint32_t error;  ///< an `Errc`
};

/// Whether `first` comes before `second`, among numbers that wrap.
constexpr bool before(std::uint32_t first, std::uint32_t second) {
  return static_cast<std::int32_t>(first - second) < 0;
}

}  // namespace railyard::wire
