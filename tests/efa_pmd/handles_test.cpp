// More peers than address handles.

#include "base/units.hpp"
#include "efa_pmd/address_handles.hpp"
#include "efa_pmd/devices.hpp"
#include "efa_pmd/pools.hpp"
#include "pmd/memory.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

/// A claim that gives its handle back when it is asked to, unless it is stubborn.
struct HandleUser {
  HandleUser(EventLoop& loop, efa::AddressHandleTable& table, std::size_t device)
      : claim(table, nic(device)->gid,
              {[this](const Status& answer) { grants += answer ? 1U : 0U; },
               [this, &loop] {
                 ++recalls;
                 timer = loop.after({}, [this] { give_back(); });
               },
               [this] { return busy ? no_deadline - 1h : last_use; }}) {}

  void give_back() {
    if (!stubborn) {
      claim.release();
      grants += busy && claim.request() ? 1U : 0U;
    }
  }

  bool busy = false;
  bool stubborn = false;
  Deadline last_use{};
  unsigned grants = 0;
  unsigned recalls = 0;
  Subscription timer;
  efa::AddressHandleTable::Claim claim;
};

class Handles : public testing::Test {
 protected:
  HandleUser& holder(std::size_t device) {
    HandleUser& added = users.emplace_back(*rig.loop, table, device);
    added.claim.request();
    rig.until("a handle", [&] { return added.claim.handle() != nullptr; });
    return added;
  }
  void outlast_first_turns() {
    bool over = false;
    const Subscription timer = rig.loop->after(50ms, [&] { over = true; });
    rig.until("the turns to end", [&] { return over; });
  }

  Rig rig{between("efa_0", "efa_0")};
  efa::AddressHandleTable table{*rig.loop, nic(7), 3};
  std::deque<HandleUser> users;
};

TEST_F(Handles, AreSharedByAllWhoReachOneDevice) {
  EXPECT_EQ(holder(1).claim.handle(), holder(1).claim.handle());
  EXPECT_NE(holder(1).claim.handle(), holder(2).claim.handle());
  EXPECT_EQ(counter("efa_7", "ahs"), 2U);
}

TEST_F(Handles, TheLongestIdleGoesFirstAndKeepalivesAreNotUse) {
  HandleUser& busy = holder(1);
  HandleUser& idle = holder(2);
  HandleUser& idlest = holder(3);
  busy.busy = true;
  idle.last_use = Clock::now() - 1s;
  idlest.last_use = Clock::now() - 2s;
  outlast_first_turns();
  efa::AddressHandleTable::Claim keepalive(table, nic(3)->gid, {[](const Status&) {}});
  ASSERT_TRUE(keepalive.request());
  keepalive.release();

  holder(4).busy = true;
  EXPECT_EQ(std::tie(busy.recalls, idle.recalls, idlest.recalls), std::tuple(0U, 0U, 1U));
  holder(5);
  EXPECT_EQ(std::tie(busy.recalls, idle.recalls), std::tuple(0U, 1U));
  EXPECT_EQ(counter("efa_7", "ahs"), 3U);
}

TEST_F(Handles, BusyPeersTakeTurnsEvenBesideOneThatNeverLetsGo) {
  HandleUser& stuck = holder(0);
  stuck.stubborn = true;
  for (std::size_t device = 1; device < 7; ++device) {
    HandleUser& added = users.emplace_back(*rig.loop, table, device);
    added.busy = true;
    added.claim.request();
  }
  rig.until("three turns each", [&] {
    return std::ranges::all_of(
        users, [](const HandleUser& one) { return one.stubborn || one.grants >= 3; });
  });
  EXPECT_EQ(stuck.recalls, 1U);
  EXPECT_NE(stuck.claim.handle(), nullptr);
}

TEST_F(Handles, IdleOnesGoBackWhenAnotherProcessHasFilledTheDevice) {
  const HandleUser& idle = holder(1);
  HandleUser& busy = holder(2);
  busy.busy = true;
  const auto other = nic(7);
  std::vector<efa::AddressHandle> rest;
  for (efa::Gid gid = other->gid; rest.empty() || rest.back(); ++gid.back()) {
    rest.push_back(must(efa::create_handle(*other, gid)));
  }
  rig.until("the idle one to go", [&] { return idle.recalls != 0 && !idle.claim.handle(); });
  rig.until("its place", [&] { return must(efa::create_handle(*nic(7), other->gid)) != nullptr; });
  EXPECT_EQ(busy.recalls, 0U);
}

TEST(SendPool, StuckLanesLeaveEveryOtherAWindow) {
  verbs::SendPool<efa::SendBuffer> pool(
      must(verbs::BufferSupply::create({.device = nic(0)->device, .buffer_size = 64}, 512, 512)));
  for (int lane = 0; lane < 12; ++lane) {
    unsigned held = 0;
    while (pool.take(held) != nullptr) {
      ++held;
    }
    EXPECT_GE(held, 8U) << "lane " << lane;
  }
}

