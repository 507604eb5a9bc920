// Whole nodes in one process, each on a modelled device of its own. `on-model` gives 65, with
// tables of 8 address handles.

#include <deque>

#include "base/codec.hpp"
#include "node/rig.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

constexpr std::size_t peer_count = 64;

/// Small, since the nodes share one EAL's memory.
Overrides on_device(std::size_t index, std::string_view settings) {
  return {{"net", fmt::format("efa0(efa_{};{})", index, settings)},
          {"credit-pool", "64"},
          {"send-credits", "64"},
          {"max-operations", "1024"}};
}

std::string nid_of(const End& end, std::size_t rail = 0) {
  return must(end.node.status()).rails.at(rail).nid;
}

class Crowd : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Efa, Crowd, testing::Values("ipif=lo", "nid=large"));

TEST_P(Crowd, SixtyFourPeersShareEightHandles) {
  constexpr std::size_t piece = 40 * kib;
  constexpr std::size_t rounds = 3;
  End hub(on_device(0, GetParam()));
  const Region shared = must(hub.node.allocate(peer_count * piece));
  const Key key = shared.key();
  const bool large = nid_of(hub).find(':') != std::string::npos;
  struct Client {
    explicit Client(std::size_t device) : end(on_device(device, GetParam())) {}
    End end;
    Region local = must(end.node.allocate(2 * piece));
    Session session;
  };
  std::deque<Client> clients;
  std::vector<const End*> all{&hub};
  for (std::size_t index = 1; index <= peer_count; ++index) {
    all.push_back(&clients.emplace_back(index).end);
  }
  for (Client& client : clients) {
    client.session = must(client.end.worker.connect(large ? nid_of(hub) : hub.node.address()));
  }
  const auto all_at_once = [&](const auto& begin) {
    std::vector<Ending> endings(peer_count);
    for (std::size_t index = 0; index < peer_count; ++index) {
      must(begin(clients[index], index, endings[index]));
    }
    poll_until(all, [&] {
      return std::ranges::all_of(endings, [](const Ending& one) { return one.status.has_value(); });
    });
    for (const Ending& ending : endings) {
      must(*ending.status);
    }
    return endings;
  };
  for (std::size_t round = 0; round < rounds; ++round) {
    const auto data_of = [round](std::size_t index) { return pattern(piece, round * 100 + index); };
    all_at_once([&](Client& client, std::size_t index, Ending& ending) {
      copy_bytes(client.local.bytes().data(), data_of(index));
      return client.session.put({&client.local, 0, &key, index * piece, piece},
                                {.on_done = ending.callback()});
    });
    all_at_once([&](Client& client, std::size_t index, Ending& ending) {
      return client.session.get({&client.local, piece, &key, index * piece, piece},
                                {.on_done = ending.callback()});
    });
    const auto calls = all_at_once([&](Client& client, std::size_t, Ending& ending) {
      return client.session.call(echo, client.local.bytes().subspan(piece), ending.reply_handler());
    });
    for (std::size_t index = 0; index < peer_count; ++index) {
      ASSERT_TRUE(same(calls[index].reply, data_of(index))) << index;
    }
  }
  EXPECT_EQ(must(hub.node.status()).peers.size(), peer_count);
  EXPECT_FALSE(hub.saw(SessionEvent::down));
  EXPECT_EQ(counter("efa_0", "ahs_peak"), 8U);
  EXPECT_GT(counter("efa_0", "ahs_refused"), 0U);
  EXPECT_GT(counter("efa_0", "reads"), 0U);
}

TEST(SmallNids, OnePingServesThemAll) {
  Overrides two = on_device(1, "ipif=lo");
  two["net"] = "efa0(efa_1;ipif=lo,efa_2;ipif=lo)";
  const End server(two);
  const End client(on_device(3, "ipif=lo"));
  const std::string port = server.node.address().substr(server.node.address().find(':'));
  for (const std::string& address :
       {nid_of(server, 0) + port, nid_of(server, 1) + port, server.node.address()}) {
    const Session session = must(client.worker.connect(address));
    const std::size_t before = server.received.size();
    must(session.send(inbox, as_bytes("hello")));
    poll_until({&client, &server}, [&] { return server.received.size() > before; });
  }
  EXPECT_EQ(must(client.node.status()).discoveries, 1U);
}

TEST(LargeNids, ARestartedPeerIsFoundAgainUnderTheSameName) {
  // With no keepalive to give it away first.
  Overrides settings = on_device(1, "nid=large");
  settings["keepalive"] = "1m";
  const End client(settings);
  std::optional<End> server(std::in_place, on_device(2, "nid=large"));
  const std::string nid = nid_of(*server);
  for (int run = 0; run < 3; ++run) {
    const Session session = must(client.worker.connect(nid));
    must(session.send(inbox, as_bytes("hello")));
    poll_until({&client, &*server}, [&] { return !server->received.empty() || !session.status(); });
    ASSERT_THAT(session.status(), Succeeds());
    EXPECT_EQ(session.info().peer_incarnation, server->node.incarnation());
    EXPECT_EQ(client.saw(SessionEvent::restarted), run > 0);
    {
      const Cut unheard("efa_2");
      server.reset();
    }
    server.emplace(on_device(2, "nid=large"));
    ASSERT_EQ(nid_of(*server), nid);
  }
}

}  // namespace
}  // namespace railyard::test
