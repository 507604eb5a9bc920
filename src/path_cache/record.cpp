#include "path_cache/record.hpp"

#include <endian.h>

#include <bit>

#include <infiniband/umad_sa.h>

#include "base/errors.hpp"

namespace railyard::path_cache {
namespace {

constexpr unsigned smallest_mtu = 256;

std::uint8_t exactly(unsigned code) {
  return umad_sa_set_rate_mtu_or_life(UMAD_SA_SELECTOR_EXACTLY, static_cast<std::uint8_t>(code));
}

bool is_unicast(std::uint16_t lid) { return lid != 0 && lid <= last_unicast_lid; }

/// The record's MTU is zero if its code is invalid.
PathRecord record_from(const ibv_path_record& raw) {
  const unsigned mtu = umad_sa_get_rate_mtu_or_life(raw.mtu);
  const bool known_mtu = mtu >= IBV_MTU_256 && mtu <= IBV_MTU_4096;
  const std::uint32_t flow_and_hops = be32toh(raw.flowlabel_hoplimit);
  const std::uint16_t class_and_sl = be16toh(raw.qosclass_sl);
  return {.sgid = gid_from(raw.sgid),
          .dgid = gid_from(raw.dgid),
          .flow_label = (flow_and_hops >> 8U) & 0xfffffU,
          .slid = be16toh(raw.slid),
          .dlid = be16toh(raw.dlid),
          .pkey = be16toh(raw.pkey),
          .qos_class = static_cast<std::uint16_t>(class_and_sl >> 4U),
          .mtu = static_cast<std::uint16_t>(known_mtu ? smallest_mtu << (mtu - IBV_MTU_256) : 0),
          .sl = static_cast<std::uint8_t>(class_and_sl & 0xfU),
          .rate = umad_sa_get_rate_mtu_or_life(raw.rate),
          .lifetime = umad_sa_get_rate_mtu_or_life(raw.packetlifetime),
          .hop_limit = static_cast<std::uint8_t>(flow_and_hops),
          .traffic_class = raw.tclass,
          .preference = raw.preference};
}

}  // namespace

Gid gid_from(const ibv_gid& raw) { return std::bit_cast<Gid>(raw); }
ibv_gid raw_gid(const Gid& gid) { return std::bit_cast<ibv_gid>(gid); }

ibv_path_record raw_record(const PathRecord& record) {
  return {.service_id = 0,
          .dgid = raw_gid(record.dgid),
          .sgid = raw_gid(record.sgid),
          .dlid = htobe16(record.dlid),
          .slid = htobe16(record.slid),
          .flowlabel_hoplimit = htobe32((record.flow_label << 8U) | record.hop_limit),
          .tclass = record.traffic_class,
          .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE,
          .pkey = htobe16(record.pkey),
          .qosclass_sl = htobe16(static_cast<std::uint16_t>((record.qos_class << 4U) | record.sl)),
          .mtu = exactly(std::bit_width(record.mtu / smallest_mtu)),
          .rate = exactly(record.rate),
          .packetlifetime = exactly(record.lifetime),
          .preference = record.preference,
          .reserved = {}};
}

void put_records(Encoder& encoder, std::span<const PathRecord> records) {
  for (const PathRecord& record : records) {
    encoder.put(raw_record(record));
  }
}

Status take_records(Bytes bytes, std::size_t stride, const Gid& source,
                    std::vector<PathRecord>& records) {
  if (bytes.empty()) {
    return {};
  }
  if (stride < record_size) {
    return fail(Errc::protocol, "its records have {} bytes, not {}", stride, record_size);
  }
  if (bytes.size() % stride != 0) {
    return fail(Errc::protocol, "it is cut short after {} records", bytes.size() / stride);
  }
  if (records.empty()) {
    records.reserve(bytes.size() / stride);
  }
  for (std::size_t offset = 0; offset < bytes.size(); offset += stride) {
    const auto raw = load<ibv_path_record>(&bytes[offset]);
    const PathRecord record = record_from(raw);
    if (record.sgid != source || !is_unicast(record.slid) || !is_unicast(record.dlid) ||
        record.mtu == 0 || partition_of(record.pkey) == 0) {
      return fail(Errc::protocol, "record {} is not a path from this port", offset / stride + 1);
    }
    // The path must be reversible, since a connection's answers come back along it.
    if ((raw.reversible_numpath & IBV_PATH_RECORD_REVERSIBLE) != 0) {
      records.push_back(record);
    }
  }
  return {};
}

}  // namespace railyard::path_cache
