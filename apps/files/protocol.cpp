#include "files/protocol.hpp"

#include <algorithm>
#include <climits>
#include <limits>

#include "base/text.hpp"
#include "files/partial.hpp"

namespace railyard::files {
namespace {

constexpr std::uint32_t flag_write = 1;
constexpr std::uint32_t flag_recursive = 2;
constexpr std::uint32_t flag_follow_links = 4;
constexpr std::int64_t nanoseconds_per_s = 1'000'000'000;

/// The kernel would stop at a NUL, and so open something other than what was checked.
bool is_path(std::string_view text) {
  return text.size() < PATH_MAX && text.find('\0') == std::string_view::npos;
}

bool is_name(std::string_view name) { return !name.empty() && name != "." && name != ".."; }

/// Nothing but names, none of which a copy uses for its unfinished work.
bool leads_down(std::string_view path) {
  for (; path.find('/') != std::string_view::npos; path = parent_of(path)) {
    if (!is_name(name_of(path)) || is_unfinished(name_of(path))) {
      return false;
    }
  }
  return is_name(path) && !is_unfinished(path);
}

bool is_valid(const Entry& entry) {
  const std::uint64_t largest = entry.kind == Kind::file ? std::numeric_limits<off_t>::max() : 0;
  const bool at_top = entry.path.empty() && entry.kind <= Kind::directory;
  return entry.kind <= Kind::left_out && entry.size <= largest && entry.modified.nanoseconds >= 0 &&
         entry.modified.nanoseconds < nanoseconds_per_s && is_path(entry.path) &&
         is_path(entry.text) && (at_top || leads_down(entry.path)) &&
         (entry.kind != Kind::link || stays_inside(entry.path, entry.text));
}

}  // namespace

Buffer encode(const Begin& begin) {
  Encoder encoder;
  encoder.put(protocol_version);
  encoder.put((begin.for_writing ? flag_write : 0U) | (begin.recursive ? flag_recursive : 0U) |
              (begin.follow_links ? flag_follow_links : 0U));
  return encoder.put_text(begin.export_name)
      .put_text(begin.path)
      .put_text(begin.source_name)
      .take();
}

Result<Begin> decode_begin(Bytes bytes) {
  Decoder decoder(bytes);
  if (const auto version = decoder.get<std::uint32_t>();
      decoder.ok() && version != protocol_version) {
    return fail(
        Errc::incompatible,
        "this railyardd copies by version {} of the protocol, not {}; upgrade the older side",
        protocol_version, version);
  }
  const auto flags = decoder.get<std::uint32_t>();
  if (auto known = apps::check_flags(flags, flag_write | flag_recursive | flag_follow_links);
      !known) {
    return known.error();
  }
  Begin begin{(flags & flag_write) != 0, (flags & flag_recursive) != 0,
              decoder.get_text(),        decoder.get_text(),
              decoder.get_text(),        (flags & flag_follow_links) != 0};
  const std::string& name = begin.source_name;
  const bool named = is_path(name) && name == name_of(name) && (name == "." || is_name(name));
  if (!decoder.ok() || !is_path(begin.path) || (begin.for_writing && !named)) {
    return apps::malformed("path or the request to begin");
  }
  return begin;
}

void append_entry(Encoder& encoder, const Entry& entry) {
  encoder.put(entry.kind).put(entry.mode).put(entry.size).put(entry.modified);
  encoder.put_text(entry.path).put_text(entry.text);
}

Buffer encode_page(std::size_t count, Bytes entries) {
  return Encoder().put(static_cast<std::uint32_t>(count)).append(entries).take();
}

Result<Page> decode_page(Bytes bytes) {
  Decoder decoder(bytes);
  const auto count = decoder.get<std::uint32_t>();
  if (!decoder.ok() || count > max_page_entries) {
    return apps::malformed("listing");
  }
  Page page(count);
  for (Entry& entry : page) {
    entry = {decoder.get<Kind>(),          decoder.get<std::uint32_t>() & permission_bits,
             decoder.get<std::uint64_t>(), decoder.get<Time>(),
             decoder.get_text(),           decoder.get_text()};
    if (!decoder.ok() || !is_valid(entry)) {
      return apps::malformed(fmt::format("listing of {}", quote(entry.path)));
    }
  }
  return page;
}

Buffer encode(const Extents& extents) {
  return Encoder()
      .put(static_cast<std::uint32_t>(extents.size()))
      .append(std::as_bytes(std::span(extents)))
      .take();
}

Result<Extents> decode_extents(Decoder& decoder, const Page& page) {
  const auto count = decoder.get<std::uint32_t>();
  Extents extents(std::min<std::size_t>(count, max_batch_extents));
  std::ranges::generate(extents, [&] { return decoder.get<Extent>(); });
  if (!decoder.ok() || count > max_batch_extents || size_of(extents) > max_batch_size) {
    return apps::malformed("list of extents");
  }
  const auto is_inside = [&](const Extent& extent) {
    const Entry* const entry = extent.entry < page.size() ? &page[extent.entry] : nullptr;
    return entry != nullptr && entry->kind == Kind::file && extent.offset <= entry->size &&
           extent.size <= entry->size - extent.offset;
  };
  if (!std::ranges::all_of(extents, is_inside)) {
    return fail(Errc::out_of_range, "an extent lies outside the files that were listed");
  }
  return extents;
}

std::size_t size_of(const Extents& extents) {
  std::size_t size = 0;
  for (const Extent& extent : extents) {
    size += extent.size;
  }
  return size;
}

bool stays_inside(std::string_view path, std::string_view target) {
  if (target.empty() || target.starts_with('/')) {
    return false;
  }
  auto may_climb = std::ranges::count(path, '/');
  while (!target.empty()) {
    const std::string_view step = target.substr(0, target.find('/'));
    target.remove_prefix(std::min(step.size() + 1, target.size()));
    if (is_name(step)) {
      may_climb = 0;  // it could be a link to anywhere within
    } else if (step == ".." && --may_climb < 0) {
      return false;
    }
  }
  return true;
}

std::string_view parent_of(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  return path.substr(0, slash == std::string_view::npos ? 0 : slash);
}

std::string_view name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }

}  // namespace railyard::files
