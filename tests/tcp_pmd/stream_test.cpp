// The handshake and the stream, against a peer that the test plays by hand.

#include "pmd/conformance.hpp"
#include "pmd/socket_acceptor.hpp"
#include "tcp_pmd/carrier.hpp"
#include "tcp_pmd/rail.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

template <class T>
std::string text_of(const T& value) {
  return std::string(as_text(bytes_of(value)));
}

std::string with_magic(const Buffer& message) { return "RYLN" + std::string(as_text(message)); }

std::string padded(std::string_view text) {
  return std::string(text) + std::string(tcp::padding_after(text.size()), '\0');
}

std::string record(std::string_view frame, std::string_view tail = {}) {
  return text_of(tcp::Prefix{static_cast<std::uint32_t>(frame.size()),
                             static_cast<std::uint32_t>(tail.size())}) +
         padded(frame) + padded(tail);
}

class TcpStream : public testing::Test {
 protected:
  Fd dial() const { return must(connect_tcp(rig.acceptor.context.discovery_address)); }

  void write(const Fd& socket, std::string_view bytes) {
    rig.until("the socket to take the bytes", [&] {
      const ssize_t count = ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      bytes.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
      return bytes.empty();
    });
  }

  std::string read(const Fd& socket, std::size_t size) {
    std::string bytes(size, '?');
    std::size_t have = 0;
    rig.until("bytes", [&] {
      const ssize_t count = ::recv(socket.get(), bytes.data() + have, size - have, 0);
      have += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
      return have == size;
    });
    return bytes;
  }

  Status read_answer(const Fd& socket) {
    Buffer received;
    std::optional<Result<Bytes>> answer;
    rig.until("an answer",
              [&] { return (answer = tcp::receive_ticket(socket, {}, received)).has_value(); });
    return *answer ? Status() : answer->error();
  }

  /// Makes `peer` the other end of a lane.
  End& open_lane() {
    peer = dial();
    write(peer, with_magic(pmd::encode_ticket(as_bytes("t"))));
    must(read_answer(peer));
    return rig.acceptor.attach(rig.take_accepted());
  }

  /// Exchanges frames while the port's clock stands still, until the lane has left the epoll set.
  End& open_busy_polled_lane() {
    End& end = open_lane();
    const Deadline now = Clock::now();
    rig.acceptor.mode = Host::Mode::stopped;
    const auto send_and_poll = [&](auto&& before_the_poll) {
      write(peer, record("busy"));
      before_the_poll();
      rig.until("the frame", [&] {
        rig.acceptor.port->poll(now);
        return !std::exchange(end.frames, {}).empty();
      });
    };
    for (int round = 0; round < 300; ++round) {
      send_and_poll([] {});
    }
    send_and_poll([&] { EXPECT_FALSE(is_readable(rig.acceptor.port->fd())); });
    rig.acceptor.mode = Host::Mode::polling;
    return end;
  }

  Errc await_close(const End& end) {
    rig.until("the lane to close", [&] { return end.closed.has_value(); });
    return end.closed->code();
  }

  Rig rig{{.open_rails = tcp::open_rails,
           .connector_net = "tcp(lo)",
           .acceptor_net = "tcp(lo)",
           .adopt = tcp::adopt}};
  Fd peer;
};

TEST_F(TcpStream, GarbageInTheHandshakeIsRefused) {
  const std::vector<std::pair<std::string, Errc>> cases = {
      {"GET / HTTP/1.1\r\n\r\n", Errc::protocol},
      {with_magic(pmd::encode_ticket(Buffer(pmd::max_ticket_size + 1))), Errc::protocol},
      {"RYLN\x02\xff\xff", Errc::protocol},
      // The last release's greeting.
      {std::string("RYLN\x01\x00\x28\x00", 8), Errc::incompatible}};
  for (const auto& [bytes, code] : cases) {
    peer = dial();
    write(peer, bytes);
    EXPECT_THAT(read_answer(peer), FailsWith(code));
  }
  EXPECT_TRUE(rig.tickets_shown.empty());
  EXPECT_TRUE(rig.connect());
}

TEST_F(TcpStream, AnOfferMayArriveAByteAtATime) {
  peer = dial();
  set_no_delay(peer);
  for (const char byte : with_magic(pmd::encode_ticket(as_bytes("ticket")))) {
    write(peer, {&byte, 1});
    rig.loop->run_once(1ms);
  }
  EXPECT_THAT(read_answer(peer), Succeeds());
  EXPECT_THAT(rig.tickets_shown, ElementsAre("ticket"));
}