/// Frames, reads and writes from one host to another, each after the one before.
struct Flow {
  static constexpr std::size_t rounds = 12;
  static constexpr std::size_t piece = 32 * kib;
  static constexpr std::size_t size = rounds * piece;

  Flow(Host& source, Host& target) : from(source), to(target) {}

  /// True once all is done.
  bool advance() {
    if (closed()) {
      return false;
    }
    const std::size_t copies = import ? rounds : 0;
    if (sent < rounds && sent == far->frames.size()) {
      sent += near->try_send("frame") ? 1U : 0U;
    }
    if (posted < copies && posted == near->cookies.size()) {
      const std::array one{local.copy(posted * piece, *import, posted * piece, piece)};
      const auto state = posted % 2 == 0 ? near->lane->read(one, 0) : near->lane->write(one, 0);
      posted += state == pmd::CopyState::posted ? 1 : 0;
    }
    return far->frames.size() == rounds && near->cookies.size() == copies;
  }
  [[nodiscard]] bool closed() const { return near->closed.has_value(); }

  Host& from;
  Host& to;
  Memory local{from, pattern(1, size)};
  Memory remote{to, pattern(2, size)};
  End* near = nullptr;
  End* far = nullptr;
  std::optional<pmd::Import> import;
  std::size_t sent = 0;
  std::size_t posted = 0;
};

/// Every host has one handle, and lanes to two others.
class OneHandle : public testing::Test {
 protected:
  void until(std::string_view what, const std::function<bool()>& condition) {
    rig.until(what, [&] {
      third.step(Clock::now());
      return condition();
    });
  }

  /// From its beginning, on a new lane.
  void start(Flow& flow) {
    flow.near = nullptr;
    flow.sent = flow.posted = 0;
    flow.to.context.admit = [&flow](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
      return pmd::Admission{
          flow.to.port, {}, [&flow](auto lane) { flow.far = &flow.to.attach(std::move(lane)); }};
    };
    const auto attempt = flow.from.rail->connect(
        flow.from.port, flow.to.rail->describe(), {}, {},
        [&](auto made) { flow.near = &flow.from.attach(must(std::move(made)).lane); });
    until("a lane", [&] { return flow.near != nullptr; });
    flow.import = flow.remote.share({*flow.near, *flow.far}, Memory::Kind::plain, Rights::write);
  }

  const Driver driver = between("efa_0;max_handles=1", "efa_1;max_handles=1");
  Rig rig{driver};
  Host third{*rig.loop, driver, "efa0(efa_2;max_handles=1)"};
};

TEST_F(OneHandle, ServesFramesAndCopiesToSeveralPeersAtBothEnds) {
  std::array<Flow, 3> flows{
      {{rig.connector, rig.acceptor}, {rig.acceptor, third}, {third, rig.connector}}};
  for (Flow& flow : flows) {
    start(flow);
  }
  // Whenever the machine stalls for longer than a recall waits, a write may lose its lane.
  for (int restarts = 0;; ++restarts) {
    until("all the work", [&] {
      return std::ranges::count_if(flows, &Flow::advance) == 3 ||
             std::ranges::any_of(flows, &Flow::closed);
    });
    auto* const lost = std::ranges::find_if(flows, &Flow::closed);
    if (lost == flows.end()) {
      break;
    }
    ASSERT_THAT(Status(*lost->near->closed), FailsWith(Errc::closed, "a write"));
    ASSERT_LT(restarts, 10);
    start(*lost);
  }
  for (const Flow& flow : flows) {
    EXPECT_TRUE(!flow.import || flow.local.text() == flow.remote.text());
  }
}

TEST_F(OneHandle, ALaneThatNoWorkerHasTakenUpKeepsNoPeerOut) {
  End& near = rig.connector.attach(must(rig.connect()).lane);
  auto waiting = rig.take_accepted();
  Flow rival(third, rig.acceptor);
  start(rival);
  until("the rival's work", [&] { return rival.advance(); });

  End& far = rig.acceptor.attach(std::move(waiting));
  until("room", [&] { return far.try_send("late"); });
  until("the frame", [&] { return !near.frames.empty(); });
}

TEST_F(OneHandle, AWriteThatOutlastsTheRecallCostsItsLane) {
  APPLIES_IF(generation() == "write");
  Flow flow(rig.connector, rig.acceptor);
  start(flow);
  until("the work", [&] { return flow.advance(); });

  rig.connector.mode = Host::Mode::stopped;
  Flow rival(third, rig.acceptor);
  start(rival);
  until("the rival's work", [&] { return rival.advance(); });
  const std::array one{flow.local.copy(0, *flow.import, 0, Flow::piece)};
  ASSERT_EQ(flow.near->lane->write(one, 0), pmd::CopyState::posted);
  rig.connector.mode = Host::Mode::polling;
  until("the lane's end", [&] { return flow.closed(); });
  EXPECT_THAT(Status(*flow.near->closed), FailsWith(Errc::closed, "in the middle of a write"));
}

}  // namespace
}  // namespace railyard::test
