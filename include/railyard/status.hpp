#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <railyard/result.hpp>

namespace railyard {

/// What one discovery ping tells about a peer.
struct PeerInfo {
  struct Rail {
    std::string nid;
    std::string driver;
    bool up = false;
    detail::Extension<7> extension{};
  };

  std::uint64_t incarnation = 0;
  std::string name;
  std::string address;  ///< the one it advertises
  unsigned oldest_version = 0;
  unsigned newest_version = 0;
  unsigned workers = 0;
  std::vector<Rail> rails;
  detail::Extension<15> extension{};
};

/// What has happened on a lane; or on all the lanes, open and closed, of a rail, peer or worker.
/// docs/monitoring.md defines each.
struct Counters {
  std::uint64_t tx_bytes = 0;
  std::uint64_t rx_bytes = 0;
  std::uint64_t tx_messages = 0;
  std::uint64_t rx_messages = 0;
  std::uint64_t credit_stalls = 0;
  std::uint64_t queue_stalls = 0;
  std::uint64_t failovers = 0;
  std::uint64_t replayed_frames = 0;
  std::uint64_t duplicate_frames = 0;
  std::uint64_t damaged_frames = 0;
  std::uint64_t fault_drops = 0;
  std::uint64_t unhandled_messages = 0;
  std::uint64_t refused_requests = 0;
  std::uint64_t protocol_errors = 0;
  std::uint64_t budget_stalls = 0;
  std::uint64_t rejected_records = 0;
  detail::Reserved<8> reserved{};
};

/// A snapshot of a running node.
struct NodeStatus {
  struct Rail : Counters {
    std::string nid;
    std::string driver;
    std::string device;
    std::string state;    ///< `up`, `degraded`, `down` or `draining`
    unsigned health = 0;  ///< 0 to 1000
    unsigned priority = 0;
    int numa = -1;        ///< negative if unknown
    std::string pci{};    ///< empty for a virtual device
    std::string fault{};  ///< of a drill, in words
    std::uint64_t stray_frames = 0;
    std::uint64_t foreign_packets = 0;
    std::uint64_t damaged_packets = 0;
    std::uint64_t missed_packets = 0;
    detail::Extension<15> extension{};
  };
  struct PeerRail {
    std::string nid;
    std::string driver;
    std::string state;  ///< `up`, `degraded`, `failed`, or `down` if the peer says so
    unsigned health = 0;
    std::string reason;  ///< why it is not in use; empty if it is
    detail::Extension<7> extension{};
  };
  /// A local rail and a rail of the peer that could reach each other.
  struct Path {
    std::string local_nid;
    std::string peer_nid;
    std::string driver;
    std::string state;   ///< `active`, `standby`, `unused` or `failed`
    std::string reason;  ///< why it is not active
    unsigned health = 0;
    unsigned lanes = 0;
    detail::Extension<7> extension{};
  };
  struct Peer : Counters {
    std::uint64_t id = 0;  ///< from 1, and never used again by this node
    std::string address;
    std::string name;
    std::uint64_t incarnation = 0;
    unsigned sessions = 0;
    std::vector<PeerRail> rails{};
    std::vector<Path> paths{};
    detail::Extension<15> extension{};
  };
  struct Lane : Counters {
    std::uint64_t id = 0;    ///< from 1, and never used again by this node
    std::uint64_t peer = 0;  ///< its `id`
    unsigned worker = 0;
    std::string local_nid;
    std::string peer_nid;
    std::string driver;
    std::string state;  ///< `opening`, `up` or `closing`
    bool encrypted = false;
    detail::Extension<6> extension{};
  };
  /// A handler that is set. Its count goes on if it is replaced.
  struct Handler {
    HandlerId id = 0;
    std::string kind;  ///< `message` or `call`
    std::uint64_t runs = 0;
    detail::Extension<7> extension{};
  };
  struct Worker : Counters {
    unsigned index = 0;
    std::vector<unsigned> cpus;
    int numa = 0;
    std::string state;  ///< `new`, `polling`, `sleeping` or `stopped`
    std::uint64_t sessions = 0;
    std::uint64_t lanes = 0;
    std::uint64_t callback_exceptions = 0;
    std::uint64_t busy_ns = 0;
    unsigned busy_percent = 0;            ///< of the last five seconds
    std::uint64_t longest_poll_ns = 0;    ///< of the last minute
    std::uint64_t send_budget_bytes = 0;  ///< in use
    std::uint64_t receive_budget_bytes = 0;
    std::uint64_t stalled_sessions = 0;  ///< that wait for room in `receive-budget`
    std::uint64_t send_budget_limit_bytes = 0;
    std::uint64_t receive_budget_limit_bytes = 0;
    /// Those accepted and not yet ended. Tagged offers and a backlog can take it past the next.
    std::uint64_t pending_operations = 0;
    std::uint64_t max_operations = 0;
    std::uint64_t unanswered_calls = 0;    ///< of peers, whose responders the application holds
    std::uint64_t backlog_operations = 0;  ///< the pending ones that wait for room to start
    std::uint64_t posted_receives = 0;  ///< with probes and claims, that have matched nothing yet
    std::uint64_t unexpected_messages = 0;  ///< tagged ones that wait here for a receive
    std::vector<Handler> handlers{};
    detail::Extension<15> extension{};
  };
  /// A device whose memory the node has used.
  struct Gpu {
    struct Rail {
      std::string nid;
      std::string mapping;  ///< of the latest memory: `dma-buf`, `peermem`, `ipc` or `staged`
      detail::Extension<7> extension{};
    };

    std::string name;
    std::string pci;
    std::uint64_t staged_bytes = 0;  ///< copied to or from host memory
    std::uint64_t ipc_bytes = 0;     ///< copied to or from another process's device memory
    std::vector<Rail> rails;         ///< without RDMA rails that it has not needed
    detail::Extension<7> extension{};
  };
  /// Memory that the application has registered or allocated.
  struct Region {
    std::uint64_t id = 0;  ///< from 1, and never used again by this node
    std::uint64_t size = 0;
    std::string memory;        ///< `host`, or a device such as `cuda:0`
    std::string rights;        ///< `none`, `read`, `write` or `read_write`
    std::uint64_t keys = 0;    ///< that are live, its own included
    std::uint64_t leases = 0;  ///< that are live, and have pages in it
    detail::Extension<7> extension{};
  };

  std::string name;
  std::string address;
  std::uint64_t incarnation = 0;
  bool huge_pages = false;
  std::uint64_t discoveries = 0;          ///< discovery exchanges that this node began
  std::uint64_t refused_connections = 0;  ///< on the discovery port or on a rail
  std::vector<Rail> rails;
  std::vector<Peer> peers;
  std::vector<Worker> workers;
  std::vector<Gpu> gpus{};
  std::vector<Lane> lanes{};  ///< the oldest `max_listed_lanes` of those that are open
  std::string metrics{};      ///< where the Prometheus endpoint listens; empty if there is none
  std::uint64_t uptime_ns = 0;
  std::vector<Region> regions{};  ///< the oldest `max_listed_regions`
  std::uint64_t regions_in_use = 0;
  std::uint64_t region_bytes = 0;
  std::uint64_t leases = 0;  ///< whose keys are live
  detail::Extension<31> extension{};

  static constexpr std::size_t max_listed_lanes = 4096;
  static constexpr std::size_t max_listed_regions = 1024;
};

RAILYARD_API std::string to_json(const NodeStatus& status);
/// Asks this user's node of this name, on this host, for its status as JSON. Root can also ask
/// another user's.
RAILYARD_API Result<std::string> query_status(std::string_view name);

}  // namespace railyard
