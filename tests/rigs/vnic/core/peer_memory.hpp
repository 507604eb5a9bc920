// How a NIC reaches a GPU's memory. The stand-in libcuda implements this, and the model looks it up
// at run time, so neither links to the other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace vnic {

class PeerMapping {
 public:
  virtual ~PeerMapping() = default;
  /// For reading only.
  [[nodiscard]] virtual std::byte* data() const = 0;
  /// False if DMA would fault.
  [[nodiscard]] virtual bool reachable() const = 0;
  virtual void write(std::size_t offset, std::span<const std::byte> bytes) = 0;
  /// The NIC reads through it, which pushes its earlier writes to the same GPU.
  virtual void note_read() = 0;

  const void* nic = nullptr;  // the same for all of one NIC's mappings
};

}  // namespace vnic

/// Maps from an offset in a dma-buf or, if that is -1, from a device pointer. Returns an errno.
extern "C" int vnic_map_peer_memory(int dma_buf, std::uint64_t start, std::uint64_t length,
                                    vnic::PeerMapping** result);
