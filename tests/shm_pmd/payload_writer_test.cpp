#include "shm_pmd/payload_writer.hpp"

#include <memory>

#include <gtest/gtest.h>

#include "base/codec.hpp"
#include "pmd/rig.hpp"

namespace railyard::shm {
namespace {

class PayloadWriterTest : public testing::Test {
 protected:
  /// Sends a payload that starts `head` bytes into its frame. Says whether the reader heard of it
  /// before the commit.
  bool pass(std::size_t head, std::size_t size) {
    const std::string_view payload = test::pattern(head, size);
    std::byte* const frame = writer.make_room(next, head + size).data();
    payloads.write(writer, frame, frame + head, as_bytes(payload));
    const bool announced = SharedRing::slot_of(frame).stamp % 2 == SharedRing::filling;
    next = writer.commit(frame, head + size);
    EXPECT_TRUE(as_text(reader.next().subspan(head)) == payload) << head << " + " << size;
    reader.release();
    if ((SharedRing::slot_of(frame).size & SharedRing::timed) != 0) {
      // The report is forged. A trial times the other stores first, and then the current ones.
      const bool timed_current = ++reports % 2 == 0;
      ring->fetch_cost = timed_current == (payloads.stores_for(size) == favoured) ? 1 : UINT32_MAX;
    }
    return announced;
  }

  /// Sends until these stores are chosen.
  void steer_to(Stores stores, std::size_t size) {
    favoured = stores;
    for (int count = 0; count < 100'000 && payloads.stores_for(size) != stores; ++count) {
      pass(24, size);
    }
    ASSERT_EQ(payloads.stores_for(size), stores);
  }

  std::unique_ptr<SharedRing> ring = std::make_unique<SharedRing>();
  RingWriter writer{*ring, 0};
  RingReader reader{*ring, 0};
  std::byte* next = ring->first_frame();
  Stores favoured = Stores::cached;
  unsigned reports = 0;
  PayloadWriter payloads;
};

TEST_F(PayloadWriterTest, TheReadersCostDecidesForOneSize) {
  steer_to(Stores::streaming, 4 * kib);
  EXPECT_EQ(payloads.stores_for(16 * kib), Stores::cached);
  steer_to(Stores::cached, 4 * kib);
}

TEST_F(PayloadWriterTest, PayloadsArriveWholeAtEveryAlignment) {
  for (const std::size_t size : {kib, 12 * kib, 20 * kib - 32, 100 * kib}) {
    payloads = {};
    reports = 0;
    for (const Stores stores : {Stores::cached, Stores::streaming}) {
      for (std::size_t head = 0; head < 2 * cache_line; ++head) {
        steer_to(stores, size);
        if (head % 3 == 0) {
          writer.end_burst();
        }
        pass(head, size + head / 2);
      }
    }
  }
}

TEST_F(PayloadWriterTest, AnnouncesOnlyALongPayloadThatStartsABurst) {
  EXPECT_TRUE(pass(24, 32 * kib));
  EXPECT_FALSE(pass(24, 32 * kib));
  writer.end_burst();
  EXPECT_FALSE(pass(24, 8 * kib));
}

}  // namespace
}  // namespace railyard::shm
