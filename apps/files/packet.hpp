#pragma once

// Each request and reply of a copy is a packet: a checksum, and then the body that it covers. One
// that carries data is sealed where the data was read, and checked where it is written.

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include <railyard/message.hpp>

#include "base/codec.hpp"

namespace railyard::files {

/// XXH3 of 128 bits, the low half first.
using Checksum = std::array<std::uint64_t, 2>;

Checksum checksum(Bytes bytes);

struct Packet {
  Bytes bytes;
  std::shared_ptr<const void> owner;
};

Result<Packet> retain(const Message& message);
Packet seal(Bytes body);
/// The body of `size` bytes lies in `buffer` already, after room for the checksum.
Packet seal_in_place(std::shared_ptr<Buffer> buffer, std::size_t size);
/// The body, if it is undamaged.
Result<Bytes> unseal(Bytes packet);

/// Large buffers, which are used again because fresh pages cost more than filling them does.
class BufferPool {
 public:
  /// Of at least `size` bytes. It comes back from any thread, and may outlive the pool.
  std::shared_ptr<Buffer> take(std::size_t size);

 private:
  struct Spares {
    std::mutex mutex;
    std::vector<std::unique_ptr<Buffer>> buffers;
  };

  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

}  // namespace railyard::files