TEST_F(TcpStream, SilenceInTheHandshakeTimesOut) {
  rig.acceptor.context.connect_timeout = 20ms;
  peer = dial();
  write(peer, "RYLN");
  EXPECT_THAT(read_answer(peer), FailsWith(Errc::timed_out, "20 ms"));
}

TEST_F(TcpStream, SilentConnectionsCannotKeepOthersOut) {
  std::vector<Fd> silent;
  while (silent.size() < pmd::most_waiting_sockets()) {
    silent.push_back(dial());
    rig.step();
  }
  EXPECT_TRUE(rig.connect());
  EXPECT_THAT(read_answer(silent.front()), FailsWith(Errc::peer_limit));
}

TEST_F(TcpStream, BadAnswersFailTheAttempt) {
  std::string answer;
  const Listener impostor(*rig.loop, must(listen_tcp(rig.route().remote.with_port(0))),
                          [&](Fd socket) {
                            peer = std::move(socket);
                            ::send(peer.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
                            ::shutdown(peer.get(), SHUT_WR);
                          });
  rig.acceptor.context.discovery_address = SocketAddress::local_of(impostor.socket());
  rig.acceptor.rail = tcp::open_default_rail(rig.route().remote, rig.acceptor.context);
  answer = "HTTP/1.1 400 Bad Request\r\n";
  EXPECT_THAT(rig.connect(), FailsWith(Errc::protocol, "HTTP/1."));
  answer = with_magic(pmd::encode_ticket(Buffer(8))).substr(0, 10);
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "handshake"));
  answer = with_magic(pmd::encode_refusal({Errc{200}, "\x1b["}));
  const auto refused = rig.connect();
  ASSERT_THAT(refused, FailsWith(Errc::protocol));
  EXPECT_EQ(refused.error().detail().find('\x1b'), std::string_view::npos);
}

TEST_F(TcpStream, CorruptPrefixClosesTheLaneAfterTheGoodFrames) {
  for (const tcp::Prefix prefix :
       {tcp::Prefix{0, 0}, tcp::Prefix{tcp::max_frame_size + 1, 0},
        tcp::Prefix{8, tcp::max_tail_size + 1}, tcp::Prefix{UINT32_MAX, UINT32_MAX}}) {
    const End& end = open_lane();
    write(peer, record("good") + text_of(prefix) + record("never"));
    EXPECT_EQ(await_close(end), Errc::protocol);
    EXPECT_THAT(end.frames, ElementsAre("good"));
  }
}

TEST_F(TcpStream, RecordsMayArriveAByteAtATime) {
  const End& end = open_lane();
  for (const char byte : record("one", "a tail of 17 byte") + record("two") + record("3", "x")) {
    write(peer, {&byte, 1});
    rig.step();
  }
  rig.until("the last tail", [&] { return end.tails.size() == 2; });
  EXPECT_THAT(end.frames, ElementsAre("one", "two", "3"));
  EXPECT_THAT(end.tails, ElementsAre("a tail of 17 byte", "x"));
}

TEST_F(TcpStream, EverythingBeforeTheEndOfTheStreamIsDelivered) {
  constexpr std::size_t count = 2000;  // several turns' worth
  for (const std::size_t cut : {std::size_t{3}, std::size_t{10}, std::size_t{20}}) {
    const End& end = open_lane();
    std::string stream;
    for (std::size_t index = 0; index < count; ++index) {
      stream += record("frame");
    }
    write(peer, stream + record("cut", "a tail that never ends").substr(0, cut));
    peer.reset();
    EXPECT_EQ(await_close(end), Errc::peer_lost);
    EXPECT_EQ(end.frames.size(), cut < 16 ? count : count + 1);
    EXPECT_TRUE(end.tails.empty());
  }
}

TEST_F(TcpStream, FailedSendDoesNotLoseFramesThatHadArrived) {
  End& end = open_lane();
  rig.acceptor.mode = Host::Mode::stopped;
  write(peer, record("last words"));
  peer.reset();
  rig.until("a send to fail", [&] { return !end.try_send("anyone there?"); });
  rig.acceptor.mode = Host::Mode::polling;
  EXPECT_EQ(await_close(end), Errc::peer_lost);
  EXPECT_THAT(end.frames, ElementsAre("last words"));
}

