#pragma once

#include <memory>
#include <optional>

#include "eth_pmd/wire.hpp"

namespace railyard::eth {

/// Puts together the frames that come to one worker in fragments. It asks for nothing again: a
/// frame that has lost a fragment gives way to later ones, and the session sends it anew.
class Reassembly : Immovable {
 public:
  /// Whether a fragment of `size` bytes can be what its header says, on a lane with such packets.
  static bool is_plausible(const Headers& headers, std::size_t size, std::size_t packet_size);
  /// Takes a plausible fragment. If that completes its frame, returns the frame, which is valid
  /// until the next call. On an encrypted lane, a frame's packets have consecutive numbers. That
  /// keeps fragments of two frames apart, even if the network holds one back on purpose.
  Bytes add(const Headers& headers, Bytes fragment, std::size_t packet_size,
            std::optional<std::uint64_t> packet_number = {});
  /// Drops the fragments of a lane that has ended, since a later one could be given its key.
  void forget(LaneKey lane);

 private:
  static constexpr std::size_t capacity = 128;

  struct Key {
    LaneKey lane = 0;
    std::uint64_t frame = 0;
    std::uint8_t fragments = 0;  ///< 0 if the place is free

    bool operator==(const Key&) const = default;
  };
  struct Frame {
    alignas(8) std::array<std::byte, pmd::standard_frame_size> bytes;
    std::size_t size;
    unsigned missing;  ///< a bit for each fragment
  };

  std::size_t place_of(const Key& name);

  std::array<Key, capacity> names_{};
  std::size_t newest_ = 0;
  // Its pages are touched only as they are used.
  std::unique_ptr<std::array<Frame, capacity>> frames_ =
      std::make_unique_for_overwrite<std::array<Frame, capacity>>();
};

}  // namespace railyard::eth
