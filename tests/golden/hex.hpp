#pragma once

// The bytes in this folder are what users have stored, and what running peers speak. They are
// written out from the manual, and not by the code under test. Add vectors; never change one.

#include "base/codec.hpp"
#include "support/expect.hpp"

namespace railyard::test {

/// Spaces only help the reader.
inline Buffer from_hex(std::string digits) {
  std::erase(digits, ' ');
  Buffer bytes;
  for (std::size_t place = 0; place < digits.size(); place += 2) {
    bytes.push_back(static_cast<std::byte>(std::stoi(digits.substr(place, 2), nullptr, 16)));
  }
  return bytes;
}

inline testing::AssertionResult spells(Bytes bytes, const std::string& digits) {
  if (as_text(bytes) == as_text(from_hex(digits))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the bytes are " << testing::PrintToString(as_text(bytes));
}

/// For enumerators of one byte each.
template <class Enum>
Buffer codes_of(std::initializer_list<Enum> values) {
  return Encoder().append(std::as_bytes(std::span(values))).take();
}

}  // namespace railyard::test
