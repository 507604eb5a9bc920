#pragma once

// Memory that the CPU must not touch, such as a GPU's. Pass it to the same calls as any other.
// docs/gpudirect.md has the rules.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <railyard/function.hpp>
#include <railyard/operation.hpp>
#include <railyard/result.hpp>

namespace railyard {

/// Copies `from` to the start of `to`, wherever either lies, and waits for that.
RAILYARD_API Status copy_memory(MutableBytes to, Bytes from);

namespace cuda {

/// Makes an `Options::precondition` that waits for the work that is in a `CUstream` or
/// `cudaStream_t` now. The null, legacy and per-thread streams are those of the GPUs that hold the
/// operation's buffers or, if none does, of every GPU that the process uses.
RAILYARD_API Result<Precondition> after_stream(void* stream);
/// Makes a precondition that waits for a `CUevent` or `cudaEvent_t`, which is borrowed until the
/// operation ends.
RAILYARD_API Result<Precondition> after_event(void* event);

}  // namespace cuda

// The rest is for those who add a kind of accelerator.

/// The allocation that an address belongs to.
struct DeviceAllocation {
  unsigned device = 0;
  /// The whole allocation. It is empty if that is not known, or not all of it is backed.
  MutableBytes extent{};
  /// A number that no other allocation or chunk of this process ever has. With 0, or with neither
  /// extent nor chunk, mappings of the allocation are not cached.
  std::uint64_t id = 0;
  bool nic_can_map = false;
  /// Whether a NIC's writes can trail its completions until that NIC has read from the device.
  bool needs_nic_flush = false;
  /// If there is no extent: the part around the address that is backed for as long as `id` lives.
  MutableBytes chunk{};
  detail::Reserved<2> reserved{};
};

/// Lets another process on the host reach a range. Only its provider reads it.
using DeviceHandle = std::array<std::byte, 112>;

/// Device memory that stays usable for as long as this lives. Any thread may destroy it.
using DeviceLease = std::shared_ptr<std::byte>;

struct DmaBuf {
  int fd = -1;               ///< the caller closes it
  std::uint64_t offset = 0;  ///< of the range's first byte
};

struct DeviceCopy {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

/// Makes batches of copies in order, behind nothing but each other. One thread uses it at a time.
/// It is destroyed only when it has none under way.
class DeviceQueue {
 public:
  DeviceQueue() = default;
  DeviceQueue(const DeviceQueue&) = delete;
  DeviceQueue& operator=(const DeviceQueue&) = delete;
  virtual ~DeviceQueue() = default;

  /// Starts a batch. Either end of a copy may be host memory. After an error, some copies may be
  /// under way.
  virtual Status start(std::span<const DeviceCopy> batch) = 0;
  /// Says how the oldest batch ended, and forgets it. It gives "try again" if the batch has not
  /// ended.
  virtual Status take_oldest() = 0;
  /// Returns when no copy is under way. Batches must still be taken.
  virtual void wait() = 0;
};

/// One kind of accelerator. Any thread may call it, and several at once. No poll calls
/// `allocate_pinned` or `open_shared`, or destroys a lease, so those may wait for running kernels.
///
/// A later release adds its calls at the end of this class and of `DeviceQueue`, and makes them
/// only if a new capability is set. So a provider that was built before them keeps working.
class RAILYARD_API DeviceProvider {
 public:
  /// Says which calls the provider overrides. The first three capabilities are required, and
  /// `dma_buf` and `peer_memory` need `flushes` or `orders_writes`.
  struct Capabilities {
    bool recognises = false;     ///< `recognise`
    bool locates = false;        ///< `pci_address`
    bool copies = false;         ///< `open_queue` and `allocate_pinned`
    bool shares = false;         ///< `share` and `open_shared`
    bool flushes = false;        ///< `needs_flush` and `flush`
    bool orders_writes = false;  ///< what a NIC has written is always visible on the device
    bool dma_buf = false;        ///< `export_dma_buf`
    bool peer_memory = false;    ///< a kernel module lets NICs register its pointers as they are
    detail::Reserved<3> reserved{};
  };

  DeviceProvider();
  DeviceProvider(const DeviceProvider&) = delete;
  DeviceProvider& operator=(const DeviceProvider&) = delete;
  virtual ~DeviceProvider();

  /// The provider's name. Its devices are called `NAME:0`, `NAME:1` and so on.
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual Capabilities capabilities() const = 0;

  /// Finds the allocation at `address`. It gives nothing for memory that is not the provider's, or
  /// that the CPU may use. It must be quick, since it is asked about every payload that is not on
  /// the sender's stack, on the brk heap or in a host region.
  virtual Result<std::optional<DeviceAllocation>> recognise(const std::byte* address);
  /// Gives an address such as `0000:53:00.0`. No other call names a device until this one has
  /// succeeded for it.
  virtual Result<std::string> pci_address(unsigned device);

  virtual Result<std::unique_ptr<DeviceQueue>> open_queue(unsigned device);
  /// Allocates host memory that the device copies to and from without the CPU.
  virtual Result<DeviceLease> allocate_pinned(unsigned device, std::size_t size);
  /// Allocates device memory. Only `Node::allocate_on` needs it.
  virtual Result<DeviceLease> allocate(unsigned device, std::size_t size);

  /// Gets a range ready for NICs and peers, when it is registered.
  virtual Status prepare(unsigned device, MutableBytes range);
  virtual Result<DmaBuf> export_dma_buf(unsigned device, MutableBytes range);
  virtual bool needs_flush(unsigned device);
  /// Makes visible on the device all that NICs have written to it.
  virtual Status flush(unsigned device);

  virtual Result<DeviceHandle> share(unsigned device, MutableBytes range);
  /// Opens the first `size` bytes of another process's range, for the queues of `device`. The
  /// handle comes from a peer, and may be another provider's.
  virtual Result<DeviceLease> open_shared(unsigned device, const DeviceHandle& handle,
                                          std::size_t size);
};

/// Adds a provider for the whole process. CUDA's, named `cuda`, registers itself once the program
/// has loaded libcuda.
RAILYARD_API Status register_device_provider(std::unique_ptr<DeviceProvider> provider);
/// Stops recognising a provider's memory. Once the last region, mapping and copy of it has ended,
/// the provider is destroyed and `on_done` runs, on any thread.
RAILYARD_API Status unregister_device_provider(std::string_view name, Function<void()> on_done);

}  // namespace railyard
