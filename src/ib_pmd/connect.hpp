#pragma once

// Making lanes. rdma_cm finds the path and carries the handshake, but the queue pairs are the
// driver's own, so that it sets every attribute itself.

#include <memory>

#include "base/list.hpp"
#include "ib_pmd/address.hpp"
#include "ib_pmd/link.hpp"
#include "pmd/rail.hpp"

namespace railyard::ib {

/// A rail's end of its connections. The slow path owns it.
struct LocalEnd {
  pmd::RailContext& context;
  std::shared_ptr<verbs::Device> device;
  std::uint8_t port_number;
  Settings settings;
  verbs::CmChannel channel;
  /// The last one that the port had.
  PortAddress address{};
  List<Link> links{};

  /// `mlx5_0:1`.
  [[nodiscard]] std::string name() const;
};

/// If `peer` is an error, the attempt ends in it.
std::unique_ptr<pmd::Attempt> connect_lane(const std::shared_ptr<LocalEnd>& local,
                                           const std::shared_ptr<pmd::Port>& port,
                                           const Result<SocketAddress>& peer, Bytes ticket,
                                           Function<void(Result<pmd::Connection>)> on_done);

/// Answers a connection request, with a lane or a refusal.
void accept_lane(LocalEnd& local, pmd::Rail& rail, verbs::CmEvent& event);

}  // namespace railyard::ib
