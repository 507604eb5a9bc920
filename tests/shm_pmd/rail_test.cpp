// Settings, addresses and handshakes.

#include "shm_pmd/rail.hpp"

#include "pmd/conformance.hpp"
#include "pmd/socket_acceptor.hpp"
#include "shm_pmd/carrier.hpp"

namespace railyard::test {

// Cross-memory attach only reads, so memory that cannot be mapped is never written from afar.
constexpr Features shm_features{.lossless = true,
                                .wakes = true,
                                .reads = true,
                                .writes_mappable = true,
                                .withdraws = true,
                                .attaches = true};
INSTANTIATE_TEST_SUITE_P(Shm, Conformance,
                         testing::Values(Driver{shm::open_rails, "shm", "shm", shm_features}));

namespace {

using namespace std::chrono_literals;

class ShmRail : public testing::Test {
 protected:
  auto open(std::string_view net) {
    return shm::open_rails(must(parse_net_spec(net)).at(0), rig.acceptor.context);
  }

  [[nodiscard]] shm::Address address() const {
    return shm::Address::decode(rig.acceptor.rail->describe().metadata).value();
  }
  Fd call() { return must(connect_local(address().socket_name(), SOCK_SEQPACKET)); }

  /// The acceptor's answer to a packet made by hand. None of these may be given a descriptor.
  Status answer_to(Bytes hello, std::span<const int> files = {}) {
    const Fd socket = call();
    EXPECT_TRUE(shm::send_packet(socket, hello, files));
    return answer_on(socket);
  }

  Status answer_on(const Fd& socket) {
    rig.until("an answer", [&] { return is_readable(socket.get()); });
    Buffer buffer(pmd::max_offer_size);
    const shm::Packet packet = shm::receive_packet(socket, buffer);
    EXPECT_FALSE(packet.files[0]);
    return pmd::decode_offer<shm::Terms>(packet.bytes).transform([](const auto&) {});
  }

  static Buffer hello(std::uint8_t version, std::size_t ticket_size) {
    Buffer packet = pmd::encode_offer(shm::Terms{}, Buffer(ticket_size));
    packet.front() = std::byte{version};
    return packet;
  }

