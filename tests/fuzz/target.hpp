#pragma once

// A target feeds any bytes to one family of parsers, and throws if a promise of theirs is broken.

#include <array>
#include <source_location>
#include <string>
#include <vector>

#include <railyard/result.hpp>

#include "base/codec.hpp"

namespace railyard::test::fuzz {

struct Target {
  std::string_view name;
  void (*run)(Bytes input);
  /// Good inputs, from which the others are bred.
  std::vector<Buffer> (*samples)();
};

extern const Target config, control, discovery, frames, keys, net, nids, offers, packets,
    sa_replies, sealed_packets, sealed_stream, topology;

inline constexpr std::array targets = {
    &config, &control, &discovery,  &frames,         &keys,          &net,     &nids,
    &offers, &packets, &sa_replies, &sealed_packets, &sealed_stream, &topology};

void require(bool promise, std::source_location where = std::source_location::current());

/// A refusal must say something, and be safe to print whatever the input was.
void require_plain(const Error& error,
                   std::source_location where = std::source_location::current());

template <class T>
bool accepted(const Result<T>& result,
              std::source_location where = std::source_location::current()) {
  if (!result) {
    require_plain(result.error(), where);
  }
  return result.has_value();
}

std::vector<Buffer> buffers_of(std::initializer_list<std::string_view> texts);

/// Cuts an input into parts, each after its 16-bit length. The last has what is left.
std::vector<Buffer> parts_of(Bytes input);
Buffer join_parts(std::initializer_list<Bytes> parts);

}  // namespace railyard::test::fuzz
