// A simulated host: a folder of the fabric, and the state that its processes share.
#pragma once

#include <chrono>
#include <compare>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "core/system.hpp"

namespace vnic {

inline constexpr std::uint32_t max_hosts = 1 << 16;
inline constexpr std::uint32_t max_devices = 256;
inline constexpr std::uint32_t max_qps = 1024;  // of an EFA device
inline constexpr std::uint32_t most_qps = 1 << 14;
/// An InfiniBand port has four LIDs, and a subnet has 0xBFFF.
inline constexpr std::uint32_t lmc = 2;
inline constexpr std::uint32_t max_ib_devices = 8;
inline constexpr std::uint32_t max_ib_hosts = (0xbfff >> lmc) / max_ib_devices;
inline constexpr std::uint32_t most_ahs = 0xffff;  // the last number means "unknown"
inline constexpr std::uint32_t most_mrs = 1 << 16;
inline constexpr std::uint32_t most_pages = 0xffff'ffff;
inline constexpr unsigned uverbs_major = 231;
inline constexpr unsigned first_uverbs_minor = 192;

using Gid = std::array<std::uint8_t, 16>;
/// All processes of a fabric share this clock.
using Moment = std::chrono::steady_clock::time_point;

/// Names a device in the fabric.
struct Place {
  std::uint16_t host = 0;
  std::uint16_t device = 0;

  auto operator<=>(const Place&) const = default;
  [[nodiscard]] Gid gid() const;
  static std::optional<Place> of(const Gid& gid);
  /// The first of an InfiniBand port's LIDs.
  [[nodiscard]] std::uint16_t lid() const;
  static std::optional<Place> of_lid(std::uint16_t lid);
  /// Its interface's address, in host order.
  [[nodiscard]] std::uint32_t ip() const;
  static std::optional<Place> of_ip(std::uint32_t ip);
};

/// The kernel's number for a device, which gets a new one when it comes back.
inline std::uint32_t kernel_index(std::uint32_t device, std::uint32_t life) {
  return life / 2 * max_devices + device;
}

enum class Model : std::uint8_t { efa, mlx5 };
enum class Generation : std::uint8_t { send, read, write };
enum class Speed : std::uint8_t { edr, hdr, ndr };

/// Fixed when the host is made.
struct Hardware {
  std::array<char, 64> name{};
  std::array<char, 16> pci{};
  Model model = Model::efa;
  Generation generation = Generation::write;
  std::uint32_t max_ah = 4096;
  std::uint32_t max_mr = most_mrs;
  std::uint32_t max_qp = 4096;
  std::uint64_t max_mr_size = ~std::uint64_t{0};
  std::uint32_t max_pages = most_pages;
  std::uint32_t max_writable_pages = most_pages;  // of one registration
  std::uint32_t mr_time_us = 0;
  std::uint32_t page_time_ns = 0;
  std::uint32_t late_writes_ms = 5;
  std::uint32_t switch_number = 0;
  std::optional<std::uint32_t> mtu;
  std::uint32_t gid_holes = 0;
  std::uint32_t bond_members = 0;
  Speed speed = Speed::edr;
  bool roce = false;
  bool one_ip_subnet = false;
  bool virtual_function = false;
  bool grh_required = false;
  bool absent_at_first = false;
  bool touches_pages = true;
  bool relaxed_only = false;
  bool checks_qkeys = true;
  bool checks_rdma_qkeys = true;
  bool ip = true;
  bool xrc = true;
  bool blueflame = true;
  bool thread_domains = true;

