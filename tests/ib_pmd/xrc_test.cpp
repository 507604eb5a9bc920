// Shared queue pairs, and how lanes come to them and leave them.

#include "base/units.hpp"
#include "ib_pmd/modelled.hpp"
#include "ib_pmd/xrc/domain.hpp"
#include "pmd/memory.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;

/// Initiators and targets, here and at the peer.
std::array<std::uint64_t, 4> shared_pairs() {
  return {counter("mlx5_0", "xrc_send_qps"), counter("mlx5_0", "xrc_recv_qps"),
          counter("mlx5_1", "xrc_send_qps"), counter("mlx5_1", "xrc_recv_qps")};
}

std::uint64_t on_both(const std::string& name) {
  return counter("mlx5_0", name) + counter("mlx5_1", name);
}

/// Lanes that are all asked for at once.
class Rush {
 public:
  Rush(Rig& rig, std::size_t count) : rig_(rig), results_(count) {
    for (std::size_t index = 0; index < count; ++index) {
      attempts.push_back(rig.begin_connect(std::to_string(index), [this, index](auto result) {
        results_[index].emplace(std::move(result));
      }));
    }
  }
  /// Those from `first` on, which must all succeed. Each then tells its far end who it is.
  std::vector<Link> links(std::size_t first = 0) {
    std::vector<End*> near(results_.size());
    for (std::size_t index = first; index < results_.size(); ++index) {
      rig_.until("an attempt", [&] { return results_[index].has_value(); });
      near[index] = &rig_.connector.attach(must(std::move(*results_[index])).lane);
      rig_.send(*near[index], std::to_string(index));
    }
    std::vector<Link> made;
    while (made.size() < results_.size() - first) {
      End& far = rig_.acceptor.attach(rig_.take_accepted());
      made.push_back({*near.at(std::stoul(rig_.receive(far))), far});
    }
    return made;
  }
  [[nodiscard]] const Result<pmd::Connection>& result(std::size_t index) const {
    return results_[index].value();
  }

  std::vector<std::unique_ptr<pmd::Attempt>> attempts;

 private:
  Rig& rig_;
  std::vector<std::optional<Result<pmd::Connection>>> results_;
};

class Mlx5Xrc : public testing::Test {
 protected:
  void close_both(const Link& link) {
    link.near.lane->close();
    rig.until("both ends to close", [&] { return link.near.closed && link.far.closed; });
  }
  void expect_nothing_left() {
    rig.until("the queue pairs and their ids to go", [] {
      return shared_pairs() == std::array<std::uint64_t, 4>{} && on_both("cm_ids") == 4;
    });
  }

  Rig rig{mlx5("qp=xrc")};
};

TEST_F(Mlx5Xrc, TheFirstMakesTheConnectionAndTheRestNameIt) {
  const std::uint64_t physical = on_both("cm_requests");
  const std::uint64_t light = on_both("sidr_requests");
  for (const Link& link : Rush(rig, 10).links()) {
    expect_working(rig, link);
  }
  EXPECT_EQ(on_both("cm_requests") - physical, 2U);
  EXPECT_EQ(on_both("sidr_requests") - light, 18U);
  EXPECT_THAT(shared_pairs(), Each(1U));
  // Two listeners on each side, and one for each queue pair.
  EXPECT_EQ(on_both("cm_ids"), 8U);
}

TEST_F(Mlx5Xrc, IfTheFirstIsRefusedTheNextTakesOver) {
  auto admit = std::move(rig.acceptor.context.admit);
  rig.acceptor.context.admit = [&](pmd::Rail& rail, Bytes ticket) {
    return as_text(ticket) < "2" ? Error(Errc::rejected, "not you") : admit(rail, ticket);
  };
  Rush rush(rig, 5);
  const auto links = rush.links(2);
  EXPECT_THAT(rush.result(0), FailsWith(Errc::rejected, "not you"));
  EXPECT_THAT(rush.result(1), FailsWith(Errc::rejected, "not you"));
  rig.until("one of each", [] { return std::ranges::count(shared_pairs(), 1U) == 4; });
}

TEST_F(Mlx5Xrc, ARefusalBySidrCarriesItsReasonAndCostsNoOtherLane) {
  const Link link = rig.link();
  const std::string detail(pmd::refusal_detail_size, 'x');
  rig.acceptor.context.admit = [&](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return Error(Errc::peer_limit, detail);
  };
  EXPECT_THAT(rig.connect(), FailsWith(Errc::peer_limit, detail));
  expect_working(rig, link);
}

