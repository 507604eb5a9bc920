#pragma once

#include "base/codec.hpp"

namespace railyard {

/// The most that `copy_short` takes.
inline constexpr std::size_t short_copy_size = 64;

/// Copies with no call, so that its caller need save no registers. It goes by words because a wider
/// load of words that were just stored would wait for the whole store buffer.
inline void copy_short(std::byte* to, Bytes from) {
  const std::size_t size = from.size();
  const auto copy_word = [&]<class Word>(Word, std::size_t offset) {
    auto word = load<Word>(from.data() + offset);
    asm("" : "+r"(word));  // Keeps the compiler from making the loop a call.
    store(to + offset, word);
  };
  if (size >= 8) [[likely]] {
    for (std::size_t offset = 0; offset < size - 8; offset += 8) {
      copy_word(std::uint64_t{}, offset);
    }
    copy_word(std::uint64_t{}, size - 8);
  } else {
    for (std::size_t offset = 0; offset < size; ++offset) {
      copy_word(std::uint8_t{}, offset);
    }
  }
}

}  // namespace railyard