  bool operator==(const Hardware&) const = default;
  [[nodiscard]] std::uint32_t vendor() const { return model == Model::efa ? 0x1d0f : 0x15b3; }
  [[nodiscard]] std::uint32_t part() const;
};

using Counter = std::atomic<std::uint64_t>;

void raise_to(Counter& peak, std::uint64_t value);

struct Counters {
  Counter sends, receives, reads, writes, bytes;
  Counter rnrs, reordered, wrong_qkeys, events;
  Counter ahs_peak, ahs_refused, mrs_refused;
  Counter late_writes, relaxed_registrations;
  Counter pages_registered, registration_ns, registrations_at_once;
  Counter qps_created, qps_peak, doorbells, blueflames, inline_sends, scattered_to_cqe;
  Counter cm_requests, sidr_requests, sidr_repeats, routes_resolved;
  std::array<Counter, 3> registrations;  // by Pinned::Kind
  std::array<Counter, 32> errors;        // by vendor code or syndrome
};

/// The path of a connection that an InfiniBand port began.
struct alignas(8) Path {
  enum class Source : std::uint8_t { resolved, given, manual };

  std::uint16_t dlid;
  std::uint16_t slid;
  std::uint16_t sl;
  Source source;
  bool sidr;
};

struct RecentPaths {
  void add(Path path) { ring[count++ % ring.size()] = path; }

  Counter count;
  std::array<std::atomic<Path>, 256> ring;
};

struct DeviceState {
  [[nodiscard]] bool port_up() const { return port_changes % 2 == 0 && !removed(); }
  [[nodiscard]] bool removed() const { return life % 2 != 0; }

  Hardware hardware;
  std::atomic<bool> cut;
  /// Counts its removals and returns. What was made in an earlier life stays dead.
  std::atomic<std::uint32_t> life;
  std::atomic<Moment> paused_until;
  std::atomic<Moment> registering_until;
  std::atomic<std::uint32_t> port_changes;
  Counters counters;
  RecentPaths paths;
  /// The process that last made each QP, or 0. It may have died since.
  std::array<std::atomic<std::uint32_t>, most_qps> qp_owners;
};

/// The file `state`. Nothing in it needs a lock, so a stopped process holds up no other.
struct HostState {
  std::uint32_t device_count;
  std::atomic<std::uint32_t> last_process;
  std::array<DeviceState, max_devices> devices;
  /// The process that last listened on each rdma_cm port, by device and port space.
  std::array<std::array<std::array<std::atomic<std::uint32_t>, 1 << 16>, 2>, max_ib_devices>
      listeners;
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

enum class Resource : std::uint8_t {
  context,
  qp,
  ah,
  mr,
  rc_qp,
  xrc_send_qp,
  xrc_recv_qp,
  srq,
  cq,
  cm_id,
  listener,
  tcp_port,
  udp_port
};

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

  /// Entries in a device's table of pages.
  class Pages {
   public:
    Pages(Claims& claims, off_t share, std::uint64_t count);
    Pages(Pages&& other) noexcept
        : claims_(other.claims_), share_(other.share_), count_(std::exchange(other.count_, 0)) {}
    Pages& operator=(Pages&&) = delete;
    ~Pages();

   private:
    Claims* claims_;
    off_t share_;
    off_t count_;
  };

  explicit Claims(const std::filesystem::path& host_folder);

  /// The lowest free number below `limit`.
  std::optional<Claim> take(std::uint32_t device, Resource resource, std::uint32_t limit);
  std::optional<Claim> take_number(std::uint32_t device, Resource resource, std::uint32_t number);
  /// None if all the host's processes together would hold more than `limit`.
  std::optional<Pages> take_pages(std::uint32_t device, std::uint32_t process, std::uint64_t count,
                                  std::uint32_t limit);

  [[nodiscard]] std::uint64_t held_by_others(std::uint32_t device, Resource resource) const;
  [[nodiscard]] std::uint64_t pages_of_others(std::uint32_t device) const;

 private:
  [[nodiscard]] std::uint64_t locked_between(off_t begin, off_t end) const;

  Fd file_;
  /// By table. The kernel would grant a process its own lock again.
  std::map<off_t, std::vector<bool>> own_;
  /// Each process locks as many bytes as it holds pages, in a share of the file for each device.
  std::map<off_t, off_t> own_pages_;
};

}  // namespace vnic