TEST_F(Mlx5Xrc, GivingUpAtAnyStepIsRolledBack) {
  for (const bool beside_another : {false, true}) {
    const auto other = beside_another ? std::optional(rig.link()) : std::nullopt;
    bool connected = false;
    for (int steps = 0; !connected; ++steps) {
      ASSERT_LT(steps, 1000);
      auto attempt = rig.begin_connect("ticket", [&](const auto&) { connected = true; });
      for (int step = 0; step < steps; ++step) {
        rig.loop->run_once(1ms);
      }
      attempt.reset();
      // Whatever the acceptor was given must close by itself.
      rig.until("the acceptor to let go", [&] {
        while (!rig.accepted.empty()) {
          rig.acceptor.attach(rig.take_accepted());
        }
        const auto open =
            std::ranges::count_if(rig.acceptor.ends, [](const End& end) { return !end.closed; });
        return open == (other ? 1 : 0) && on_both("cm_ids") == (other ? 8 : 4);
      });
    }
    if (other) {
      expect_working(rig, *other);
      close_both(*other);
    }
    expect_nothing_left();
  }
}

TEST_F(Mlx5Xrc, QueuePairsOutliveTheirMakerAndGoWithTheirLastUser) {
  const Link maker = rig.link();
  const Link second = rig.link();
  const std::uint64_t physical = on_both("cm_requests");
  close_both(maker);
  EXPECT_EQ(maker.far.closed->code(), Errc::peer_lost);
  expect_working(rig, second);
  const Link third = rig.link();
  close_both(second);
  expect_working(rig, third);
  EXPECT_EQ(on_both("cm_requests"), physical);
  close_both(third);
  expect_nothing_left();
}

TEST_F(Mlx5Xrc, ALaneThatComesAsTheLastOneLeavesStillConnects) {
  for (int steps = 0; steps < 12; ++steps) {
    const Link leaving = rig.link();
    leaving.far.lane->close();
    for (int step = 0; step < steps; ++step) {
      rig.acceptor.step(Clock::now());
    }
    auto made = rig.connect();
    ASSERT_THAT(made, Succeeds());
    const End& near = rig.connector.attach(std::move(made->lane));
    rig.take_accepted().reset();
    await_close(rig, near);
  }
  expect_nothing_left();
}

TEST_F(Mlx5Xrc, ThePeersWordSparesTheSharedPairs) {
  const Link other = rig.link();
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::write).value();
  const std::array one{local.copy(0, import, 0, 4 * kib)};
  ASSERT_EQ(link.near.lane->write(one, 1), pmd::CopyState::posted);
  link.far.lane->close();
  // With the workers' clocks stopped, so that neither runs out of patience.
  const Deadline now = Clock::now();
  rig.connector.mode = rig.acceptor.mode = Host::Mode::stopped;
  rig.until("the far end to close", [&] {
    rig.connector.port->poll(now);
    rig.acceptor.port->poll(now);
    return link.far.closed.has_value();
  });
  EXPECT_TRUE(remote.text() == local.text()) << "the write was still on its way";
  rig.connector.mode = rig.acceptor.mode = Host::Mode::polling;
  expect_working(rig, other);
}

TEST_F(Mlx5Xrc, WithoutThatWordAllItsLanesEndWithNoBlame) {
  const Link other = rig.link();
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::write).value();
  rig.connector.mode = Host::Mode::stopped;
  link.far.lane->abort();
  await_close(rig, link.far);
  // As a paused peer would, it acts before it reads its mail.
  const std::array one{local.copy(0, import, 0, 4 * kib)};
  ASSERT_EQ(link.near.lane->write(one, 1), pmd::CopyState::posted);
  rig.connector.mode = Host::Mode::polling;
  await_close(rig, link.near);
  EXPECT_TRUE(link.near.cookies.empty());
  EXPECT_TRUE(remote.text() == pattern(2, 4 * kib));
  EXPECT_EQ(await_close(rig, other.far).code(), Errc::closed);
  await_close(rig, other.near);
  expect_working(rig, rig.link());
}

TEST_F(Mlx5Xrc, OneLanesBadCopyEndsTheOthersWithNoBlame) {
  const Link other = rig.link();
  const Link link = rig.link();
  Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::write).value();
  local.deregister();
  EXPECT_FALSE(run(rig, link.near, Rights::write, {local.copy(0, import, 0, 100)}));
  EXPECT_EQ(link.near.closed.value().code(), Errc::mapping_failed);
  EXPECT_EQ(await_close(rig, other.near).code(), Errc::closed);
  EXPECT_EQ(await_close(rig, other.far).code(), Errc::closed);
  expect_nothing_left();
}

