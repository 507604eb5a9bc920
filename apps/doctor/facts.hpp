#pragma once

// All that the checks know, as plain data. gather.hpp fills it in, and judge.hpp reads it.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <railyard/status.hpp>

#include "base/net_spec.hpp"
#include "doctor/eal_arguments.hpp"
#include "ib_pmd/address.hpp"
#include "memory/gpu_use.hpp"
#include "rails/position.hpp"

namespace railyard::doctor {

/// What the settings ask for.
struct Requirements {
  std::string file{};
  /// If they cannot be read, the rest is that of the defaults.
  Status valid{};
  std::vector<RailSpec> nets{};
  EalMemory eal{};
  unsigned workers = 1;
  unsigned receive_credits = 0;
  unsigned send_credits = 0;
  GpuMemory gpu_memory = GpuMemory::automatic;
  AllowedMapping gpu_mapping = AllowedMapping::any;
  bool share_paths = false;
  bool encrypt = true;
};

struct KeyFacts {
  enum class Source : std::uint8_t { none, setting, named_file, default_file };

  Source source = Source::none;
  std::string path{};
  bool exists = false;
  bool can_be_made = false;
  unsigned mode = 0;
  Status usable{};

  /// Whether a node would start with it, and make no file.
  [[nodiscard]] bool is_ready() const { return usable && (exists || path.empty()); }
};

struct HugePool {
  std::size_t page_size = 0;
  bool is_default = false;
  std::size_t total = 0;  ///< in pages, as are the others
  /// Free and promised to nobody, or to be had on demand.
  std::size_t available = 0;
  std::map<int, std::size_t> total_by_numa_node{};
  std::map<int, std::size_t> free_by_numa_node{};
};

struct HugeMount {
  std::string path;
  std::size_t page_size = 0;
  bool writable = false;
};

struct MemoryFacts {
  /// Nothing if there is none, or the process is exempt.
  std::optional<std::size_t> lock_limit{};
  std::vector<HugePool> pools{};  ///< the default size first
  /// With --huge-dir, only that folder, and only if it lies in one.
  std::vector<HugeMount> mounts{};
};

/// How one process fared in reading its sibling's memory.
struct AttachFacts {
  Status tried{};
  int error = 0;
  bool killed = false;
  unsigned yama_scope = 0;
  bool seccomp = false;
};

enum class LinkLayer : std::uint8_t { infiniband, ethernet, efa };

/// InfiniBand's numbers, which Linux uses for every link layer.
enum class PhysicalState : std::uint8_t {
  unknown,
  sleep,
  polling,
  disabled,
  training,
  link_up,
  error_recovery,
};

inline unsigned bytes_of_mtu(ibv_mtu mtu) { return 128U << static_cast<unsigned>(mtu); }

struct RdmaPort {
  std::string name;
  LinkLayer layer = LinkLayer::infiniband;
  ibv_port_state state = IBV_PORT_ACTIVE;
  PhysicalState physical = PhysicalState::link_up;
  unsigned lid = 0;
  unsigned manager_lid = 0;
  unsigned mtu = 0;
  unsigned largest_mtu = 0;
  std::size_t gids = 0;
  std::vector<ib::PortAddress> addresses{};
  std::map<std::string, unsigned> interface_mtus{};
  int umad_error = 0;  ///< of opening its umad file
};

struct RdmaDevice {
  std::string name;
  std::string kernel_driver{};
  std::string file{};  ///< in /dev/infiniband; empty if the kernel offers none
  int file_error = 0;
  bool has_provider = true;
  bool has_node_guid = true;
  Status opened{};
  /// Why no driver of ours runs on it; empty if one does.
  std::string unsupported{};
  std::vector<RdmaPort> ports{};
};

struct RdmaFacts {
  std::vector<RdmaDevice> devices{};
  /// PCI addresses of RDMA hardware for which the kernel has made no device.
  std::vector<std::string> without_driver{};
  int rdma_cm_error = 0;
  bool root = false;
};

/// What came of registering a GPU's memory with its nearest NIC.
struct GpuTrial {
  std::string gpu;
  std::string nic{};  ///< empty if there is none
  Status allocated{};
  bool nic_can_map = false;
  Status dma_buf{};
  Status peermem{};
};

struct GpuFacts {
  std::size_t on_pci = 0;  ///< NVIDIA's
  Status cuda{};
  std::vector<GpuTrial> trials{};
};

struct WorkerPlace {
  std::vector<unsigned> cpus;
  int numa_node = unknown_numa_node;
};

struct RailPlace {
  std::string device;
  bool rdma = false;
  int numa_node = unknown_numa_node;
};

/// Where a node's workers and rails are: the node that runs, or the one that was tried.
struct Layout {
  std::string running_node{};
  bool on_huge_pages = false;
  std::vector<WorkerPlace> workers{};
  std::vector<RailPlace> rails{};
  /// By CPU, the lowest-numbered thread of its core.
  std::map<unsigned, unsigned> cores{};
  std::map<int, std::string> cpus_by_numa_node{};
  /// Pairs of different NUMA nodes that `numa-range` makes count as one.
  std::vector<std::pair<int, int>> near_numa_nodes{};
};

/// What came of starting a node.
struct NodeFacts {
  Status started{};
  /// Of the port that the settings name; the trial uses another.
  Status port_free{};
  std::vector<std::string> warnings{};
  std::vector<NodeStatus::Rail> rails{};
};

/// A rail whose interface has the subnet of another.
struct SharedSubnet {
  std::string interface;
  std::string sibling;
  bool rdma = false;
  /// Whether the routes send from its address by it, as they do for one sibling or by `ip rule`.
  bool routed = false;
  /// Why a lane cannot keep to it.
  Status pinnable{};
  /// Whether a sibling answers ARP for its address, or asks in its name.
  bool shares_arp = false;
};

struct Facts {
  Requirements requirements{};
  KeyFacts key{};
  MemoryFacts memory{};
  AttachFacts attach{};
  RdmaFacts rdma{};
  GpuFacts gpu{};
  NodeFacts node{};
  Layout layout{};
  std::vector<SharedSubnet> shared_subnets{};
};

}  // namespace railyard::doctor