TEST_F(TcpStream, BusyPolledLaneWakesASleepingWorker) {
  End& end = open_busy_polled_lane();
  rig.acceptor.mode = Host::Mode::stopped;
  ASSERT_TRUE(rig.acceptor.port->prepare_wait());
  write(peer, record("wake up"));
  rig.until("the port to wake", [&] { return is_readable(rig.acceptor.port->fd()); });
  rig.acceptor.mode = Host::Mode::polling;
  EXPECT_EQ(rig.receive(end), "wake up");
}

TEST_F(TcpStream, BusyPolledLaneIsStillHeardAfterASilence) {
  End& end = open_busy_polled_lane();
  rig.idle_for(1s);
  EXPECT_FALSE(end.lane->is_ready_for(1)) << "an idle lane keeps a block";
  write(peer, record("again"));
  EXPECT_EQ(rig.receive(end), "again");
}

TEST_F(TcpStream, BusyPolledLaneRecoversFromAFullSocket) {
  End& end = open_busy_polled_lane();
  ASSERT_TRUE(end.lane->is_ready_for(tcp::max_frame_size));
  std::size_t sent = 0;
  while (end.try_send(pattern(sent, 5000), sent % 3 == 0 ? pmd::Flush::now : pmd::Flush::later)) {
    ++sent;
  }
  for (std::size_t index = 0; index < sent; ++index) {
    const std::string expected = record(pattern(index, 5000));
    ASSERT_TRUE(read(peer, expected.size()) == expected) << "record " << index;
  }
}

TEST_F(TcpStream, BusyPolledLaneRefusesClaimsOnceItCloses) {
  End& end = open_busy_polled_lane();
  end.lane->close();
  EXPECT_EQ(end.lane->claim(8), nullptr);
  EXPECT_EQ(await_close(end), Errc::closed);

  End& next = open_lane();
  rig.idle_for(1s);
  write(peer, record("through epoll"));
  EXPECT_EQ(rig.receive(next), "through epoll");
}

TEST_F(TcpStream, AnswerToALoneFrameLeavesWithoutAFlush) {
  End& end = open_lane();
  end.after_frame = [&end] { EXPECT_TRUE(end.try_send("pong", pmd::Flush::later)); };
  write(peer, record("ping"));
  EXPECT_EQ(read(peer, 16), record("pong"));
}

TEST_F(TcpStream, CloseSendsHeldFrames) {
  End& end = open_lane();
  rig.send(end, "goodbye", pmd::Flush::later);
  end.lane->close();
  EXPECT_EQ(read(peer, 16), record("goodbye"));
}

TEST_F(TcpStream, ShortTailsAfterTheFirstWaitForOneSend) {
  const End& end = open_lane();
  rig.acceptor.mode = Host::Mode::stopped;
  const std::string one = record("head", "tail");
  for (int round = 0; round < 2; ++round) {
    for (int tail = 0; tail < 3; ++tail) {
      ASSERT_TRUE(end.try_send("head", "tail"));
    }
    EXPECT_EQ(read(peer, one.size()), one);
    EXPECT_FALSE(is_readable(peer.get()));
    EXPECT_FALSE(rig.acceptor.port->prepare_wait());
    end.lane->flush();
    EXPECT_EQ(read(peer, 2 * one.size()), one + one);
  }
}

TEST_F(TcpStream, TailsSurvivePartialWrites) {
  const End& end = open_lane();
  const auto tail = [](std::size_t index) {
    return pattern(index, index % 3 == 0 ? 1 + index % 50 : tcp::max_tail_size - index % 17);
  };
  std::size_t sent = 0;
  const auto fill_socket = [&] {
    while (end.try_send(pattern(sent, 1 + sent % 20), tail(sent))) {
      ++sent;
    }
  };
  fill_socket();
  const std::size_t refills = 3 * sent;
  for (std::size_t index = 0; index < sent; ++index) {
    const std::string expected = record(pattern(index, 1 + index % 20), tail(index));
    ASSERT_TRUE(read(peer, expected.size()) == expected) << "record " << index;
    rig.step();
    if (index < refills) {
      fill_socket();
    }
  }
}

}  // namespace
}  // namespace railyard::test
