#pragma once

// The calls that the client makes to the two ends of a copy, as docs/protocol.md gives them. Each
// end carries out and answers its calls in order.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/units.hpp"
#include "common/service.hpp"

namespace railyard::files {

namespace handler {

inline constexpr HandlerId begin = apps::file_handlers;       ///< Begin; a source answers Totals
inline constexpr HandlerId list = apps::file_handlers + 1;    ///< the source's next page of entries
inline constexpr HandlerId offer = apps::file_handlers + 2;   ///< that page; what the sink holds
inline constexpr HandlerId digest = apps::file_handlers + 3;  ///< extents; the checksum of each
inline constexpr HandlerId read = apps::file_handlers + 4;    ///< extents; them, and their bytes
inline constexpr HandlerId write = apps::file_handlers + 5;   ///< what a read gave
inline constexpr HandlerId finish = apps::file_handlers + 6;  ///< answered once all is on disk

}  // namespace handler

inline constexpr std::uint32_t protocol_version = 1;

// What one session may ask for.
inline constexpr std::size_t max_requests = 32;
inline constexpr std::size_t max_packet_size = 2 * mib;
inline constexpr std::size_t max_page_entries = 4096;
inline constexpr std::size_t max_batch_extents = 256;
inline constexpr std::size_t max_batch_size = mib;

/// Only these bits of a mode are copied: set-user-ID from a peer would be a gift of this account.
/// The sticky bit is among them, since it is all that protects the files of a shared directory.
inline constexpr std::uint32_t permission_bits = 01777;

struct Begin {
  bool for_writing = false;
  bool recursive = false;
  std::string export_name{};
  std::string path{};
  /// What the source is called if `path` is a directory to write in; `.` for that directory itself.
  std::string source_name{};
  /// Whether a source sends what links out of the copy lead to.
  bool follow_links = false;
};

struct Totals {
  std::uint64_t bytes = 0;
  std::uint64_t files = 0;
};

struct Time {
  std::int64_t seconds = 0;
  std::int64_t nanoseconds = 0;

  bool operator==(const Time&) const = default;
};

enum class Kind : std::uint8_t { file, directory, link, left_out };

struct Entry {
  Kind kind = Kind::file;
  std::uint32_t mode = 0;
  std::uint64_t size = 0;
  Time modified{};
  std::string path{};  ///< from the top of the copy, whose own is empty
  std::string text{};  ///< a link's target, or why the entry is left out
};

using Page = std::vector<Entry>;

/// A part of a file of the current page.
struct Extent {
  std::uint32_t entry = 0;
  std::uint32_t size = 0;
  std::uint64_t offset = 0;
};
static_assert(sizeof(Extent) == 16, "it travels as it is");

using Extents = std::vector<Extent>;

Buffer encode(const Begin& begin);
Result<Begin> decode_begin(Bytes bytes);

void append_entry(Encoder& encoder, const Entry& entry);
Buffer encode_page(std::size_t count, Bytes entries);
/// Refuses a path or a link that could lead out of the copy.
Result<Page> decode_page(Bytes bytes);

Buffer encode(const Extents& extents);
/// Refuses what lies outside the files of `page`, or is more than one batch.
Result<Extents> decode_extents(Decoder& decoder, const Page& page);
std::size_t size_of(const Extents& extents);

/// Whether the link at `path` stays within the copy, whatever the other links in it are.
bool stays_inside(std::string_view path, std::string_view target);
/// The path of the directory that holds `path`, and the name in it.
std::string_view parent_of(std::string_view path);
std::string_view name_of(std::string_view path);

}  // namespace railyard::files