TEST_F(Mlx5Xrc, ARequestThatMakesNoSenseIsRefusedWithTheReason) {
  const Link link = rig.link();
  const auto device = must(verbs::Device::open("mlx5_2"));
  ib::LocalEnd stranger{rig.connector.context, device, 1, {}, must(verbs::CmChannel::create())};
  stranger.address = must(ib::choose_address(ib::list_addresses(*device, 1), "", {}));
  const pmd::RailInfo peer = rig.acceptor.rail->describe();
  const auto listener =
      SocketAddress::parse(peer.nid.address, ib::Metadata::decode(peer.metadata)->port).value();
  const auto pair = must(ib::QueuePair::create_target(device, must(ib::xrc::Domain::open(device))));
  const auto ask = [&](const ib::QueuePair* with, const ib::CmTerms& terms) {
    std::optional<Status> status;
    ib::CmRequest request(stranger, listener, with, pmd::encode_offer(terms, {}),
                          [&](const auto& answer) { status = answer ? Status() : answer.error(); });
    must(request.start());
    rig.until("the answer", [&] { return !stranger.channel->dispatch() && status; });
    return *status;
  };
  const std::uint32_t target =
      static_cast<ib::Lane*>(link.far.lane)->shared().in->pair().get()->qp_num;
  EXPECT_THAT(ask(pair.get(), {.tag = 0x1234, .reciprocal = 1, .port = 9}),
              FailsWith(Errc::unreachable, "waiting with the tag 0x1234"));
  EXPECT_THAT(ask(nullptr, {.target = target & ib::number_mask, .port = 9}),
              FailsWith(Errc::stale_key, "no XRC target"));
  EXPECT_THAT(ask(nullptr, {}), FailsWith(Errc::incompatible, "that kind of connection"));
  EXPECT_THAT(ask(nullptr, {.tag = 1, .port = 9}), FailsWith(Errc::protocol, "malformed"));
  expect_working(rig, link);
}

TEST(Mlx5XrcLimits, AnAcceptorThatCannotConnectBackSaysWhy) {
  const Driver driver = mlx5("qp=xrc", "qp=xrc;max_lanes=1");
  Rig rig(driver);
  const Link link = rig.link();
  const Host third(*rig.loop, driver, "o2ib0(mlx5_2;qp=xrc)");
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = third.rail->connect(third.port, rig.acceptor.rail->describe(), {}, {},
                                           [&](auto made) { result.emplace(std::move(made)); });
  rig.until("the answer", [&] { return result.has_value(); });
  EXPECT_THAT(*result, FailsWith(Errc::no_memory, "raise max_lanes"));
  expect_working(rig, link);
}

TEST(Mlx5Choice, IsXrcWhereBothCanAndItSavesQueuePairs) {
  const auto chosen = [](const Driver& driver, unsigned ours, unsigned theirs) {
    Rig rig(driver);
    for (const auto& [host, workers] : {std::pair(&rig.connector, ours), {&rig.acceptor, theirs}}) {
      const std::string& net = host == &rig.connector ? driver.connector_net : driver.acceptor_net;
      host->context.workers = workers;
      host->rail =
          std::move(must(ib::open_rails(must(parse_net_spec(net)).at(0), host->context)).at(0));
      host->port = must(host->rail->open_port(driver.port));
    }
    std::unique_ptr<pmd::Lane> lane;
    const auto attempt =
        rig.connector.rail->connect(rig.connector.port, rig.acceptor.rail->describe(), rig.route(),
                                    {}, [&](auto made) { lane = must(std::move(made)).lane; });
    rig.until("the lane", [&] { return lane != nullptr; });
    return static_cast<ib::Lane&>(*lane).qp().pair().is_shared() ? "xrc" : "rc";
  };
  EXPECT_STREQ(chosen(mlx5("qp=auto"), 1, 64), "rc");
  EXPECT_STREQ(chosen(mlx5("qp=auto"), 2, 2), "rc");
  EXPECT_STREQ(chosen(mlx5("qp=auto"), 2, 3), "xrc");
  EXPECT_STREQ(chosen(mlx5("qp=auto", "qp=xrc"), 1, 1), "xrc");
  EXPECT_STREQ(chosen(mlx5("qp=xrc", "qp=rc"), 8, 8), "rc");
}

TEST(LossyCm, ARepeatedSidrRequestGetsTheSavedAnswer) {
  Rig rig(mlx5("qp=xrc"));
  constexpr std::size_t lanes = 40;
  for (const Link& link : Rush(rig, lanes).links()) {
    expect_working(rig, link);
  }
  EXPECT_GT(on_both("sidr_repeats"), 0U);
  EXPECT_EQ(rig.tickets_shown.size(), lanes);
  EXPECT_TRUE(rig.accepted.empty());
  rig.until("one of each", [] { return std::ranges::count(shared_pairs(), 1U) == 4; });
}

}  // namespace
}  // namespace railyard::test
