#pragma once

// How an encrypted lane's packets are sealed. A payload is followed by a tag, which also covers the
// driver's own headers, and by the packet's number.

#include <bitset>
#include <optional>

#include "base/aead.hpp"
#include "eth_pmd/wire.hpp"
#include "pmd/lane_keys.hpp"

namespace railyard::eth {

/// The numbers that have arrived, among the latest `width`.
class ReplayWindow {
 public:
  /// This exceeds what a packet can be overtaken by in the queues of a NIC and its workers.
  static constexpr std::size_t width = 4096;

  /// False if the number has been seen, or is too old to tell.
  [[nodiscard]] bool is_new(std::uint64_t number) const {
    return number >= end_ || (end_ - number <= width && !seen_[number % width]);
  }
  void add(std::uint64_t number);

 private:
  std::uint64_t end_ = 0;  ///< follows the highest number
  std::bitset<width> seen_;
};

/// A worker's end of an encrypted lane.
class PacketCipher : Immovable {
 public:
  struct Opened {
    Bytes payload;
    std::uint64_t number = 0;
  };

  explicit PacketCipher(const pmd::LaneKeys& keys);

  /// Seals a payload in place, and returns it with the `seal_size` bytes that this adds.
  Bytes seal(const Headers& headers, MutableBytes payload);
  /// Opens a payload in place. Gives nothing if it fails its check, or has come before.
  std::optional<Opened> open(const Headers& headers, MutableBytes sealed);

 private:
  Aead sealer_;
  Aead opener_;
  Aead pong_opener_;
  std::uint64_t packets_sealed_ = 0;
  ReplayWindow packets_;
  std::uint64_t next_pong_ = 0;
};

/// The slow path's end of an encrypted lane, which only answers pings. A pong has a key of its own
/// and its ping's number, so the two threads share no counter.
class PongSealer {
 public:
  explicit PongSealer(const pmd::LaneKeys& keys) : keys_(keys) {}

  /// Returns the pong's payload; or nothing, if the ping fails its check or has come before.
  std::optional<Buffer> answer(const Headers& ping, Bytes sealed, const Headers& pong);

 private:
  pmd::LaneKeys keys_;
  std::uint64_t next_ping_ = 0;
};

}  // namespace railyard::eth
