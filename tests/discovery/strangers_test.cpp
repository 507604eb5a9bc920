// What someone with no key, or with the last release, gets from discovery.

#include "discovery/two_peers.hpp"

namespace railyard::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class Strangers : public TwoPeers {
 protected:
  Strangers() { settings.versions = {2, 2}; }

  /// Opens a connection to the listener. `heard` gathers what comes back.
  void call() {
    socket = must(connect_tcp(listener->address));
    heard.clear();
  }
  void say(Bytes bytes) {
    until([&] { return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) >= 0; });
  }
  /// False once the other end has closed.
  bool listen() {
    std::array<char, 4096> bytes{};
    const ssize_t count = ::recv(socket.get(), bytes.data(), bytes.size(), 0);
    heard.append(bytes.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return count > 0 || (count < 0 && errno == EAGAIN);
  }
  void await_answer_to(Bytes bytes) {
    say(bytes);
    until([this, before = heard.size()] { return !listen() || heard.size() > before; });
  }
  void await_close() {
    until([this] { return !listen(); });
  }

  /// Plays what a dialler sent, each part when the one before has been answered.
  void replay(const std::string& recording) {
    call();
    Decoder recorded(as_bytes(recording));
    await_answer_to(recorded.take(opening_of(Hello{}.encode()).size()));
    const Bytes header = recorded.rest().first(5);
    await_answer_to(recorded.take(header.size() + std::to_integer<std::size_t>(header[3]) * 256 +
                                  std::to_integer<std::size_t>(header[4])));
    say(recorded.rest());
    await_close();
  }

  static Buffer opening_of(Bytes hello) {
    return Encoder().append(as_bytes("RYDS")).put_bytes(hello).take();
  }
  /// Its versions, that it has a key, and a nonce.
  static Buffer hello_of_0_1_0() {
    return Encoder()
        .put('\2')
        .put(VersionRange{1, 1})
        .put('\1')
        .append(Buffer(32, std::byte{7}))
        .take();
  }

  Fd socket;
  std::string heard;
};

TEST_F(Strangers, ARecorderReadsNothingAboutEitherNodeWithOrWithoutAKey) {
  for (const ClusterKeys& keys : {settings.keys, ClusterKeys{}}) {
    settings.keys = keys;
    start();
    dialler->node_info.name = listener->node_info.name = "a-telling-name";
    must(ping());
    relay->reset_dialler_only();
    until([this] { return dialler->later_infos == 1 && listener->later_infos == 1; });
    EXPECT_EQ(dialler->peer().node_info().name, "a-telling-name");
    EXPECT_THAT(relay->recording() + relay->answers(),
                AllOf(HasSubstr("RYDS"), Not(HasSubstr("telling")), Not(HasSubstr("127.0.0."))));
  }
}

TEST_F(Strangers, ARecordedHandshakeOrResumptionCannotBePlayedAgain) {
  settings.keepalive = 1h;
  connect();
  replay(relay->recording());
  relay->reset_dialler_only();
  until([this] { return dialler->later_infos == 1 && listener->later_infos == 1; });
  EXPECT_EQ(listener->discovery->refusals(), 1);
  replay(relay->recording());
  EXPECT_EQ(listener->discovery->refusals(), 2);
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_EQ(listener->discovery->peers().size(), 1);
  EXPECT_EQ(relay->accepted(), 2);
}

TEST_F(Strangers, NotEvenTheClusterKeyResumesAnothersExchange) {
  settings.keepalive = 1h;
  connect();
  const Buffer hello = dialler->peer().handshake().hello();
  call();
  await_answer_to(opening_of(hello));
  Tls tls(Tls::Role::client, dialler->peer().handshake().tls_keys(
                                 settings.keys, Decoder(as_bytes(heard)).get_bytes()));
  Buffer plain;
  Buffer sealed;
  must(tls.receive({}, plain, sealed));
  heard.clear();
  say(sealed);
  await_close();
  EXPECT_THAT(tls.receive(as_bytes(heard), plain, sealed), FailsWith(Errc::auth_failed));
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_EQ(relay->accepted(), 1);
}

TEST_F(Strangers, AMessageInTheClearBehindTheHelloEndsTheConnection) {
  start();
  call();
  Encoder words;
  words.append(opening_of(Hello{settings.versions, true}.encode()));
  say(words.put_bytes(bytes_of(ControlType::ping)).bytes());
  await_close();
  EXPECT_EQ(listener->infos_shown, 0);
}

TEST_F(Strangers, InjectedBytesCostTheConnectionAndNothingElse) {
  settings.keepalive = 1h;
  connect();
  dialler->lanes = listener->lanes = LaneEvidence::held;
  const Buffer goodbye = Encoder().put_bytes(encode_refusal({Errc::unreachable, "bye"})).take();
  for (const Side victim : {Side::dialler, Side::listener}) {
    const unsigned accepted = relay->accepted();
    relay->inject(victim, goodbye);
    until([&] { return relay->accepted() > accepted; });
    EXPECT_THAT(ping(), Succeeds());
  }
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_F(Strangers, TheLastReleaseIsRefusedInWordsThatItCanRead) {
  start();
  call();
  say(opening_of(hello_of_0_1_0()));
  await_close();
  Decoder refusal(Decoder(as_bytes(heard)).get_bytes());
  EXPECT_EQ(refusal.get<std::uint8_t>(), 1);
  EXPECT_EQ(refusal.get<Errc>(), Errc::incompatible);
  EXPECT_THAT(std::string(as_text(refusal.rest())),
              testing::ContainsRegex("listening node runs Railyard [0-9.]+ .protocol versions 2 to "
                                     "2., and the connecting node Railyard 0.1.0"));
}

TEST_F(Strangers, DiallingTheLastReleaseFailsAsIncompatible) {
  start();
  const Listener old(*loop, must(listen_tcp(listener->address.with_port(0))), [&](Fd accepted) {
    socket = std::move(accepted);
    say(Encoder().put_bytes(hello_of_0_1_0()).bytes());
  });
  begin_ping(SocketAddress::local_of(old.socket()));
  EXPECT_THAT(await_answer(), FailsWith(Errc::incompatible, "listening node runs Railyard 0.1.0"));
  await_close();
  EXPECT_EQ(heard.size(), opening_of(hello_of_0_1_0()).size()) << "it would call that malformed";
}

}  // namespace
}  // namespace railyard::test
