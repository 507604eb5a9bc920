// Faults that the seeds have found, each set up on purpose. What is left to chance is drawn from
// many seeds, and the ledger judges the outcome.

#include <algorithm>

#include <gtest/gtest.h>

#include "session/session_core.hpp"
#include "sim/rig.hpp"

namespace railyard::sim {
namespace {

using enum NetType;

/// One session that is up, and has had time to prove its lanes.
class Scene : public Rig {
 public:
  Scene(World& its_world, Equipment& equipment, const std::vector<Rail>& rails, const Mix& mix)
      : Rig(its_world, equipment, rails, mix),
        world(its_world),
        connector(open_session(0)),
        acceptor(*connector.other) {
    run_until([this] { return acceptor.session && sides[0].slow_path.has_recovered(); });
  }

  void wait(Duration time) {
    bool over = false;
    world.after(time, [&over] { over = true; });
    run_until([&over] { return over; });
  }
  /// Starts some work on each side, and lets it get under way.
  void load(unsigned operations) {
    for (unsigned count = 0; count < operations; ++count) {
      workload.act(count % 2 == 0 ? connector : acceptor);
    }
    wait(20us);
  }
  [[nodiscard]] Duration fence_timeout() const {
    return std::min(connector.process->host().settings().fence_timeout,
                    acceptor.process->host().settings().fence_timeout);
  }
  Rail& rail(std::size_t id) const { return acceptor.process->rails.at(id); }
  /// As the acceptor's slow path does when it knows more, or less, than the connector's.
  void configure_acceptor(LaneId lane, LaneConfig::AdminState admin_state) const {
    acceptor.process->act(
        true, [&] { Access::core(acceptor.session)->configure_lane(lane, {admin_state}); });
  }

