#pragma once

// The calls that reach an export. A session's are carried out and answered in order.

#include <cstdint>
#include <string>

#include "base/units.hpp"
#include "common/service.hpp"
#include "files/file.hpp"

namespace railyard::files {

namespace handler {

inline constexpr HandlerId open = apps::file_handlers;        ///< Open, answered by Opened
inline constexpr HandlerId read = apps::file_handlers + 1;    ///< Extent, answered by its bytes
inline constexpr HandlerId write = apps::file_handlers + 2;   ///< Extent and its bytes
inline constexpr HandlerId finish = apps::file_handlers + 3;  ///< a handle, which ends with it

}  // namespace handler

// What one session may ask for.
inline constexpr std::size_t max_extent_size = mib;
inline constexpr std::size_t max_requests = 32;
inline constexpr std::size_t max_open_files = 32;

using Handle = std::uint32_t;

struct Open {
  bool for_writing = false;
  std::string export_name;
  std::string path;
  // For writing only.
  std::string source_name{};  ///< the file's name if `path` is a directory
  Attributes attributes{};
};

struct Opened {
  Handle handle = 0;
  Attributes attributes;
};

struct Extent {
  Handle handle = 0;
  std::uint32_t size = 0;
  std::uint64_t offset = 0;
};
static_assert(sizeof(Extent) == 16, "it travels as it is");

Buffer encode(const Open& open);
Buffer encode(const Opened& opened);
Result<Open> decode_open(Bytes bytes);
Result<Opened> decode_opened(Bytes bytes);

}  // namespace railyard::files
