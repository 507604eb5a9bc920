#include "fuzz/target.hpp"

#include <stdexcept>

#include <fmt/core.h>

#include "base/text.hpp"

namespace railyard::test::fuzz {

void require(bool promise, std::source_location where) {
  if (!promise) {
    throw std::logic_error(fmt::format("{}:{}: a broken promise", where.file_name(), where.line()));
  }
}

void require_plain(const Error& error, std::source_location where) {
  const std::string message = error.message();
  require(!message.empty() && printable(message) == message, where);
}

std::vector<Buffer> buffers_of(std::initializer_list<std::string_view> texts) {
  std::vector<Buffer> buffers;
  for (const std::string_view text : texts) {
    buffers.push_back(Encoder().append(as_bytes(text)).take());
  }
  return buffers;
}

std::vector<Buffer> parts_of(Bytes input) {
  std::vector<Buffer> parts;
  for (Decoder decoder(input); decoder.rest().size() >= sizeof(std::uint16_t);) {
    const std::size_t size = decoder.get<std::uint16_t>();
    const Bytes part = decoder.take(std::min(size, decoder.rest().size()));
    // A copy of its own, so that AddressSanitizer sees a read past its end.
    parts.emplace_back(part.begin(), part.end());
  }
  return parts;
}

Buffer join_parts(std::initializer_list<Bytes> parts) {
  Encoder input;
  for (const Bytes part : parts) {
    input.put(static_cast<std::uint16_t>(part.size())).append(part);
  }
  return input.take();
}

}  // namespace railyard::test::fuzz
