#pragma once

#include "ib_pmd/local_end.hpp"

namespace railyard::ib {

/// Follows a rail's device, its port and that port's address, on which it listens with rdma_cm. It
/// keeps the `LocalEnd` current, and fails its queue pairs with the port. The slow path owns it.
class PortWatch final : public verbs::CmUser {
 public:
  /// With an `interface`, only its addresses are used. `on_refreshed` follows whatever may have
  /// changed the rail, and `on_request` gets each peer's request for a connection.
  PortWatch(LocalEnd& local, std::string interface, Function<void()> on_refreshed,
            Function<void(verbs::CmEvent&)> on_request);
  virtual ~PortWatch() = default;

  /// Why the rail is down, if it is.
  [[nodiscard]] const Status& state() const { return state_; }
  [[nodiscard]] bool is_defunct() const { return defunct_; }

 private:
  void on_cm_event(verbs::CmEvent& event) override;
  void read_device_events(std::uint32_t ready);
  void on_device_event(const ibv_async_event& event);
  void become_defunct();
  void fail_queue_pairs();
  void refresh();
  void query_port_state();
  Status check_port() const;
  Status follow_address();
  void stop_listening();
  Status listen(const SocketAddress& ip);
  Result<verbs::CmId> listen_in(rdma_port_space space, const SocketAddress& address);

  LocalEnd& local_;
  std::string interface_;
  Function<void()> on_refreshed_;
  Function<void(verbs::CmEvent&)> on_request_;
  verbs::CmId listener_;
  verbs::CmId sidr_listener_;
  Status state_;
  bool defunct_ = false;
  Subscription cm_events_;
  Subscription device_events_;
  Subscription next_refresh_;
};

}  // namespace railyard::ib
