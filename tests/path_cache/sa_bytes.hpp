#pragma once

// The SA's side of the wire, written out byte by byte so that it shares nothing with the parser.

#include <algorithm>
#include <list>
#include <span>
#include <vector>

#include <railyard/paths.hpp>

#include "base/codec.hpp"

namespace railyard::test {

inline constexpr std::size_t sa_data = 56;

inline void put_big(Buffer& bytes, std::size_t offset, std::size_t size, std::uint64_t value) {
  for (std::size_t index = size; index-- > 0; value >>= 8U) {
    bytes.at(offset + index) = static_cast<std::byte>(value);
  }
}

inline std::uint64_t get_big(Bytes bytes, std::size_t offset, std::size_t size) {
  std::uint64_t value = 0;
  for (const std::byte byte : bytes.subspan(offset, size)) {
    value = (value << 8U) | std::to_integer<std::uint64_t>(byte);
  }
  return value;
}

/// As a vendor numbers its ports. The port under test is host 0.
inline Gid host_gid(unsigned host) {
  Gid gid{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x00, 0x02, 0xc9, 0x03}};
  for (unsigned index = 0; index < 4; ++index) {
    gid.bytes.at(15 - index) = static_cast<std::uint8_t>((2 * host + 1) >> (8 * index));
  }
  return gid;
}

/// Up to 127 to each of the hosts from `first` to before `end`.
inline std::vector<PathRecord> paths_to_hosts(unsigned first, unsigned end, unsigned each = 4) {
  std::vector<PathRecord> paths;
  for (unsigned host = first; host < end; ++host) {
    for (unsigned path = 0; path < each; ++path) {
      paths.push_back({.sgid = host_gid(0),
                       .dgid = host_gid(host),
                       .slid = static_cast<std::uint16_t>(1 + path),
                       .dlid = static_cast<std::uint16_t>(1 + host),
                       .pkey = 0xffff,
                       .mtu = 2048,
                       .rate = 3,
                       .lifetime = 18});
    }
  }
  return paths;
}

/// The header of `request`, turned into that of its answer, and `size` bytes of zeros.
inline Buffer answer_to(Bytes request, std::size_t size, unsigned status = 0) {
  Buffer mad(sa_data + size);
  std::ranges::copy(request.first(24), mad.begin());
  put_big(mad, 3, 1, get_big(request, 3, 1) == 0x12 ? 0x92 : 0x81);
  put_big(mad, 4, 2, status);
  put_big(mad, 8, 4, 0x1234);  // the kernel's half of the transaction's number
  return mad;
}

inline Buffer table_answer(Bytes request, std::span<const PathRecord> paths,
                           std::size_t stride = 64) {
  Buffer mad = answer_to(request, paths.size() * stride);
  put_big(mad, 44, 2, paths.empty() ? 0 : stride / 8);
  std::size_t at = sa_data;
  for (const PathRecord& path : paths) {
    store(&mad[at + 8], path.dgid);
    store(&mad[at + 24], path.sgid);
    put_big(mad, at + 40, 2, path.dlid);
    put_big(mad, at + 42, 2, path.slid);
    put_big(mad, at + 44, 4, path.flow_label * 256 + path.hop_limit);
    put_big(mad, at + 48, 1, path.traffic_class);
    put_big(mad, at + 49, 1, 0x80);
    put_big(mad, at + 50, 2, path.pkey);
    put_big(mad, at + 52, 2, path.qos_class * 16U + path.sl);
    put_big(mad, at + 54, 1, path.mtu == 4096 ? 0x85 : 0x84);
    put_big(mad, at + 55, 1, 0x80U + path.rate);
    put_big(mad, at + 56, 1, 0x80U + path.lifetime);
    put_big(mad, at + 57, 1, path.preference);
    at += stride;
  }
  return mad;
}

/// Keeps the order of equals. Clang warns of what GCC 12's `std::stable_sort` uses.
inline void sort_stably(std::vector<PathRecord>& paths, auto PathRecord::* field) {
  std::list<PathRecord> sorted(paths.begin(), paths.end());
  sorted.sort([field](const auto& one, const auto& other) { return one.*field < other.*field; });
  paths.assign(sorted.begin(), sorted.end());
}

inline Buffer report_of(unsigned trap, const Gid& gid) {
  Buffer mad(256);
  put_big(mad, 0, 4, 0x01030206);
  put_big(mad, 8, 8, 0x1122334455667788);
  put_big(mad, 16, 2, 2);
  put_big(mad, sa_data, 4, 0x83000004);
  put_big(mad, sa_data + 4, 2, trap);
  store(&mad[sa_data + 16], gid);
  return mad;
}

}  // namespace railyard::test
