#include "discovery/node_info.hpp"

#include <algorithm>
#include <ranges>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace railyard {
namespace {

constexpr unsigned node_checksums = 1;
constexpr unsigned node_allows_clear = 2;
constexpr unsigned rail_up = 1;
constexpr unsigned rail_leaving = 2;
constexpr unsigned rail_lanes_set = 4;
constexpr unsigned rail_lanes_shift = 4;  // the upper half of the flags is the lanes, less one
static_assert(max_lanes_per_pair == 1U << (8 - rail_lanes_shift));
constexpr std::size_t most_gpus = UINT8_MAX;
constexpr std::size_t longest_peer_name = 260;  // a host's name, and a port

/// Names are made printable here, once, so that no log, terminal, label or application gets
/// anything else.
std::string get_name(Decoder& decoder) {
  return printable_ascii(as_text(decoder.get_bytes()).substr(0, longest_peer_name));
}

}  // namespace

std::string list_nids(std::span<const pmd::RailInfo> rails) {
  std::vector<std::string> nids;
  for (const pmd::RailInfo& rail : rails) {
    nids.push_back(rail.nid.to_string() + (rail.up ? "" : " (down)"));
  }
  return nids.empty() ? "none" : join(nids);
}

Buffer NodeInfo::encode() const {
  Encoder node_info;
  node_info.put(incarnation).put(versions).put(workers);
  node_info.put(static_cast<std::uint8_t>((checksums ? node_checksums : 0U) |
                                          (allows_clear ? node_allows_clear : 0U)));
  node_info.put(max_message_size).put_text(name).put_text(address);
  node_info.put(static_cast<std::uint16_t>(rails.size()));
  for (const pmd::RailInfo& rail : rails) {
    Encoder entry;
    const unsigned flags = (rail.up ? rail_up : 0U) | (rail.leaving ? rail_leaving : 0U) |
                           (rail.lanes_are_set ? rail_lanes_set : 0U) |
                           (rail.lanes - 1) << rail_lanes_shift;
    entry.put_text(rail.nid.to_string()).put(static_cast<std::uint8_t>(flags));
    entry.put_bytes(rail.metadata);
    entry.put(rail.id).put<std::uint32_t>(rail.priority).put<std::int32_t>(rail.numa_node);
    entry.put(static_cast<std::uint8_t>(std::min(rail.gpu_distances.size(), most_gpus)));
    for (const unsigned distance : rail.gpu_distances | std::views::take(most_gpus)) {
      entry.put(static_cast<std::uint16_t>(std::min<unsigned>(distance, UINT16_MAX)));
    }
    node_info.put_bytes(entry.bytes());
  }
  return node_info.put_text(channel_end).put_text(channel_far_end).take();
}

Result<NodeInfo> NodeInfo::decode(Bytes bytes) {
  Decoder decoder(bytes);
  NodeInfo node_info{.incarnation = decoder.get<std::uint64_t>(),
                     .versions = decoder.get<VersionRange>(),
                     .workers = decoder.get<std::uint16_t>()};
  const unsigned node_flags = decoder.get<std::uint8_t>();
  node_info.checksums = (node_flags & node_checksums) != 0;
  node_info.allows_clear = (node_flags & node_allows_clear) != 0;
  node_info.max_message_size = decoder.get<std::uint64_t>();
  node_info.name = get_name(decoder);
  node_info.address = get_name(decoder);
  bool whole = true;
  for (auto count = decoder.get<std::uint16_t>(); count > 0 && whole; --count) {
    Decoder entry(decoder.get_bytes());
    auto nid = Nid::parse(entry.get_text());
    const unsigned flags = entry.get<std::uint8_t>();
    const Bytes metadata = entry.get_bytes();
    const auto id = entry.get<std::uint16_t>();
    const auto priority = entry.get<std::uint32_t>();
    const auto numa_node = entry.get<std::int32_t>();
    std::vector<unsigned> gpu_distances(entry.get<std::uint8_t>());
    std::ranges::generate(gpu_distances, [&] { return entry.get<std::uint16_t>(); });
    whole = entry.ok();
    if (nid) {
      node_info.rails.push_back({.nid = std::move(*nid),
                                 .up = (flags & rail_up) != 0,
                                 .metadata = {metadata.begin(), metadata.end()},
                                 .lanes = (flags >> rail_lanes_shift) + 1,
                                 .id = id,
                                 .priority = priority,
                                 .lanes_are_set = (flags & rail_lanes_set) != 0,
                                 .numa_node = std::max(numa_node, -1),
                                 .gpu_distances = std::move(gpu_distances),
                                 .leaving = (flags & rail_leaving) != 0});
    }
  }
  node_info.channel_end = decoder.get_text();
  node_info.channel_far_end = decoder.get_text();
  if (!whole || !decoder.ok() || node_info.workers == 0 ||
      node_info.max_message_size < small_message_size) {
    return fail(Errc::protocol, "its description of itself is malformed");
  }
  node_info.max_message_size =
      std::min<std::uint64_t>(node_info.max_message_size, railyard::max_message_size);
  return node_info;
}

}  // namespace railyard
