#pragma once

#include "base/units.hpp"
#include "stream/wire.hpp"

namespace railyard {

/// The longest error text that `Responder::fail` sends.
inline constexpr std::size_t longest_failure_text = 4 * kib;

/// The length of a record with no padding after it.
constexpr std::size_t record_length(const wire::Record& record) {
  return sizeof record + (wire::has_call_number(record.type) ? sizeof(std::uint64_t) : 0) +
         (wire::has_tag(record.type) ? sizeof(std::uint64_t) : 0) + record.size;
}

constexpr bool is_watched(const wire::Record& record) {
  return (record.status & wire::Record::watched) != 0;
}

/// Writes all of a record but its payload, in whole words, and returns where that goes.
inline std::byte* write_record_head(std::byte* to, const wire::Record& record, std::uint64_t call,
                                    std::uint64_t data) {
  store(to, record.size | std::uint64_t{record.handler} << 32U |
                std::uint64_t{static_cast<std::uint8_t>(record.type)} << 48U |
                std::uint64_t{record.status} << 56U);
  if (!wire::has_call_number(record.type)) {
    return to + sizeof record;
  }
  store(to + sizeof record, call);
  if (!wire::has_tag(record.type)) {
    return to + sizeof record + sizeof call;
  }
  store(to + sizeof record + sizeof call, data);
  return to + sizeof record + sizeof call + sizeof data;
}

}  // namespace railyard
