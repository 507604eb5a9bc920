// The kernel's rdma_cm for one process. manager.cpp keeps the ids and their
// events, commands.cpp answers librdmacm, and protocol.cpp talks to the peers.
#pragma once

#include <deque>

#include "cm/id.hpp"
#include "core/chance.hpp"

namespace vnic::cm {

class Manager : public Transport, private Wire::Receiver {
 public:
  explicit Manager(Machine& machine);

  bool step() override;
  [[nodiscard]] int descriptor() const override { return wire_.descriptor(); }
  [[nodiscard]] std::chrono::nanoseconds watch(std::chrono::nanoseconds idle) const override;

  /// The descriptor is readable while the channel has events.
  int open_channel();
  void close_channel(int channel);
  /// False if it asks for an event and there is none. Throws std::system_error to refuse.
  bool execute(int channel, Bytes written);

 private:
  using State = Id::State;
  using Kind = Message::Kind;

  struct Pending {
    std::uint32_t owner;  // the listener, for a request
    rdma_ucm_event_resp event;
  };
  using Queue = std::deque<Pending>;

  // Ids and events.
  Id& create(int channel, std::uint16_t space);
  Id& find(int channel, std::uint32_t number);
  void destroy(Id& id);
  /// Makes it show in --stats.
  void count(Id& id, Place device, Resource resource);
  void attach(Id& id, Place device);
  void bind(Id& id, std::optional<Place> device, std::uint16_t port);
  [[nodiscard]] std::vector<Place> devices_of(std::optional<Place> device) const;
  [[nodiscard]] bool has_address(Place place) const;
  [[nodiscard]] std::atomic<std::uint32_t>& listener_at(Place place, bool sidr,
                                                        std::uint16_t port) const;
  [[nodiscard]] Counters& counters_of(const Id& id) const;
  [[nodiscard]] static rdma_ucm_event_resp event_for(const Id& id, Event event, int status = 0);
  void post(const Id& owner, const rdma_ucm_event_resp& event);
  void post(const Id& id, Event event, int status = 0) { post(id, event_for(id, event, status)); }
  /// Changes a channel's events, and keeps its descriptor in step.
  void edit(int channel, const std::function<void(Queue&)>& change);
  Queue withdraw(const Id& id);

  // Commands.
  void create_id(int channel, const rdma_ucm_create_id& request);
  void destroy_id(int channel, const rdma_ucm_destroy_id& request);
  void migrate_id(int channel, const rdma_ucm_migrate_id& request);
  bool get_event(int channel, std::uint64_t response, std::size_t room);
  void bind_address(Id& id, const sockaddr_in6& address);
  void resolve_address(Id& id, const rdma_ucm_resolve_ip& request);
  void resolve_route(Id& id, std::uint32_t timeout_ms);
  void listen(Id& id, std::uint32_t backlog);
  void set_option(Id& id, const rdma_ucm_set_option& request);
  void set_path(Id& id, Bytes value);
  void connect(Id& id, const rdma_ucm_conn_param& parameters);
  void accept(Id& id, const rdma_ucm_accept& request);
  void reject(Id& id, const rdma_ucm_reject& request);
  void disconnect(Id& id);
  void notify(Id& id, std::uint32_t event);

  // The protocol.
  [[nodiscard]] Engine::Clock::duration retry_time() const;
  void begin_resolving(Id& id, State state, std::uint32_t timeout_ms);
  void try_resolving(Id& id);
  [[nodiscard]] static Message message_from(const Id& id, Kind kind, std::uint8_t status = 0);
  /// Sends a message that needs an answer.
  void ask(Id& id, State state, const Message& message);
  void transmit(Id& id);
  bool passes(const Message& message);
  void answer(LinkId link, Message message);
  /// For a message that no id takes.
  void turn_back(LinkId link, const Message& message, Kind kind, std::uint8_t status);
  void on_due(Id& id);
  void retry_soon(Id& id) const;
  static void settle(Id& id, State state);
  void enter_timewait(Id& id);
  /// What the kernel says for an id that is destroyed.
  void say_goodbye(const Id& id);
  void on_packet(LinkId link, Bytes packet) override;
  void on_hangup(LinkId link) override;
  void on_orphaned(Id& id, bool just_died);
  void on_request(LinkId link, const Message& request);
  void on_message(Id& id, const Message& message);
  void on_reply(Id& id, const Message& reply);
  void on_sidr_reply(Id& id, const Message& reply);
  void on_reject(Id& id, const Message& reject);
  void on_disconnect_request(Id& id);

  Machine& machine_;
  Fabric& fabric_;
  Wire wire_;
  Chance chance_;
  std::map<int, Queue> channels_;
  std::map<std::uint32_t, Id> ids_;
  std::uint32_t last_id_ = 0;
  Engine::Clock::time_point next_round_;
};

/// Leads from an id's port to its peer.
ib_uverbs_ah_attr address_vector(const Id& id);

}  // namespace vnic::cm
