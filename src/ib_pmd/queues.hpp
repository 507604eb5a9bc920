#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "ib_pmd/mlx5/receive_rings.hpp"
#include "ib_pmd/settings.hpp"
#include "verbs/buffer_supply.hpp"

namespace railyard::ib {

// A queue pair that fails completes every work request, signalled or not, and a completion queue
// that overruns is ruined. Sizing it for all send queues being full would be wasteful, so each send
// queue owns a few entries and borrows the rest.

/// The most that a send queue has outstanding, besides its drain marker. Verbs counts work
/// requests here, and mlx5 its blocks.
inline constexpr unsigned send_queue_depth = 255;
/// An XRC initiator's queue is deeper, since it serves many lanes.
inline constexpr unsigned shared_send_queue_depth = 1023;
inline constexpr unsigned own_entries = 24;
inline constexpr unsigned shared_entries = 4096;
/// The most completions that one poll handles.
inline constexpr unsigned poll_budget = 32;

/// A rail's XRC domain, which keeps its device open.
using XrcDomain = std::shared_ptr<ibv_xrcd>;

/// A worker's completion queue, receive queue and buffers, for RC or for XRC. Its queue pairs share
/// it, so it lasts until they have all gone.
struct Queues : Immovable {
  struct Spec {
    std::shared_ptr<verbs::Device> device;
    pmd::PortSpec port;
    Settings settings;
    XrcDomain xrc;  ///< null for RC
    std::shared_ptr<Inbox> slow_path;
    std::shared_ptr<verbs::Waker> waker{};
  };

  static Result<std::shared_ptr<Queues>> create(const Spec& spec);

  /// Whether the driver writes and reads mlx5's queues itself.
  [[nodiscard]] bool direct() const { return completion_ring.has_value(); }

  std::shared_ptr<verbs::Device> device;
  XrcDomain xrc;
  std::shared_ptr<verbs::Waker> waker;
  unsigned max_lanes = 0;
  std::atomic<unsigned> lanes = 0;
  std::shared_ptr<verbs::BufferSupply> send_buffers;
  std::shared_ptr<verbs::BufferSupply> receive_buffers;
  verbs::CompletionChannel channel;
  verbs::CompletionQueue completions;
  verbs::SharedReceiveQueue receives;
  std::uint32_t receives_number = 0;  ///< XRC initiators name the SRQ by this

  // The rest is for direct queues. A thread domain gives the queue pairs a doorbell register that
  // nobody else rings.
  verbs::ThreadDomain thread_domain;
  verbs::ProtectionDomain parent_domain;
  // Only the worker uses these three.
  std::optional<mlx5::ReceiveRing> receive_ring;
  std::optional<mlx5::CompletionRing> completion_ring;
  std::uint32_t blueflame_offset = 0;
};

}  // namespace railyard::ib
