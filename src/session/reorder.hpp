#pragma once

#include <bitset>

#include "session/parcels.hpp"
#include "session/wire.hpp"

namespace railyard {

/// A frame that has passed the link's checks.
struct Arrival {
  [[nodiscard]] Bytes body() const { return {bytes, size}; }

  const std::byte* bytes;
  std::size_t size;
  std::uint32_t number;
  unsigned credits;  ///< to be released when the frame has been dealt with
  wire::Kind kind;
  std::uint8_t flags;
};

/// Frames that have overtaken an earlier one. They keep their credits, which bounds them.
class EarlyFrames : Immovable {
 public:
  struct Frame : Parcel {
    [[nodiscard]] Arrival arrival() const {
      return {bytes.data(), bytes.size(), number, credits, kind, flags};
    }

    std::uint32_t number = 0;
    unsigned credits = 0;
    wire::Kind kind{};
    std::uint8_t flags = 0;
  };

  [[nodiscard]] bool empty() const { return frames_.empty(); }
  [[nodiscard]] bool has(std::uint32_t number) const;
  /// False if the system is out of memory.
  [[nodiscard]] bool add(BlockPool& pool, const Arrival& arrival);
  /// Null unless that is the first. It stays until it is erased.
  [[nodiscard]] Frame* first_if(std::uint32_t number) const {
    Frame* const first = frames_.front();
    return first != nullptr && first->number == number ? first : nullptr;
  }
  void clear() { frames_.clear(); }

  /// For a selective acknowledgement: bit `n` stands for frame `expected + n`.
  [[nodiscard]] std::size_t bitmap_size(std::uint32_t expected) const;
  void write_bitmap(std::uint32_t expected, std::byte* to) const;

 private:
  /// The last that does not come after `number`.
  [[nodiscard]] Frame* at_or_before(std::uint32_t number) const;

  Parcels<Frame> frames_;  ///< by number
};

/// Frames that are being replayed in pieces, because the new lane's frames are shorter.
class Fragments : Immovable {
 public:
  struct Frame : Parcel {
    [[nodiscard]] bool whole() const { return have.count() * wire::fragment_size >= bytes.size(); }

    std::uint32_t number = 0;
    std::bitset<wire::max_fragments> have;
  };

  /// The frame that the piece is part of. Null if it does not fit that, if all the frames would be
  /// more than `most_bytes`, or if the system is out of memory.
  Frame* add(BlockPool& pool, std::uint32_t number, const wire::Fragment& fragment, Bytes piece,
             std::size_t most_bytes);
  void erase(std::uint32_t number);
  [[nodiscard]] bool empty() const { return frames_.empty(); }
  void clear() { frames_.clear(); }

 private:
  Parcels<Frame> frames_;
};

}  // namespace railyard
