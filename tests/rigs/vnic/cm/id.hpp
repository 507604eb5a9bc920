// An rdma_cm id, and what the connection managers of two processes say to each other.
#pragma once

#include <netinet/in.h>

#include <rdma/rdma_user_cm.h>

#include "core/context.hpp"
#include "core/wire.hpp"

namespace vnic::cm {

/// As rdma_cma.h numbers them. That header clashes with the kernel's.
enum class Event : std::uint8_t {
  address_resolved = 0,
  address_error = 1,
  route_resolved = 2,
  route_error = 3,
  connect_request = 4,
  connect_response = 5,
  unreachable = 7,
  rejected = 8,
  established = 9,
  disconnected = 10,
  device_removal = 11,
  timewait_exit = 15,
};

// Bytes of private data. A request has 36 fewer than InfiniBand's, for its IP header.
inline constexpr std::uint8_t request_room = 56;
inline constexpr std::uint8_t reply_room = 196;
inline constexpr std::uint8_t reject_room = 148;
inline constexpr std::uint8_t sidr_request_room = 180;
inline constexpr std::uint8_t sidr_reply_room = 136;

// The reasons of a reject, and the statuses of a SIDR reply.
inline constexpr std::uint8_t peer_gave_up = 4;
inline constexpr std::uint8_t invalid_id = 6;
inline constexpr std::uint8_t no_listener = 8;
inline constexpr std::uint8_t by_consumer = 28;
inline constexpr std::uint8_t sidr_no_listener = 1;
inline constexpr std::uint8_t sidr_rejected = 2;

inline constexpr std::uint32_t udp_qkey = 0x0123'4567;

/// A path, as one end sees it. On RoCE too it has the LIDs, which the program is not shown.
struct Route {
  std::uint16_t dlid;
  std::uint16_t slid;
  std::uint16_t pkey;
  std::uint8_t sl;
  std::uint8_t mtu;
  std::uint8_t rate;
  std::uint8_t lifetime;
  bool global;
};

/// What one end asks for.
struct Terms {
  std::uint32_t qp;
  std::uint32_t psn;  // the first that it expects
  std::uint32_t qkey;
  std::uint8_t responder_resources;
  std::uint8_t initiator_depth;
  std::uint8_t retry_count;
  std::uint8_t rnr_retry_count;
  std::uint8_t flow_control;
  std::uint8_t srq;
};

struct Message {
  enum class Kind : std::uint8_t {
    request,
    reply,
    ready,
    reject,
    disconnect_request,
    disconnect_reply,
    sidr_request,
    sidr_reply,
    /// Stands for an answer that was lost. A timer would mistake a slow process for a loss.
    lost,
  };

  Kind kind;
  std::uint8_t status;
  bool answered_before;
  Place from;
  Place to;
  std::uint32_t from_id;
  std::uint32_t to_id;
  std::uint16_t from_port;
  std::uint16_t to_port;
  Route route;
  Terms terms;
  std::array<std::uint8_t, reply_room> data;
};
static_assert(sizeof(Message) <= Wire::max_header);

struct Id {
  /// In the order of a connection's life.
  enum class State : std::uint8_t {
    idle,
    bound,
    listening,
    resolving_address,
    address_resolved,
    resolving_route,
    route_resolved,
    request_sent,
    request_received,
    reply_sent,
    reply_received,
    established,
    disconnect_sent,
    disconnect_received,
    timewait,
    closed,
    removed,
  };

  [[nodiscard]] bool sidr() const { return space == RDMA_PS_UDP; }
  [[nodiscard]] bool awaits_answer() const {
    return state == State::request_sent || state == State::reply_sent ||
           state == State::disconnect_sent;
  }
  /// Once it has a device.
  [[nodiscard]] Place place() const { return device.value_or(Place{}); }
  [[nodiscard]] Port own_port() const { return {place(), *hardware}; }
  /// Of the GIDs that stand for its addresses.
  [[nodiscard]] Framing framing() const {
    return hardware->roce ? Framing::v2_ipv4 : Framing::infiniband;
  }

  std::uint32_t number = 0;
  int channel = -1;
  std::uint64_t user = 0;  // 0 until a request is accepted
  std::uint16_t space = 0;
  State state = State::idle;
  std::uint32_t events_reported = 0;
  std::uint32_t backlog = 0;  // requests that may wait unread

  /// None while it is bound to every device.
  std::optional<Place> device;
  const Hardware* hardware = nullptr;
  std::uint32_t device_life = 0;
  sa_family_t family = AF_INET;
  std::uint16_t port = 0;
  std::vector<Claims::Claim> claims;
  std::optional<std::uint8_t> ack_timeout;

  std::uint32_t peer_ip = 0;
  Place peer;
  std::uint16_t peer_port = 0;
  std::uint32_t peer_id = 0;
  LinkId link = 0;
  std::optional<Route> route;
  bool route_given = false;
  bool passive = false;
  Terms own{};
  Terms theirs{};

  /// What it sends again when `due`, if it was `lost` and there are tries left.
  Message unanswered{};
  bool lost = false;
  unsigned tries = 0;
  std::optional<Engine::Clock::time_point> due;
};

}  // namespace vnic::cm
