#include "path_cache/mad.hpp"

#include <endian.h>

#include <algorithm>
#include <cstddef>

#include <infiniband/umad_sa.h>

#include "base/errors.hpp"

namespace railyard::path_cache {
namespace {

constexpr std::size_t sa_header_size = offsetof(umad_sa_packet, data);
static_assert(sizeof(umad_sa_packet) == mad_size && sa_header_size == 56);

// Bits of a component mask, which says what a query's record is to match.
constexpr std::uint64_t by_dgid = 1U << 2U;
constexpr std::uint64_t by_sgid = 1U << 3U;
constexpr std::uint64_t by_reversible = 1U << 11U;
constexpr std::uint64_t by_path_count = 1U << 12U;
constexpr std::uint64_t by_subscriber = 1U << 0U;

constexpr std::uint16_t status_of(unsigned code) { return static_cast<std::uint16_t>(code << 8U); }

// The numbers in these three structures are big-endian.

struct InformInfo {
  Gid gid;
  std::uint16_t first_lid;
  std::uint16_t last_lid;
  std::uint16_t reserved;
  std::uint8_t generic;
  std::uint8_t subscribe;
  std::uint16_t type;
  std::uint16_t trap;
  std::uint32_t queue_pair_and_response_time;
  std::uint32_t producer_type;
};
static_assert(sizeof(InformInfo) == 36);

struct InformInfoRecord {
  Gid subscriber;
  std::array<std::uint8_t, 8> number_and_reserved;
  InformInfo info;
};

struct GidNotice {
  std::uint8_t generic_and_type;
  std::array<std::uint8_t, 3> producer_type;
  std::uint16_t trap;
  std::array<std::uint8_t, 10> issuer_count_and_reserved;
  Gid gid;
};
static_assert(offsetof(GidNotice, gid) == 16);

Buffer buffer_of(const umad_sa_packet& packet) {
  const Bytes bytes = bytes_of(packet);
  return {bytes.begin(), bytes.end()};
}

/// Bytes that `mad` lacks read as zero.
umad_sa_packet packet_of(Bytes mad) {
  umad_sa_packet packet{};
  copy_bytes(reinterpret_cast<std::byte*>(&packet), mad.first(std::min(mad.size(), mad_size)));
  return packet;
}

template <Plain Attribute>
Buffer request(std::uint32_t id, std::uint8_t method, std::uint16_t attribute_id,
               std::uint64_t components, const Attribute& attribute) {
  umad_sa_packet packet{};
  packet.mad_hdr.base_version = UMAD_BASE_VERSION;
  packet.mad_hdr.mgmt_class = UMAD_CLASS_SUBN_ADM;
  packet.mad_hdr.class_version = UMAD_SA_CLASS_VERSION;
  packet.mad_hdr.method = method;
  packet.mad_hdr.tid = htobe64(id);
  packet.mad_hdr.attr_id = htobe16(attribute_id);
  packet.comp_mask = htobe64(components);
  Buffer mad = buffer_of(packet);
  store(&mad[sa_header_size], attribute);
  return mad;
}

Status check_answer(Bytes mad, std::uint8_t method, std::uint16_t attribute_id) {
  const umad_hdr header = packet_of(mad).mad_hdr;
  if (mad.size() < sa_header_size || header.mgmt_class != UMAD_CLASS_SUBN_ADM ||
      header.method != method || be16toh(header.attr_id) != attribute_id) {
    return fail(Errc::protocol, "it is not the kind of answer that was asked for");
  }
  const std::uint16_t status = be16toh(header.status);
  if ((status & UMAD_STATUS_BUSY) != 0 || status == status_of(UMAD_SA_STATUS_NO_RESOURCES)) {
    return fail(Errc::in_use, "the SA is too busy");
  }
  return status == 0 ? Status() : fail(Errc::rejected, "it is a refusal, status {:#06x}", status);
}

struct Rows {
  Bytes bytes;
  std::size_t stride;
};

Result<Rows> read_rows(Bytes mad, std::uint16_t attribute_id) {
  const umad_sa_packet packet = packet_of(mad);
  const Status checked = check_answer(mad, UMAD_SA_METHOD_GET_TABLE_RESP, attribute_id);
  if (checked) {
    return Rows{mad.subspan(sa_header_size), std::size_t{be16toh(packet.attr_offset)} * 8};
  }
  // Some managers use this status when nothing matches, as when a port has just left.
  const std::uint16_t status = be16toh(packet.mad_hdr.status);
  const bool nothing = status == status_of(UMAD_SA_STATUS_NO_RECORDS) ||
                       status == status_of(UMAD_SA_STATUS_INVALID_GID);
  return checked.error().code() == Errc::rejected && nothing ? Result<Rows>(Rows{})
                                                             : checked.error();
}

bool is_report(const umad_hdr& header) {
  return header.mgmt_class == UMAD_CLASS_SUBN_ADM && header.method == UMAD_METHOD_REPORT;
}

}  // namespace

Buffer ask_for_paths(std::uint32_t id, const Gid& source, const std::optional<Gid>& destination,
                     unsigned paths_per_dest) {
  ibv_path_record wanted{};
  wanted.sgid = raw_gid(source);
  wanted.dgid = raw_gid(destination.value_or(Gid{}));
  wanted.reversible_numpath =
      static_cast<std::uint8_t>(IBV_PATH_RECORD_REVERSIBLE | paths_per_dest);
  return request(id, UMAD_SA_METHOD_GET_TABLE, UMAD_SA_ATTR_PATH_REC,
                 by_sgid | by_reversible | by_path_count | (destination ? by_dgid : 0), wanted);
}

Buffer ask_to_subscribe(std::uint32_t id, Trap trap, bool subscribe) {
  constexpr std::uint16_t every = 0xffff;
  // The SA notes a subscriber's queue pair itself, and wants it named only at the end.
  const std::uint32_t queue_pair = subscribe ? 0 : 1;
  constexpr std::uint32_t response_time = 19;  // 4.096 us x 2^19: two seconds
  return request(
      id, UMAD_METHOD_SET, UMAD_ATTR_INFORM_INFO, 0,
      InformInfo{.gid = {},
                 .first_lid = every,
                 .last_lid = 0,
                 .reserved = 0,
                 .generic = 1,
                 .subscribe = static_cast<std::uint8_t>(subscribe),
                 .type = every,
                 .trap = htobe16(static_cast<std::uint16_t>(trap)),
                 .queue_pair_and_response_time = htobe32((queue_pair << 8U) | response_time),
                 .producer_type = htobe32(0xffffff)});
}

Buffer ask_for_subscriptions(std::uint32_t id, const Gid& subscriber) {
  return request(id, UMAD_SA_METHOD_GET_TABLE, UMAD_SA_ATTR_INFORM_INFO_REC, by_subscriber,
                 subscriber);
}

Buffer ask_for_class_info(std::uint32_t id) {
  return request(id, UMAD_METHOD_GET, UMAD_ATTR_CLASS_PORT_INFO, 0, std::uint8_t{0});
}

std::optional<std::uint32_t> id_of(Bytes mad) {
  if (mad.size() < sizeof(umad_hdr)) {
    return {};
  }
  // The kernel keeps the upper half of a transaction id for itself.
  return static_cast<std::uint32_t>(be64toh(packet_of(mad).mad_hdr.tid));
}

bool is_answer(Bytes mad) { return (packet_of(mad).mad_hdr.method & UMAD_METHOD_RESP_MASK) != 0; }

Result<std::vector<PathRecord>> read_paths(Bytes mad, const Gid& source,
                                           const std::optional<Gid>& destination) {
  const auto rows = read_rows(mad, UMAD_SA_ATTR_PATH_REC);
  std::vector<PathRecord> records;
  if (const Status taken =
          rows ? take_records(rows->bytes, rows->stride, source, records) : rows.error();
      !taken) {
    return taken.error();
  }
  // An empty table is wrong, since a port can at least reach its manager.
  if (!destination && records.empty()) {
    return fail(Errc::protocol, "it is empty, so the manager does not know this port");
  }
  const auto strays = [&](const PathRecord& record) { return record.dgid != *destination; };
  if (destination && std::ranges::any_of(records, strays)) {
    return fail(Errc::protocol, "it has paths to another port than {}", destination->to_string());
  }
  return records;
}

Status read_subscription(Bytes mad) {
  Status checked = check_answer(mad, UMAD_METHOD_GET_RESP, UMAD_ATTR_INFORM_INFO);
  if (checked && packet_of(mad).data[offsetof(InformInfo, subscribe)] == 0) {
    return fail(Errc::rejected, "it is a refusal");
  }
  return checked;
}

Status read_class_info(Bytes mad) {
  return check_answer(mad, UMAD_METHOD_GET_RESP, UMAD_ATTR_CLASS_PORT_INFO);
}

Result<bool> read_subscriptions(Bytes mad) {
  const auto rows = read_rows(mad, UMAD_SA_ATTR_INFORM_INFO_REC);
  if (!rows || rows->bytes.empty()) {
    return rows ? Result<bool>(false) : rows.error();
  }
  if (rows->stride < sizeof(InformInfoRecord) || rows->bytes.size() % rows->stride != 0) {
    return fail(Errc::protocol, "its list of subscriptions is cut short");
  }
  const auto lists = [&](Trap trap) {
    for (std::size_t offset = 0; offset < rows->bytes.size(); offset += rows->stride) {
      const InformInfo info = load<InformInfoRecord>(&rows->bytes[offset]).info;
      if (info.generic != 0 && be16toh(info.trap) == static_cast<std::uint16_t>(trap)) {
        return true;
      }
    }
    return false;
  };
  return lists(Trap::in_service) && lists(Trap::out_of_service);
}

std::optional<Notice> read_notice(Bytes mad) {
  const umad_hdr header = packet_of(mad).mad_hdr;
  if (mad.size() < sa_header_size + sizeof(GidNotice) || !is_report(header) ||
      be16toh(header.attr_id) != UMAD_ATTR_NOTICE) {
    return {};
  }
  const auto notice = load<GidNotice>(&mad[sa_header_size]);
  const bool generic = (notice.generic_and_type & 0x80U) != 0;
  for (const Trap trap : {Trap::in_service, Trap::out_of_service}) {
    if (generic && be16toh(notice.trap) == static_cast<std::uint16_t>(trap)) {
      return Notice{trap, notice.gid};
    }
  }
  return {};
}

std::optional<Buffer> acknowledge_report(Bytes mad) {
  umad_sa_packet packet = packet_of(mad);
  if (mad.size() < sa_header_size || !is_report(packet.mad_hdr)) {
    return {};
  }
  packet.mad_hdr.method = UMAD_METHOD_REPORT_RESP;
  packet.rmpp_hdr = {};
  std::ranges::fill(packet.sm_key, 0);
  return buffer_of(packet);
}

}  // namespace railyard::path_cache