  World& world;
  Party& connector;
  Party& acceptor;
};

void play(std::initializer_list<NetType> types, const Mix& mix,
          const Function<void(Scene&)>& script) {
  static Equipment equipment;
  constexpr std::uint64_t seeds = 100;
  for (std::uint64_t seed = 1; seed <= seeds && !testing::Test::HasFailure(); ++seed) {
    Coverage coverage;
    World world(seed, false, coverage);
    std::vector<Rail> rails;
    for (const NetType type : types) {
      rails.push_back(Rail::draw(world.random, type, static_cast<std::uint16_t>(rails.size())));
    }
    Scene scene(world, equipment, rails, mix);
    script(scene);
    scene.await_calm();
    scene.clear_up();
    EXPECT_EQ(world.broken().value_or(""), "") << "with seed " << seed;
  }
}

TEST(Scenario, ADurableLaneDrainsWhileAReplayWaitsForItsSuccessor) {
  play({shm}, {{Deed::send}}, [](Scene& scene) {
    // The drill's frames are kept, and the answer to the next probe makes the lost one due.
    scene.rail(0).drill.drop_share = 1;
    scene.sides[1].slow_path.on_rails_changed();
    scene.wait(1ms);
    scene.workload.act(scene.acceptor);
    scene.wait(1ms);
    scene.configure_acceptor(1, LaneConfig::AdminState::drain);
    scene.rail(0).drill = {};
    scene.sides[1].slow_path.on_rails_changed();
  });
}

TEST(Scenario, TheAcceptorsRequestForALaneMayCrossTheDecisionToPark) {
  play({tcp}, {{Deed::send}}, [](Scene& scene) {
    ++scene.rail(0).deaf;
    scene.configure_acceptor(1, LaneConfig::AdminState::close);
    scene.workload.act(scene.acceptor);
    scene.wait(100ms);
    scene.sides[0].slow_path.park(SessionRef(*Access::core(scene.connector.session)));
    scene.wait(400ms);
    --scene.rail(0).deaf;
  });
}

TEST(Scenario, AMessageFitsTheLaneWithTheSmallerMtu) {
  play({dpdk, dpdk}, {{Deed::send}}, [](Scene& scene) {
    const Buffer message(pmd::standard_frame_size + 100);
    for (unsigned count = 0; count < 64; ++count) {
      scene.connector.process->act(
          true, [&] { std::ignore = scene.connector.session.send(most_operations, message); });
      scene.wait(20us);
    }
  });
}

TEST(Scenario, AMessageFitsTheLaneThatAddsAChecksum) {
  play({efa, efa}, {{Deed::send}}, [](Scene& scene) {
    const Buffer message(pmd::standard_frame_size);
    for (std::size_t count = 0; count < 512; ++count) {
      const Bytes longest = Bytes(message).subspan(20 + count % 8);
      scene.connector.process->act(
          true, [&] { std::ignore = scene.connector.session.send(most_operations, longest); });
      scene.wait(5us);
    }
  });
}

TEST(Scenario, AReplayInFragmentsKeepsItsPaceOnALossyLane) {
  play({tcp, dpdk}, {{Deed::put}, 400 * kib}, [](Scene& scene) {
    scene.connector.process->rails.at(1).loss_percent = scene.rail(1).loss_percent = 10;
    // Frames are too long for the second rail only if they are made while it is away.
    ++scene.rail(1).down;
    scene.sides[1].slow_path.on_rails_changed();
    scene.wait(10ms);
    ++scene.rail(0).deaf;
    for (unsigned count = 0; count < 8; ++count) {
      scene.workload.act(scene.connector);
    }
    scene.wait(1ms);
    --scene.rail(1).down;
    scene.sides[1].slow_path.on_rails_changed();
    const Deadline start = scene.world.now();
    scene.run_until([&] { return scene.ledger.first_open() == nullptr; });
    EXPECT_LT(scene.world.now() - start, 1s);
    --scene.rail(0).deaf;
  });
}

TEST(Scenario, AnIdleConnectorLearnsThatTheAcceptorHasClosedItsLane) {
  for (const NetType type : {o2ib, efa, dpdk, tcp}) {
    play({type}, {{Deed::send}}, [](Scene& scene) {
      scene.wait(10ms);
      ++scene.rail(0).mute;
      scene.configure_acceptor(1, LaneConfig::AdminState::close);
      scene.wait(30ms);
      --scene.rail(0).mute;
      scene.workload.act(scene.acceptor);
    });
  }
}

TEST(Scenario, TheConnectorLearnsThatALaneWasDrainedBeforeItsFirstFrame) {
  play({o2ib}, {{Deed::send}}, [](Scene& scene) {
    // The NIC still takes that frame, since the fence is slow.
    scene.rail(0).longest_fence = 20ms;
    const LaneId last_old = scene.sides[0].slow_path.lanes_and_failures().first;
    scene.connector.process->pause(50ms);
    scene.workload.act(scene.open_session(0));
    scene.wait(49ms);
    Process& acceptor = *scene.acceptor.process;
    for (LaneId id = last_old + 1; acceptor.port->find(id) != nullptr; ++id) {
      LaneState& lane = *acceptor.port->find(id);
      acceptor.act(true,
                   [&] { lane.stream.monitor().configure(lane, {LaneConfig::AdminState::drain}); });
    }
  });
}

TEST(Scenario, ADrainWhoseEndIsNotHeardBlamesNoRail) {
  play({o2ib, o2ib}, {{Deed::send}}, [](Scene& scene) {
    scene.rail(0).longest_fence = 500ms;
    ++scene.connector.process->rails.at(0).removed;
    scene.sides[0].slow_path.on_rails_changed();
    scene.wait(3s);
    EXPECT_EQ(scene.sides[0].slow_path.lanes_and_failures().second, 0);
    EXPECT_EQ(scene.sides[1].slow_path.lanes_and_failures().second, 0);
  });
}

TEST(Scenario, AnOfferThatWaitsNeedsTheKeepaliveButNoLane) {
  play({tcp}, {{Deed::send}}, [](Scene& scene) {
    std::optional<Status> sent;
    scene.acceptor.process->act(true, [&] {
      or_throw(scene.acceptor.session.send_tagged(
          {.tag = 1, .payload = {}, .synchronous = true},
          {.on_done = [&sent](const Status& status) { sent = status; }}));
    });
    scene.wait(10ms);
    const unsigned lanes = scene.sides[0].slow_path.lanes_and_failures().first;
    scene.sides[0].slow_path.evict(0);
    scene.wait(3s);
    EXPECT_EQ(scene.sides[0].slow_path.lanes_and_failures().first, lanes);
    EXPECT_TRUE(scene.sides[1].slow_path.awaits_peer(0));

    ReceiveHandler on_done = [](const Status&, const Envelope&) {};
    Process& receiver = *scene.connector.process;
    receiver.act(true, [&] { or_throw(receiver.host().receives().submit({.on_done = &on_done})); });
    scene.run_until([&sent] { return sent.has_value(); });
    EXPECT_TRUE(sent && *sent);
  });
}

TEST(Scenario, TheWorkersCloseComesAfterWhatOtherThreadsHaveSent) {
  play({tcp}, {.deeds = {Deed::send}, .other_thread_percent = 100}, [](Scene& scene) {
    for (unsigned count = 0; count < 1000; ++count) {
      scene.connector.process->post([] {});
    }
    scene.workload.act(scene.connector);
    scene.close(scene.connector, 10s);
    scene.await_calm();
    EXPECT_TRUE(scene.ledger[0].delivered);
  });
}

TEST(Scenario, APauseThatLosesNothingCostsNoHealthAndNoLane) {
  for (const NetType type : {o2ib, efa, tcp}) {
    play({type, type}, {{Deed::send, Deed::put, Deed::get}, 300 * kib}, [](Scene& scene) {
      const auto [lanes, failures] = scene.sides[0].slow_path.lanes_and_failures();
      const Duration pause = scene.world.random.one_of({10ms, 50ms, 500ms});
      scene.load(8);
      scene.rail(0).paused_until = scene.world.now() + pause;
      scene.load(8);
      scene.wait(pause);
      scene.await_calm();
      EXPECT_EQ(scene.sides[0].slow_path.lanes_and_failures().second, failures);
      if (scene.fence_timeout() >= 1s) {
        EXPECT_EQ(scene.sides[0].slow_path.lanes_and_failures().first, lanes);
      }
    });
  }
}

TEST(Scenario, ASuspectIsNotBlamedForThePeersPause) {
  play({o2ib, o2ib}, {{Deed::call}}, [](Scene& scene) {
    scene.rail(0).paused_until = scene.world.now() + 300ms;
    scene.load(4);
    scene.wait(250ms);
    scene.acceptor.process->pause(2s);
    scene.wait(2500ms);
    EXPECT_EQ(scene.sides[0].slow_path.lanes_and_failures().second, 0);
    EXPECT_EQ(scene.sides[1].slow_path.lanes_and_failures().second, 0);
  });
}

TEST(Scenario, NewWorkLeavesAPausedRailLongBeforeThePauseEnds) {
  play({o2ib, o2ib}, {{Deed::call}}, [](Scene& scene) {
    scene.rail(0).paused_until = scene.world.now() + 500ms;
    scene.load(4);
    scene.run_until([&] { return scene.ledger.first_open() == nullptr; });
    EXPECT_LT(scene.world.now(), scene.rail(0).paused_until - 250ms);
  });
}

/// How many lanes a session has after one side has sent 24 MiB over a link that asks for three.
unsigned lanes_after_bulk(std::size_t bytes_per_microsecond, Party& (*sender)(Scene&)) {
  static Equipment equipment;
  Coverage coverage;
  World world(1, false, coverage);
  Rail rail = Rail::draw(world.random, tcp, 0);
  rail.latency = 5us;
  rail.room = 4 * mib;
  rail.bytes_per_microsecond = bytes_per_microsecond;
  rail.lanes = 3;
  rail.lanes_are_set = false;
  Scene scene(world, equipment, {rail}, {.largest = mib});
  Party& party = sender(scene);
  const Buffer message(mib);
  for (unsigned count = 0; count < 24; ++count) {
    bool done = false;
    party.process->act(true, [&] {
      std::ignore = party.session.send(most_operations, message,
                                       {.on_done = [&done](const Status&) { done = true; }});
    });
    EXPECT_TRUE(scene.run_until([&done] { return done; }));
  }
  scene.wait(50ms);
  const unsigned lanes = scene.sides[0].slow_path.lanes_and_failures().first;
  scene.clear_up();
  EXPECT_EQ(world.broken().value_or(""), "");
  return lanes;
}

TEST(Scenario, ALaneThatEitherSideKeepsBusyGetsSiblingsUnlessItIsSlow) {
  const auto connector = [](Scene& scene) -> Party& { return scene.connector; };
  const auto acceptor = [](Scene& scene) -> Party& { return scene.acceptor; };
  EXPECT_EQ(lanes_after_bulk(600, connector), 3);
  EXPECT_EQ(lanes_after_bulk(600, acceptor), 3);
  EXPECT_EQ(lanes_after_bulk(12, connector), 1);
}

TEST(Scenario, APutThatLandedInPartAndIsRefusedOnReplayHasAnUnknownOutcome) {
  unsigned cut_short = 0;
  play({tcp, tcp}, {{Deed::put}, 50 * kib}, [&cut_short](Scene& scene) {
    scene.workload.act(scene.connector);
    Window& window = scene.acceptor.memory->windows.front();
    const Buffer before(window.bytes.begin(), window.bytes.end());
    const Operation& put = scene.ledger[0];
    scene.run_until([&] { return put.ended || !same(window.bytes, before); });
    const std::vector<Rail>& sending = scene.connector.process->rails;
    Rail& busy = scene.rail(std::ranges::max_element(sending, {}, &Rail::busy_until)->id);
    ++busy.deaf;
    scene.acceptor.memory->take_back(window);
    scene.run_until([&] { return put.ended; });
    --busy.deaf;
    cut_short += put.error ? 1U : 0U;
  });
  EXPECT_GT(cut_short, 0);
}

}  // namespace
}  // namespace railyard::sim
