// A simulated host: a folder of the fabric, and the state that its processes share.
#pragma once

#include <compare>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "core/system.hpp"

namespace vnic {

inline constexpr std::uint32_t max_hosts = 1 << 16;
inline constexpr std::uint32_t max_devices = 256;
inline constexpr std::uint32_t max_qps = 1024;
inline constexpr std::uint32_t most_ahs = 0xffff;  // the last number means "unknown"
inline constexpr std::uint32_t most_mrs = 1 << 16;
inline constexpr unsigned uverbs_major = 231;
inline constexpr unsigned first_uverbs_minor = 192;

using Gid = std::array<std::uint8_t, 16>;

/// Names a device in the fabric.
struct Place {
  std::uint16_t host = 0;
  std::uint16_t device = 0;

  auto operator<=>(const Place&) const = default;
  [[nodiscard]] Gid gid() const;
  static std::optional<Place> of(const Gid& gid);
};

enum class Generation : std::uint8_t { send, read, write };

/// Fixed when the host is made.
struct Hardware {
  std::array<char, 64> name{};
  std::array<char, 16> pci{};
  std::uint32_t vendor = 0x1d0f;
  Generation generation = Generation::write;
  std::uint32_t max_ah = 4096;
  std::uint32_t max_mr = most_mrs;

  bool operator==(const Hardware&) const = default;
  [[nodiscard]] std::uint32_t part() const;
};

using Counter = std::atomic<std::uint64_t>;

struct Counters {
  Counter sends, receives, reads, writes, bytes;
  Counter rnrs, reordered, wrong_qkeys, events;
  Counter ahs_peak, ahs_refused, mrs_refused;
  std::array<Counter, 32> errors;  // by vendor code
};

struct DeviceState {
  Hardware hardware;
  std::atomic<bool> cut;
  Counters counters;
  /// The process that last made each QP, or 0. It may have died since.
  std::array<std::atomic<std::uint32_t>, max_qps> qp_owners;
};

/// The file `state`. Nothing in it needs a lock, so a stopped process holds up no other.
struct HostState {
  std::uint32_t device_count;
  std::atomic<std::uint32_t> last_process;
  std::array<DeviceState, max_devices> devices;
};

class Host {
 public:
  static std::filesystem::path folder(const std::filesystem::path& fabric, std::uint32_t number);

  explicit Host(const std::filesystem::path& folder);

  [[nodiscard]] HostState& state() const { return *reinterpret_cast<HostState*>(file_.data()); }
  [[nodiscard]] std::span<DeviceState> devices() const {
    return std::span(state().devices).first(state().device_count);
  }

 private:
  Mapping file_;
};

enum class Resource : std::uint8_t { qp, ah, mr };

/// Shares out the numbered resources of a host's devices. Holding a number is holding a lock on one
/// byte of the file `claims`, so the kernel takes it back however the process ends.
class Claims {
 public:
  class Claim {
   public:
    Claim(Claims& claims, off_t table, std::uint32_t number)
        : claims_(&claims), table_(table), number_(number) {}
    Claim(Claim&& other) noexcept
        : claims_(std::exchange(other.claims_, nullptr)),
          table_(other.table_),
          number_(other.number_) {}
    Claim& operator=(Claim&&) = delete;
    ~Claim();

    [[nodiscard]] std::uint32_t number() const { return number_; }

   private:
    Claims* claims_;
    off_t table_;
    std::uint32_t number_;
  };

  explicit Claims(const std::filesystem::path& host_folder);

  /// The lowest free number below `limit`.
  std::optional<Claim> take(std::uint32_t device, Resource resource, std::uint32_t limit);

  [[nodiscard]] std::uint64_t held_by_others(std::uint32_t device, Resource resource) const;

 private:
  [[nodiscard]] std::uint64_t locked_between(off_t begin, off_t end) const;

  Fd file_;
  /// By table. The kernel would grant a process its own lock again.
  std::map<off_t, std::vector<bool>> own_;
};

}  // namespace vnic
