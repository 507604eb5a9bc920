// rdma_cm, with ids that own no QP.
#include <arpa/inet.h>

#include <rdma/rdma_cma.h>

#include "tests/mlx5/end.hpp"

namespace vnic::test {
namespace {

constexpr std::uint16_t service = 988;

sockaddr_in address_of(int device, std::uint16_t port) {
  return {AF_INET, htons(port), {htonl(0x0a40'0001 + (static_cast<unsigned>(device) << 16))}, {}};
}

/// `length` bytes of 'x'.
rdma_conn_param offer(std::uint8_t length) {
  static const std::string data(255, 'x');
  rdma_conn_param parameters{};
  parameters.private_data = data.data();
  parameters.private_data_len = length;
  return parameters;
}

std::string padded(std::size_t length, std::size_t room) {
  return std::string(length, 'x') + std::string(room - length, '\0');
}

/// An id with a channel of its own.
struct Side {
  struct Event {
    int status;
    std::string data;
    rdma_cm_id* id;
  };

  explicit Side(rdma_port_space space, int device = 1)
      : listening_device(device), channel(rdma_create_event_channel(), rdma_destroy_event_channel) {
    rdma_cm_id* made = nullptr;
    rdma_create_id(channel.get(), &made, nullptr, space);
    id = own(made, rdma_destroy_id);
  }

  [[nodiscard]] Event next(rdma_cm_event_type expected) const {
    await([&] { return readable(channel->fd); });
    rdma_cm_event* raw = nullptr;
    rdma_get_cm_event(channel.get(), &raw);
    const auto event = own(raw, rdma_ack_cm_event);
    if (event->event != expected) {
      throw std::runtime_error(std::string(rdma_event_str(event->event)) + " came, not " +
                               rdma_event_str(expected));
    }
    const rdma_conn_param& parameters = event->param.conn;  // it begins as param.ud does
    return {event->status,
            {static_cast<const char*>(parameters.private_data), parameters.private_data_len},
            event->id};
  }

  void expect(rdma_cm_event_type type, int status = 0) const {
    EXPECT_EQ(next(type).status, status);
  }

  [[nodiscard]] int bind() const {
    sockaddr_in address = address_of(listening_device, service);
    return rdma_bind_addr(id.get(), reinterpret_cast<sockaddr*>(&address)) == 0 ? 0 : errno;
  }

  void listen() const {
    ASSERT_EQ(bind(), 0);
    ASSERT_EQ(rdma_listen(id.get(), 8), 0);
  }

  void resolve_address() const {
    sockaddr_in from = address_of(0, 0);
    sockaddr_in to = address_of(listening_device, service);
    ASSERT_EQ(rdma_resolve_addr(id.get(), reinterpret_cast<sockaddr*>(&from),
                                reinterpret_cast<sockaddr*>(&to), 1000),
              0);
  }

  void resolve() const {
    resolve_address();
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    ASSERT_EQ(rdma_resolve_route(id.get(), 1000), 0);
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  }

  [[nodiscard]] int connect(rdma_conn_param parameters) const {
    return rdma_connect(id.get(), &parameters) == 0 ? 0 : errno;
  }

  /// Sends a request to a listener, and returns the id that it makes there.
  [[nodiscard]] Owned<rdma_cm_id> request(const Side& listener,
                                          rdma_conn_param parameters = offer(0)) const {
    resolve();
    EXPECT_EQ(connect(parameters), 0);
    return own(listener.next(RDMA_CM_EVENT_CONNECT_REQUEST).id, rdma_destroy_id);
  }

  int listening_device;
  std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel;
  Owned<rdma_cm_id> id{nullptr, nullptr};
};

int accept(rdma_cm_id& id, rdma_conn_param parameters) {
  return rdma_accept(&id, &parameters) == 0 ? 0 : errno;
}

void bring_up(rdma_cm_id& id, ibv_qp& qp) {
  for (const auto state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    int mask = 0;
    ASSERT_EQ(rdma_init_qp_attr(&id, &attributes, &mask), 0);
    ASSERT_EQ(ibv_modify_qp(&qp, &attributes, mask), 0);
  }
}

Owned<rdma_cm_id> establish(const Side& client, const Side& server) {
  auto child = client.request(server);
  EXPECT_EQ(accept(*child, offer(0)), 0);
  client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
  EXPECT_EQ(rdma_establish(client.id.get()), 0);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  return child;
}

struct Cm : testing::Test {
  Cm() { server.listen(); }

  [[nodiscard]] int give_path(std::uint16_t dlid, std::uint32_t flags = 0x2b) const {
    ibv_path_data data{};
    data.flags = flags;
    data.path.dlid = htons(dlid);
    data.path.slid = htons(5);
    data.path.pkey = 0xffff;
    data.path.qosclass_sl = htons(3);
    data.path.mtu = 0x80 | IBV_MTU_2048;
    return rdma_set_option(client.id.get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data,
                           sizeof data);
  }

  Side server{RDMA_PS_TCP};
  Side client{RDMA_PS_TCP};
};

TEST_F(Cm, PrivateDataIsLimitedAndPadded) {
  client.resolve();
  EXPECT_EQ(client.connect(offer(57)), EINVAL);
  ASSERT_EQ(client.connect(offer(3)), 0);
  const auto request = server.next(RDMA_CM_EVENT_CONNECT_REQUEST);
  const auto child = own(request.id, rdma_destroy_id);
  EXPECT_EQ(request.data, padded(3, 56));
  EXPECT_EQ(accept(*child, offer(197)), EINVAL);
  ASSERT_EQ(accept(*child, offer(195)), 0);
  EXPECT_EQ(client.next(RDMA_CM_EVENT_CONNECT_RESPONSE).data, padded(195, 196));
}

TEST_F(Cm, ARejectCarriesItsReasonAndData) {
  const auto child = client.request(server);
  EXPECT_NE(rdma_reject(child.get(), offer(0).private_data, 149), 0);
  ASSERT_EQ(rdma_reject(child.get(), offer(0).private_data, 2), 0);
  const auto reject = client.next(RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(std::tuple(reject.status, reject.data), std::tuple(28, padded(2, 148)));
}

TEST_F(Cm, EachPortSpaceHasItsOwnPortsAndListeners) {
  EXPECT_EQ(Side(RDMA_PS_TCP).bind(), EADDRINUSE);
  EXPECT_EQ(Side(RDMA_PS_UDP).bind(), 0);
  const Side asker(RDMA_PS_UDP);
  asker.resolve();
  ASSERT_EQ(asker.connect(offer(0)), 0);
  asker.expect(RDMA_CM_EVENT_UNREACHABLE, 1);
  server.id.reset();
  client.resolve();
  ASSERT_EQ(client.connect(offer(0)), 0);
  client.expect(RDMA_CM_EVENT_REJECTED, 8);
}

TEST_F(Cm, AnOrdinaryIdConnectsXrcAndTheQpsOutliveIt) {
  const End near({.device = 0, .type = IBV_QPT_XRC_SEND});
  const End far({.device = 1, .type = IBV_QPT_XRC_RECV});
  rdma_conn_param parameters = offer(0);
  parameters.qp_num = near.qp->qp_num;
  auto child = client.request(server, parameters);
  bring_up(*child, *far.qp);
  parameters.qp_num = far.qp->qp_num;
  ASSERT_EQ(accept(*child, parameters), 0);
  client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
  bring_up(*client.id, *near.qp);
  ASSERT_EQ(rdma_notify(child.get(), IBV_EVENT_COMM_EST), 0);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  ASSERT_EQ(rdma_establish(client.id.get()), 0);
  EXPECT_EQ(figure(1, "cm_ids"), 2U);
  child.reset();
  client.expect(RDMA_CM_EVENT_DISCONNECTED);
  client.id.reset();
  EXPECT_EQ(figure(0, "cm_ids"), 0U);

  far.receive(7);
  near.post(near.request(IBV_WR_SEND, far), 8);
  EXPECT_EQ(far.next().wr_id, 7U);
}

TEST_F(Cm, ADisconnectNeedsBothEnds) {
  const auto child = establish(client, server);
  ASSERT_EQ(rdma_disconnect(client.id.get()), 0);
  server.expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_FALSE(readable(client.channel->fd));
  ASSERT_EQ(rdma_disconnect(child.get()), 0);
  client.expect(RDMA_CM_EVENT_DISCONNECTED);
  client.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST_F(Cm, AGivenPathIsUsedAndRecorded) {
  const auto resolved = figure(0, "routes_resolved");
  client.resolve_address();
  client.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  EXPECT_NE(give_path(10, IBV_PATH_FLAG_PRIMARY), 0);
  ASSERT_EQ(give_path(10), 0);
  client.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  ASSERT_EQ(client.connect(offer(0)), 0);
  const auto child = own(server.next(RDMA_CM_EVENT_CONNECT_REQUEST).id, rdma_destroy_id);
  EXPECT_EQ(ntohs(child->route.path_rec->dlid), 5);
  EXPECT_NE(tool("--stats").find(R"("given", "sidr": false, "dlid": 10, "slid": 5, "sl": 3}])"),
            std::string::npos);
  EXPECT_EQ(figure(0, "routes_resolved"), resolved);
}

TEST_F(Cm, AGivenPathToAnotherPortDoesNotConnect) {
  client.resolve_address();
  client.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  ASSERT_EQ(give_path(4), 0);
  client.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  ASSERT_EQ(client.connect(offer(0)), 0);
  client.expect(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
}

TEST_F(Cm, NothingCrossesACut) {
  client.resolve();
  const Outage cut("--cut mlx5_1", "--restore mlx5_1");
  ASSERT_EQ(client.connect(offer(0)), 0);
  client.expect(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  const Side late(RDMA_PS_TCP);
  late.resolve_address();
  late.expect(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
  EXPECT_FALSE(readable(server.channel->fd));
}

TEST(Sidr, PrivateDataIsLimitedAndPadded) {
  const Side server(RDMA_PS_UDP);
  const Side client(RDMA_PS_UDP);
  server.listen();
  client.resolve();
  EXPECT_EQ(client.connect(offer(181)), EINVAL);
  ASSERT_EQ(client.connect(offer(179)), 0);
  const auto request = server.next(RDMA_CM_EVENT_CONNECT_REQUEST);
  const auto child = own(request.id, rdma_destroy_id);
  EXPECT_EQ(request.data, padded(179, 180));
  EXPECT_EQ(accept(*child, offer(137)), EINVAL);
  ASSERT_EQ(accept(*child, offer(1)), 0);
  EXPECT_EQ(client.next(RDMA_CM_EVENT_ESTABLISHED).data, padded(1, 136));
  EXPECT_FALSE(readable(server.channel->fd));

  const Side refused(RDMA_PS_UDP);
  ASSERT_EQ(rdma_reject(refused.request(server).get(), offer(0).private_data, 2), 0);
  const auto reject = refused.next(RDMA_CM_EVENT_UNREACHABLE);
  EXPECT_EQ(std::tuple(reject.status, reject.data), std::tuple(2, padded(2, 136)));
}

TEST(Lossy, ALostSidrReplyBringsASecondRequest) {
  const Side server(RDMA_PS_UDP);
  server.listen();
  std::uint64_t repeats = 0;
  for (int i = 0; i < 60; ++i) {
    const Side client(RDMA_PS_UDP);
    ASSERT_EQ(accept(*client.request(server), offer(0)), 0);
    await([&] {
      if (readable(server.channel->fd)) {
        ++repeats;
        accept(*own(server.next(RDMA_CM_EVENT_CONNECT_REQUEST).id, rdma_destroy_id), offer(0));
      }
      return readable(client.channel->fd);
    });
    client.expect(RDMA_CM_EVENT_ESTABLISHED);
  }
  EXPECT_GT(repeats, 0U);
  EXPECT_EQ(figure(1, "sidr_repeats"), repeats);
}

TEST(Lossy, EachConnectionIsStillMadeOnce) {
  const Side server(RDMA_PS_TCP);
  server.listen();
  for (int i = 0; i < 40; ++i) {
    const Side client(RDMA_PS_TCP);
    establish(client, server);
  }
  EXPECT_FALSE(readable(server.channel->fd));
}

TEST(Lacking, APortHasNoAddress) { EXPECT_EQ(Side(RDMA_PS_TCP).bind(), EADDRNOTAVAIL); }

TEST(RoceCm, BothEndsGetTheRequestersMtuAndTheirGidsForIpv4) {
  const Side server(RDMA_PS_TCP);
  server.listen();
  const Side client(RDMA_PS_TCP);
  const auto passive = client.request(server);
  ASSERT_EQ(accept(*passive, offer(0)), 0);
  client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
  for (std::uint8_t peer = 65; rdma_cm_id * id : {client.id.get(), passive.get()}) {
    ibv_qp_attr path{};
    path.qp_state = IBV_QPS_RTR;
    int mask = 0;
    ASSERT_EQ(rdma_init_qp_attr(id, &path, &mask), 0);
    const ibv_global_route& header = path.ah_attr.grh;
    EXPECT_EQ(std::tuple(path.path_mtu, path.ah_attr.dlid, header.sgid_index, header.dgid.raw[13]),
              std::tuple(IBV_MTU_4096, 0, 5, peer--));
  }
}

TEST(VirtualFunction, LeavesAnIdWithoutADevice) {
  const Side server(RDMA_PS_TCP);
  EXPECT_EQ(server.bind(), 0);
  EXPECT_EQ(server.id->verbs, nullptr);
}

TEST(OneIpSubnet, OnlyTheFirstPortAccepts) {
  for (const int device : {0, 1}) {
    const Side server(RDMA_PS_TCP, device);
    server.listen();
    const Side client(RDMA_PS_TCP, device);
    if (device == 0) {
      EXPECT_NE(client.request(server), nullptr);
    } else {
      client.resolve();
      ASSERT_EQ(client.connect(offer(0)), 0);
      client.expect(RDMA_CM_EVENT_REJECTED, 28);
    }
  }
}

TEST(Removal, ItsUsersAreToldAndItsPeersAreNot) {
  const End near({.device = 0});
  End far({.device = 1});
  join(near, far);
  const Side server(RDMA_PS_TCP);
  server.listen();
  tool("--remove mlx5_1");
  EXPECT_EQ(far.next_event(), IBV_EVENT_DEVICE_FATAL);
  server.expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
  EXPECT_EQ(ibv_alloc_pd(far.context.get()), nullptr);
  EXPECT_THROW(End({.device = 1}), std::system_error);
  near.post(near.request(IBV_WR_RDMA_WRITE, far), 8);
  EXPECT_EQ(near.next().status, IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(ibv_destroy_qp(far.qp.release()), 0);

  tool("--add mlx5_1");
  const Side successor(RDMA_PS_UDP);
  successor.listen();
  EXPECT_NE(successor.id->verbs, server.id->verbs);
}

}  // namespace
}  // namespace vnic::test
