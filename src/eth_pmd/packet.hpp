#pragma once

#include <memory>

#include <rte_mbuf.h>

#include "eth_pmd/wire.hpp"

namespace railyard::eth {

struct PacketDeleter {
  void operator()(rte_mbuf* packet) const { rte_pktmbuf_free(packet); }
};
using Packet = std::unique_ptr<rte_mbuf, PacketDeleter>;

inline std::byte* start_of(const rte_mbuf& packet) {
  return static_cast<std::byte*>(packet.buf_addr) + packet.data_off;
}
inline std::byte* room_in(const rte_mbuf& packet) { return start_of(packet) + sizeof(Headers); }

// These two need a packet whose headers were written here, or that `inspect` has found to be
// `ours`.

inline const Headers& headers_of(const rte_mbuf& packet) {
  return *reinterpret_cast<const Headers*>(start_of(packet));
}
inline MutableBytes payload_of(const rte_mbuf& packet) {
  return {room_in(packet), packet.data_len - sizeof(Headers)};
}

struct Endpoint {
  rte_ether_addr mac{};
  Ip ip = 0;
};

enum class Verdict : std::uint8_t { ours, arp, foreign, damaged };

/// Classifies a received packet. One that is `ours` is left aligned, and without Ethernet's
/// padding.
Verdict inspect(rte_mbuf& packet, const Endpoint& self);

/// The headers that every packet in one direction of a lane starts from.
class HeaderTemplate {
 public:
  HeaderTemplate(const Endpoint& from, WorkerSlot from_slot, const Endpoint& to, WorkerSlot to_slot,
                 LaneKey to_end);
  /// The headers for an answer, which goes back to the hop that the packet came from.
  static HeaderTemplate reply_to(const Headers& received);

  /// Completes a packet whose `size` bytes of payload lie in its `room_in`.
  void write_headers(rte_mbuf& packet, bool offloads_checksums, Type type, std::size_t size,
                     std::uint8_t fragment = 0, std::uint16_t frame = 0) const;

  [[nodiscard]] const Headers& headers() const { return headers_; }
  /// The driver's own headers, as `write_headers` writes them.
  [[nodiscard]] Headers headers_for(Type type, std::uint8_t fragment = 0,
                                    std::uint16_t frame = 0) const {
    Headers headers = headers_;
    headers.type = type;
    headers.fragment = fragment;
    headers.frame = frame;
    return headers;
  }
  [[nodiscard]] bool is_local() const { return headers_.ip.dst_addr == headers_.ip.src_addr; }
  /// The receiver's NIC hashes the source port to choose a queue. The lane's index stays in it.
  void try_another_source_port();

 private:
  Headers headers_{};
};

}  // namespace railyard::eth
