// Links that pause, and devices that are reset.

#include <filesystem>

#include "base/units.hpp"
#include "ib_pmd/modelled.hpp"
#include "pmd/memory.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

/// Polls with the workers' clocks stopped at `now`, so that no timeout of theirs runs out.
void until_at(Rig& rig, Deadline now, std::string_view what, const std::function<bool()>& done) {
  rig.connector.mode = rig.acceptor.mode = Host::Mode::stopped;
  rig.until(what, [&] {
    rig.connector.port->poll(now);
    rig.acceptor.port->poll(now);
    return done();
  });
  rig.connector.mode = rig.acceptor.mode = Host::Mode::polling;
}

class Pauses : public Conformance {};
INSTANTIATE_TEST_SUITE_P(Mlx5, Pauses, testing::Values(mlx5("qp=rc"), mlx5("qp=xrc")));

TEST_P(Pauses, OfHalfASecondCostNoLane) {
  const Link link = rig.link();
  for (int pause = 0; pause < 2; ++pause) {
    control("--pause mlx5_1 --for 500");
    expect_working(rig, link);
  }
}

TEST(Mlx5Pauses, ALaneThatClosesInOneSparesItsSharedQueuePairs) {
  // The model's own clock cannot be stopped, so the queue pair is given minutes.
  Rig rig(mlx5("qp=xrc;timeout=24"));
  const Link other = rig.link();
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::write).value();
  control("--pause mlx5_1");
  const std::array one{local.copy(0, import, 0, 4 * kib)};
  EXPECT_EQ(link.near.lane->write(one, 1), pmd::CopyState::posted);
  link.near.lane->close();
  link.far.lane->close();
  const Deadline began = Clock::now();
  for (const Deadline now : {began, began + 1500ms}) {
    until_at(rig, now, "some polls", [polls = 0]() mutable { return ++polls > 10; });
  }
  control("--restore mlx5_1");
  until_at(rig, began + 1500ms, "both ends to close",
           [&] { return link.near.closed && link.far.closed; });
  expect_working(rig, other);
}

TEST(Mlx5Pauses, ALaneThatIsAbortedDoesNotWaitForTheEnd) {
  Rig rig(mlx5("qp=xrc;timeout=24"));
  const Link link = rig.link();
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  ASSERT_TRUE(remote.share(link, Memory::Kind::plain, Rights::write));
  control("--pause mlx5_1");
  link.far.lane->abort();
  const Deadline began = Clock::now();
  rig.acceptor.port->poll(began);
  EXPECT_NO_THROW(
      until_at(rig, began + 20ms, "its end", [&] { return link.far.closed.has_value(); }));
  control("--restore mlx5_1");
}

/// Removes mlx5_3, and brings it back at the latest when it is destroyed.
class Removal : Immovable {
 public:
  Removal() { control("--remove mlx5_3"); }
  ~Removal() { control("--add mlx5_3"); }
};

class Resets : public testing::TestWithParam<std::string> {
 protected:
  static Driver driver() {
    Driver to_last = mlx5(GetParam());
    to_last.acceptor_net = fmt::format("o2ib0(mlx5_3;{})", GetParam());
    return to_last;
  }
};
INSTANTIATE_TEST_SUITE_P(Mlx5, Resets, testing::Values("qp=rc", "qp=xrc", "qp=rc;path=verbs"));
INSTANTIATE_TEST_SUITE_P(NoIp, Resets, testing::Values("qp=rc"));

TEST_P(Resets, EndTheLanesAtOnceAndLetTheWorkerSleep) {
  Rig rig(driver());
  const Link link = rig.link();
  bool told = false;
  rig.acceptor.context.on_change = [&] { told = rig.acceptor.rail->is_defunct(); };
  const Removal removal;
  std::ignore = link.far.try_send(pattern(0, 4 * kib));  // It will never complete.
  until_at(rig, Clock::now(), "the lane to close", [&] { return told && link.far.closed; });
  EXPECT_FALSE(rig.acceptor.rail->describe().up);
  rig.acceptor.mode = Host::Mode::sleepy;
  rig.until("the worker to sleep", [&] { return rig.acceptor.asleep(); });

  Buffer memory(100);
  EXPECT_FALSE(rig.acceptor.rail->registrar()->register_memory(memory, Rights::read));
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable));
}

TEST_P(Resets, LeaveNothingOpenAndTheDeviceIsFoundAgain) {
  const auto reset_under_a_lane = [] {
    Rig rig(driver());
    const Link link = rig.link();
    expect_working(rig, link);
    EXPECT_EQ(pair_of(link.far).is_shared(), GetParam() == "qp=xrc");
    const Removal removal;
    rig.until("the rail's end", [&] { return link.far.closed && rig.acceptor.rail->is_defunct(); });
    EXPECT_THAT(ib::open_rails(must(parse_net_spec("o2ib(mlx5_3)")).at(0), rig.acceptor.context),
                FailsWith(Errc::no_device));
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  reset_under_a_lane();
  const auto descriptors = reset_under_a_lane();
  EXPECT_LE(reset_under_a_lane(), descriptors);
}

}  // namespace
}  // namespace railyard::test
