#pragma once

// The control half of the driver contract. The slow path owns rails, and no call on it blocks.

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <typeindex>
#include <vector>

#include <railyard/device.hpp>

#include "base/codec.hpp"
#include "base/net_spec.hpp"
#include "base/socket.hpp"
#include "pmd/lane_keys.hpp"
#include "pmd/port.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard::pmd {

/// Tickets are what two nodes show each other when a lane is connected. Drivers carry them unread.
/// This size leaves a driver 16 bytes of rdma_cm's 56.
inline constexpr std::size_t max_ticket_size = 40;
/// A refusal's code reaches the other side, with at least this much of its detail.
inline constexpr std::size_t refusal_detail_size = 128;
/// Room for a message of `small_message_size` and its headers.
inline constexpr std::size_t standard_frame_size = 8192 + 64;

using railyard::max_lanes_per_pair;

/// One lane is one flow, which a switch or a bond keeps on one path, and which carries at most
/// `lane_gbits`. `link_gbits` is the sum over a bond's `members`, or 0 if it is unknown.
constexpr unsigned lanes_to_fill(unsigned link_gbits, unsigned lane_gbits, unsigned members) {
  const unsigned flows = (link_gbits + lane_gbits - 1) / lane_gbits;
  return std::clamp(std::max(flows, members), 1U, max_lanes_per_pair);
}

/// A rail as discovery describes it.
struct RailInfo {
  Nid nid;
  bool up = true;
  /// The driver's own. A peer's is unchecked input, and may grow at the end in later releases.
  Buffer metadata;
  /// How many lanes it takes to fill the link, by `lanes_to_fill`.
  unsigned lanes = 1;

  // The node fills these in, not the driver.

  std::uint16_t id = 0;  ///< stays the same for the rail's life
  unsigned priority = 0;
  bool lanes_are_set = false;  ///< `lanes` is the operator's number, and not the driver's
  int numa_node = -1;
  std::vector<unsigned> gpu_distances{};
  bool leaving = false;  ///< it is being removed, so drain it
};

/// The two ends of the connection over which a peer was discovered.
struct Route {
  /// False if that was a rail's own stream, which has no addresses.
  [[nodiscard]] bool is_tcp() const { return remote.family() != AF_UNSPEC; }

  SocketAddress local;
  SocketAddress remote;
  /// The peer knows its end by another address or port than `remote`.
  bool translated = false;
  /// The node's name for the peer.
  std::uint64_t peer = 0;
  /// For `Rail::connect`: which of the session's lanes on this pair of rails it is, from 0. Lanes
  /// that differ in this should take different paths, and so must not share a queue pair.
  unsigned lane_index = 0;
  /// For `Rail::connect`. Without them, the lane is in the clear.
  std::optional<LaneKeys> keys{};
};

struct PortSpec {
  int numa_node = 0;
  /// How many frames of `standard_frame_size` all the port's peers may have on their way at once.
  unsigned receive_credits = 0;
  /// How many frames may wait in the NIC's send queues, over all lanes.
  unsigned send_credits = 0;
};

struct Connection {
  std::unique_ptr<Lane> lane;
  Buffer ticket;  ///< the acceptor's
};

/// The node's consent to a lane.
struct Admission {
  [[nodiscard]] Error refusal_for(const Error& failure) const {
    return on_failure ? on_failure(failure) : failure;
  }

  std::shared_ptr<Port> port;
  Buffer ticket;
  /// Takes the lane. Dropped if the driver cannot build it.
  Function<void(std::unique_ptr<Lane>)> on_lane;
  /// Without them, the lane is in the clear.
  std::optional<LaneKeys> keys{};
  /// Runs instead of `on_lane` if the driver cannot build the lane while it can still refuse, and
  /// gives the refusal to send. A lack of queue pairs is `no_memory`. It may be empty.
  Function<Error(const Error&)> on_failure{};
};

class Rail;

/// What a node lends its rails. It outlives them.
struct RailContext {
  /// The node's one `T`, which is made at first use. A driver keeps here what its rails share, and
  /// what it alone needs of the node.
  template <class T>
  T& state() {
    std::shared_ptr<void>& place = states[typeid(T)];
    place = place ? place : std::make_shared<T>();
    return *static_cast<T*>(place.get());
  }
  /// For what a rail leaves behind for the sake of its lanes: calls `is_needed` every `interval`,
  /// and destroys it once it says no.
  void linger(Duration interval, Function<bool()> is_needed);