  Rig rig{{shm::open_rails, "shm", "shm"}};
};

TEST_F(ShmRail, BadSettingsAreNamed) {
  EXPECT_THAT(open("shm(eth0)"), FailsWith(Errc::bad_config, "no device 'eth0'"));
  EXPECT_THAT(open("shm(;atach=off)"), FailsWith(Errc::bad_config, "atach"));
  EXPECT_THAT(open("shm(;attach=maybe)"), FailsWith(Errc::bad_config, "maybe"));
  EXPECT_EQ(must(open("shm(;attach=off)")).at(0)->describe().nid.to_string(), "0@shm");
}

TEST_F(ShmRail, PeerInAnotherPlaceIsOutOfReach) {
  pmd::RailInfo peer = rig.acceptor.rail->describe();
  ASSERT_FALSE(address().place.empty());
  peer.metadata = shm::Address{address().id, "another boot"}.encode();
  EXPECT_FALSE(rig.connector.rail->distance_to(peer, rig.route()));
}

TEST_F(ShmRail, PeerInAnUnknownPlaceIsJudgedByItsRoute) {
  pmd::RailInfo peer = rig.acceptor.rail->describe();
  peer.metadata = shm::Address{address().id, ""}.encode();
  pmd::Route route = rig.route();
  EXPECT_TRUE(rig.connector.rail->distance_to(peer, route));
  route.remote = SocketAddress::parse("192.0.2.1").value();
  EXPECT_FALSE(rig.connector.rail->distance_to(peer, route));
}

TEST_F(ShmRail, RailThatHasGoneIsUnreachable) {
  const pmd::RailInfo peer = rig.acceptor.rail->describe();
  rig.acceptor.rail.reset();
  std::optional<Result<pmd::Connection>> result;
  const auto attempt =
      rig.connector.rail->connect(rig.connector.port, peer, rig.route(), as_bytes("ticket"),
                                  [&](auto outcome) { result.emplace(std::move(outcome)); });
  EXPECT_FALSE(result);
  rig.until("the attempt to end", [&] { return result.has_value(); });
  EXPECT_THAT(*result, FailsWith(Errc::unreachable));
}

TEST_F(ShmRail, AttemptWaitsForRoomInAFullBacklog) {
  const shm::Address busy = shm::Address::generate();
  const Fd listener = must(listen_local(busy.socket_name(), SOCK_SEQPACKET));
  ASSERT_EQ(::listen(listener.get(), 0), 0);
  const Fd ahead = must(connect_local(busy.socket_name(), SOCK_SEQPACKET));
  ASSERT_THAT(connect_local(busy.socket_name(), SOCK_SEQPACKET), FailsWith(Errc::try_again));

  pmd::RailInfo peer = rig.acceptor.rail->describe();
  peer.metadata = busy.encode();
  bool ended = false;
  const auto attempt =
      rig.connector.rail->connect(rig.connector.port, peer, rig.route(), as_bytes("ticket"),
                                  [&](const auto&) { ended = true; });
  const Fd first(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  rig.until("another call", [&] { return ended || is_readable(listener.get()); });
  ASSERT_FALSE(ended);

  const Fd second(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  Buffer buffer(pmd::max_offer_size);
  const auto offer = must(pmd::decode_offer<shm::Terms>(shm::receive_packet(second, buffer).bytes));
  EXPECT_THAT(offer.ticket, testing::ElementsAreArray(as_bytes("ticket")));
}

TEST_F(ShmRail, PortCanConnectToItself) {
  rig.connector.port = rig.acceptor.port;
  const Link link = rig.link();
  rig.idle_for(1s);
  rig.send(link.far, "echo");
  EXPECT_EQ(rig.receive(link.near), "echo");
}

TEST_F(ShmRail, MalformedHandshakesAreRefusedBeforeAdmission) {
  EXPECT_THAT(answer_to(hello(9, 8)), FailsWith(Errc::incompatible, "versions 2 and 9"));
  EXPECT_THAT(answer_to(Bytes(hello(2, 0)).first(9)), FailsWith(Errc::protocol));
  EXPECT_THAT(answer_to(hello(2, pmd::max_ticket_size + 1)), FailsWith(Errc::protocol));
  EXPECT_THAT(answer_to(hello(2, 20'000)), FailsWith(Errc::protocol));
  EXPECT_THAT(rig.tickets_shown, testing::IsEmpty());
  EXPECT_THAT(rig.connect(), Succeeds());
}

TEST_F(ShmRail, MissingOrShortDoorbellIsRefused) {
  EXPECT_THAT(answer_to(hello(2, 8)), FailsWith(Errc::system, "did not arrive"));
  const Fd empty = must(create_shared_memory("empty", 0));
  EXPECT_THAT(answer_to(hello(2, 8), std::array{empty.get()}),
              FailsWith(Errc::protocol, "too short"));
  EXPECT_TRUE(rig.accepted.empty());
}

TEST_F(ShmRail, RefusedPeerGetsNoMemory) {
  rig.acceptor.context.admit = [](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return Error(Errc::auth_failed);
  };
  const Fd doorbell = must(shm::Doorbell::create_file());
  EXPECT_THAT(answer_to(hello(2, 8), std::array{doorbell.get()}), FailsWith(Errc::auth_failed));
}

TEST_F(ShmRail, SilentCallerIsDroppedInTime) {
  rig.acceptor.context.connect_timeout = 20ms;
  const Fd silent = call();
  EXPECT_THAT(answer_on(silent), FailsWith(Errc::timed_out));
  rig.until("the hang-up", [&] { return is_readable(silent.get()); });
  Buffer buffer(1);
  EXPECT_EQ(shm::receive_packet(silent, buffer).state, shm::Packet::State::hung_up);
}

TEST_F(ShmRail, SilentCallersMakeWayForOthers) {
  rig.acceptor.context.connect_timeout = 1h;
  std::vector<Fd> silent;
  while (silent.size() < pmd::most_waiting_sockets()) {
    silent.push_back(call());
    rig.step();
  }
  EXPECT_THAT(rig.connect(), Succeeds());
  EXPECT_TRUE(is_readable(silent.front().get()));
  EXPECT_FALSE(is_readable(silent.back().get()));
}

}  // namespace
}  // namespace railyard::test
