#include "files/protocol.hpp"

#include <climits>

namespace railyard::files {
namespace {

constexpr std::uint32_t flag_write = 1;

Attributes get_attributes(Decoder& decoder) {
  return {decoder.get<std::uint64_t>(), decoder.get<std::uint32_t>()};
}

/// The kernel would stop at a NUL, and so open something other than what was checked.
bool is_path(std::string_view text) {
  return text.size() < PATH_MAX && text.find('\0') == std::string_view::npos;
}

}  // namespace

Buffer encode(const Open& open) {
  Encoder encoder;
  encoder.put(open.for_writing ? flag_write : 0U);
  encoder.put_text(open.export_name).put_text(open.path).put_text(open.source_name);
  return encoder.put(open.attributes.size).put(open.attributes.mode).take();
}

Result<Open> decode_open(Bytes bytes) {
  Decoder decoder(bytes);
  const auto flags = decoder.get<std::uint32_t>();
  if (auto known = apps::check_flags(flags, flag_write); !known) {
    return known.error();
  }
  Open open{(flags & flag_write) != 0, decoder.get_text(), decoder.get_text(), decoder.get_text(),
            get_attributes(decoder)};
  if (!decoder.ok() || !is_path(open.path) || !is_path(open.source_name) ||
      open.source_name.find('/') != std::string::npos) {
    return apps::malformed("path or the request to open it");
  }
  return open;
}

Buffer encode(const Opened& opened) {
  return Encoder()
      .put(opened.handle)
      .put(opened.attributes.size)
      .put(opened.attributes.mode)
      .take();
}

Result<Opened> decode_opened(Bytes bytes) {
  Decoder decoder(bytes);
  const Opened opened{decoder.get<Handle>(), get_attributes(decoder)};
  if (!decoder.ok()) {
    return apps::malformed("reply to the request to open");
  }
  return opened;
}

}  // namespace railyard::files