  EventLoop& loop;
  /// Where the node listens for discovery.
  SocketAddress discovery_address;
  /// How long a peer that connects may take to show its ticket.
  Duration connect_timeout;
  /// Judges a peer that connects. The driver sends the error back as its refusal.
  Function<Result<Admission>(Rail&, Bytes ticket)> admit;
  /// A rail calls this, on the loop, as soon as `describe` may have changed. It may be empty,
  /// and must not destroy the rail.
  Function<void()> on_change{};
  /// The most ports that will be open on one rail.
  unsigned workers = 1;

  std::map<std::type_index, std::shared_ptr<void>> states{};
  std::list<Subscription> leftovers{};
};

/// Pins a range for one rail until destroyed, on any thread and perhaps after its rail. From then
/// on the NIC cannot touch the range.
class Registration : Immovable {
 public:
  virtual ~Registration() = default;
  [[nodiscard]] virtual MemoryHandle handle() const = 0;
};

/// Registers memory with one rail's NIC. Any thread may use it, and it may block.
class Registrar : Immovable {
 public:
  virtual ~Registrar() = default;
  /// The longest range, at any alignment, that one registration can hold if its pages are this
  /// long. The node registers a longer one in pieces.
  [[nodiscard]] virtual std::size_t max_size(std::size_t /*page_size*/) const { return SIZE_MAX; }
  /// `memory` is not empty. `rights` are the peers'; local copies need none.
  virtual Result<std::unique_ptr<Registration>> register_memory(MutableBytes memory,
                                                                Rights rights) = 0;
  /// The same for device memory that `exported` stands for.
  virtual Result<std::unique_ptr<Registration>> register_dma_buf(MutableBytes memory, Rights rights,
                                                                 const DmaBuf& exported) = 0;
  /// Returns when all that the NIC has written to a device has arrived there. `address` is any on
  /// that device that `handle` covers. Only the first call takes more than microseconds.
  virtual void flush_writes(const std::byte* /*address*/, MemoryHandle /*handle*/) {}
};

/// What a rail that sees raw packets has dropped since it was opened.
struct PacketDrops {
  std::uint64_t foreign = 0;
  std::uint64_t damaged = 0;
  std::uint64_t missed = 0;  ///< for lack of room
};

/// A connection being made. Destroying it gives up, also from inside its own callback.
class Attempt : Immovable {
 public:
  virtual ~Attempt() = default;
  /// Whether the peer's kernel has answered, which shows that the path works if its node is busy.
  [[nodiscard]] virtual bool has_reached_host() const { return false; }
};

/// One local network interface. It accepts lanes from when it is opened.
class Rail : Immovable {
 public:
  virtual ~Rail() = default;

  [[nodiscard]] virtual RailInfo describe() const = 0;
  [[nodiscard]] virtual std::string device() const = 0;
  /// Whether the device has been reset or removed, so that nothing opened on it will work again.
  /// The rail calls `RailContext::on_change`, and the node opens another when the device is back.
  [[nodiscard]] virtual bool is_defunct() const { return false; }
  [[nodiscard]] virtual PacketDrops packet_drops() const { return {}; }
  /// How likely `peer`, a rail on the same net, is to be the right partner: lower is better.
  /// Nothing, if it cannot be reached from here.
  [[nodiscard]] virtual std::optional<unsigned> distance_to(const RailInfo& peer,
                                                            const Route& route) const = 0;

  virtual Result<std::shared_ptr<Port>> open_port(const PortSpec& spec) = 0;
  /// `on_done` runs once, later, on the loop. The caller keeps its own deadline. The side that
  /// connects sends the first frame. A driver implements this with its `Handshakes`.
  virtual std::unique_ptr<Attempt> connect(const std::shared_ptr<Port>& port, const RailInfo& peer,
                                           const Route& route, Bytes ticket,
                                           Function<void(Result<Connection>)> on_done) = 0;

  /// Null if the rail needs no registration.
  virtual std::shared_ptr<Registrar> registrar() { return {}; }
};

/// Each driver has one function of this shape, `open_rails`, in its `rail.hpp`. A named device that
/// is missing is an error that lists those that exist; with no name, finding none is not.
using OpenRails = Result<std::vector<std::unique_ptr<Rail>>>(const RailSpec&, RailContext&);

}  // namespace railyard::pmd
