// Send, receive and completion queues: mlx5's own, beside those of verbs.

#include "base/units.hpp"
#include "ib_pmd/mlx5/library.hpp"
#include "ib_pmd/modelled.hpp"
#include "pmd/memory.hpp"
#include "verbs/growth.hpp"

namespace railyard::test {
namespace {

class Queues : public Conformance {};
INSTANTIATE_TEST_SUITE_P(Mlx5, Queues, every_way());
INSTANTIATE_TEST_SUITE_P(Mlx5, Growth, every_way());

TEST_P(Queues, AreWhatTheSettingsSay) {
  const Link link = rig.link();
  const auto has = [](const std::string& net, std::string_view setting) {
    return net.find(setting) != std::string::npos;
  };
  const Driver& driver = GetParam();
  EXPECT_EQ(pair_of(link.near).sends().direct(), !has(driver.connector_net, "path=verbs"));
  EXPECT_EQ(pair_of(link.far).sends().direct(), !has(driver.acceptor_net, "path=verbs"));
  EXPECT_EQ(pair_of(link.near).is_shared(), has(driver.acceptor_net, "qp=xrc"));
}

TEST_P(Queues, PinNoRoomForRequestsThatAreNeverPosted) {
  const ib::QueuePair& pair = pair_of(rig.link().near);
  mlx5dv_qp layout{};
  mlx5dv_obj objects{};
  objects.qp = {.in = pair.get(), .out = &layout};
  ASSERT_EQ(ib::mlx5::library().init_obj(&objects, MLX5DV_OBJ_QP), 0);
  const std::size_t direct_size = pair.is_shared() ? 128 * kib : 32 * kib;
  EXPECT_EQ(layout.sq.wqe_cnt * layout.sq.stride, direct_size * (pair.sends().direct() ? 1 : 2));
}

/// Past every 16-bit counter, with requests of one, two and three blocks wrapping at every place.
TEST_P(Queues, WrapAround) {
  constexpr std::size_t frames = 72'000;
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto import = remote.share(link, Memory::Kind::plain, Rights::read_write).value();
  const auto frame = [](std::size_t index) { return pattern(index, 1 + index * 37 % 151); };
  std::size_t sent = 0;
  std::size_t batches = 0;
  for (std::size_t index = 0; index < frames; ++index) {
    rig.until("a frame", [&] {
      while (sent < frames && sent < index + 100 &&
             link.near.try_send(frame(sent), sent % 5 == 0 ? pmd::Flush::now : pmd::Flush::later)) {
        ++sent;
      }
      if (const std::array one{local.copy(batches, import, batches, 1)};
          batches < sent / 100 && link.near.lane->write(one, batches) == pmd::CopyState::posted) {
        ++batches;
      }
      link.near.lane->flush();
      return !link.far.frames.empty();
    });
    ASSERT_TRUE(rig.receive(link.far) == frame(index)) << "frame " << index;
  }
  rig.until("the copies", [&] { return link.near.cookies.size() == batches; });
  ASSERT_GT(batches, 700U);
  EXPECT_TRUE(remote.text().substr(0, batches) == pattern(1, batches));
  // The marker's number, too, must be found from its low 16 bits.
  link.near.lane->gate()->fence();
  await_close(rig, link.near);
}

TEST_P(Queues, AFailedCopyIsNamed) {
  for (const bool local_is_gone : {true, false}) {
    const Link link = rig.link();
    Memory local(rig.connector, pattern(1, 4 * kib));
    Memory remote(rig.acceptor, pattern(2, 4 * kib));
    const auto import = remote.share(link, Memory::Kind::plain, Rights::read_write).value();
    (local_is_gone ? local : remote).deregister();
    EXPECT_FALSE(run(rig, link.near, Rights::write, {local.copy(0, import, 0, 100)}));
    EXPECT_EQ(link.near.closed.value().code(),
              local_is_gone ? Errc::mapping_failed : Errc::bad_key);
    await_close(rig, link.far);
    EXPECT_TRUE(remote.text() == pattern(2, 4 * kib));
  }
}

TEST(Mlx5ReadyRoom, StaysReadyAcrossSignalsAndLongFrames) {
  for (const char* const settings : {"qp=rc", "qp=xrc", "qp=rc;path=verbs", "qp=xrc;path=verbs"}) {
    Rig rig(mlx5(settings));
    const Link link = rig.link();
    expect_working(rig, link);
    for (std::size_t index = 0; index < 200; ++index) {
      ASSERT_TRUE(link.near.lane->is_ready_for(128)) << settings << ", frame " << index;
      const std::string_view frame = pattern(index, 1 + index);
      rig.send(link.near, frame);
      ASSERT_TRUE(rig.receive(link.far) == frame) << settings << ", frame " << index;
    }
    link.near.lane->close();
    EXPECT_FALSE(link.near.lane->is_ready_for(1)) << settings;
  }
}

TEST(Mlx5ReadyRoom, GoesWhenAnotherLaneFillsTheSharedQueue) {
  Rig rig(mlx5("qp=xrc"));
  const Link idle = rig.link();
  const Link busy = rig.link();
  ASSERT_EQ(&pair_of(idle.near), &pair_of(busy.near));
  expect_working(rig, idle);
  ASSERT_TRUE(idle.near.lane->is_ready_for(32));
  // Without a poll, no completion makes room.
  std::size_t sent = 0;
  while (sent <= ib::shared_send_queue_depth && busy.near.try_send(pattern(sent, 32))) {
    ++sent;
  }
  // Each takes two blocks, and a few blocks still hold earlier frames that were not signalled.
  EXPECT_LE(2 * sent, ib::shared_send_queue_depth);
  EXPECT_GE(2 * sent, ib::shared_send_queue_depth - ib::own_entries);
  EXPECT_FALSE(idle.near.lane->is_ready_for(1));
  EXPECT_EQ(idle.near.lane->claim(32), nullptr);
  for (std::size_t index = 0; index < sent; ++index) {
    ASSERT_TRUE(rig.receive(busy.far) == pattern(index, 32)) << "frame " << index;
  }
  expect_working(rig, idle);
  EXPECT_TRUE(idle.near.lane->is_ready_for(32));
}

TEST(Mlx5Doorbells, ALoneFrameGoesByBlueFlameAndABurstRingsOnce) {
  constexpr std::size_t too_long_for_a_cqe = 65;  // even of 128 bytes, as on arm64
  for (const char* const settings : {"qp=rc", "qp=xrc"}) {
    Rig rig(mlx5(settings));
    const Link link = rig.link();
    const auto counters = [] {
      return std::array{counter("mlx5_0", "doorbells"), counter("mlx5_0", "blueflames"),
                        counter("mlx5_0", "inline_sends"), counter("mlx5_1", "scattered_to_cqe")};
    };
    const auto before = counters();
    rig.send(link.near, pattern(0, 32));
    EXPECT_EQ(rig.receive(link.far), pattern(0, 32));
    for (std::size_t index = 0; index < 10; ++index) {
      rig.send(link.near, pattern(index, too_long_for_a_cqe), pmd::Flush::later);
    }
    link.near.lane->flush();
    for (std::size_t index = 0; index < 10; ++index) {
      EXPECT_EQ(rig.receive(link.far), pattern(index, too_long_for_a_cqe));
    }
    // libmlx5 does not ask for that on an XRC target.
    const unsigned scattered = pair_of(link.near).is_shared() ? 0 : 1;
    EXPECT_THAT(counters(), testing::ElementsAre(before[0] + 2, before[1] + 1, before[2] + 11,
                                                 before[3] + scattered))
        << settings;
  }
}

}  // namespace
}  // namespace railyard::test
