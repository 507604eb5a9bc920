// Puts and gets with GPU memory at either end, or both.

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

#include "base/log.hpp"
#include "gpudirect/application.hpp"

namespace railyard::test {
namespace {

class GpuTransfers : public GpuPair {
 protected:
  /// Registered memory at each end.
  struct Ends {
    Ends(GpuTransfers& test, Kind near_kind, Kind far_kind, std::size_t size, int gpu = 0)
        : here(pattern(size, 1)),
          there(pattern(size, 2)),
          near(near_kind, here, gpu),
          far(far_kind, there, gpu),
          local(must(test.client->node.register_memory(near.bytes()))),
          remote(must(test.server->node.register_memory(far.bytes()))) {}

    [[nodiscard]] Range whole() const { return {&local, 0, &key, 0, here.size()}; }

    Data here;
    Data there;
    Allocation near;
    Allocation far;
    Region local;
    Region remote;
    Key key = remote.key();
  };

  Status put(const Range& range) { return session.put_and_wait(range, after(patience)); }
  Status get(const Range& range) { return session.get_and_wait(range, after(patience)); }

  void expect_round_trip(Ends& ends) {
    must(put(ends.whole()));
    EXPECT_TRUE(ends.far.read() == ends.here);
    ends.far.write(ends.there);
    must(get(ends.whole()));
    EXPECT_TRUE(ends.near.read() == ends.there);
    ends.near.write(ends.here);
  }

  void expect_full_health() {
    for (const End* const end : {&*client, &*server}) {
      const NodeStatus status = must(end->node.status());
      for (const NodeStatus::Rail& rail : status.rails) {
        EXPECT_EQ(rail.health, 1000) << to_json(status);
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(On, GpuTransfers, testing::ValuesIn(all_nets()), name_of);

TEST_P(GpuTransfers, GoEitherWayBetweenEveryKindOfMemory) {
  using enum Kind;
  start_and_connect();
  for (const auto& [near, far] : std::vector<std::pair<Kind, Kind>>{{plain, plain},
                                                                    {plain, host},
                                                                    {host, plain},
                                                                    {vmm, vmm},
                                                                    {managed, plain},
                                                                    {pinned, managed}}) {
    SCOPED_TRACE(fmt::format("{} and {}", kind_name(near), kind_name(far)));
    Ends ends(*this, near, far, 3 * mib);
    for (const std::size_t size : {0UL, 1UL, 31UL, 64UL, 8 * kib + 1, 40 * kib, 2 * mib + 3}) {
      must(put({&ends.local, 3, &ends.key, 5, size}));
      std::copy_n(ends.here.begin() + 3, size, ends.there.begin() + 5);
      must(get({&ends.local, 1000, &ends.key, 70 * kib, size}));
      std::copy_n(ends.there.begin() + 70 * kib, size, ends.here.begin() + 1000);
      ASSERT_TRUE(ends.far.read() == ends.there) << size;
      ASSERT_TRUE(ends.near.read() == ends.here) << size;
    }
  }
}

TEST_P(GpuTransfers, ScatteredPagesOfMixedMemoryAreAllThereAtTheNotification) {
  constexpr std::size_t page = 4 * kib;
  const std::size_t count = on_rdma() ? 600 : 4000;
  start_and_connect();
  const std::array all{std::make_unique<Ends>(*this, Kind::plain, Kind::plain, count * page),
                       std::make_unique<Ends>(*this, Kind::host, Kind::host, count * page)};
  std::vector<std::size_t> places(count);
  std::iota(places.begin(), places.end(), 0);
  std::ranges::shuffle(places, std::mt19937(1));
  std::vector<Range> ranges;
  for (std::size_t index = 0; index < count; ++index) {
    Ends& from = *all.at(index / 50 % 2);
    Ends& to = *all.at(index / 70 % 2);
    ranges.push_back({&from.local, index * page, &to.key, places[index] * page, page});
    std::copy_n(&from.here[index * page], page, &to.there[places[index] * page]);
  }
  int notifications = 0;
  server->worker.on_message(inbox, [&](const Message&) {
    ++notifications;
    EXPECT_TRUE(all[0]->far.read() == all[0]->there && all[1]->far.read() == all[1]->there);
  });
  Ending ending;
  must(session.put(ranges, {ending.callback(), no_deadline, Notification{inbox}}));
  must(wait(ending));
  EXPECT_EQ(notifications, 1);

  for (const Range& range : ranges) {
    all.at(range.local == &all[0]->local ? 0 : 1)->near.write(Data(page), range.local_offset);
  }
  must(session.get_and_wait(ranges, after(patience)));
  EXPECT_TRUE(all[0]->near.read() == all[0]->here && all[1]->near.read() == all[1]->here);
}

TEST_P(GpuTransfers, APutAfterAnEventLetsOthersPassAndAFlushWaitsForIt) {
  start_and_connect();
  Ends ends(*this, Kind::plain, Kind::host, 64 * kib);
  const HeldStream stream;
  CUevent event = nullptr;
  CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  CU(cuMemsetD8Async, ends.near.address(), 9, kib, stream.get());
  CU(cuEventRecord, event, stream.get());
  std::array<Ending, 3> endings;
  const auto put_later = [&](Ending& ending, Deadline deadline) {
    must(session.put({&ends.local, 0, &ends.key, 0, kib},
                     {ending.callback(), deadline, {}, must(cuda::after_event(event))}));
  };
  put_later(endings[0], no_deadline);
  put_later(endings[1], after(10ms));
  must(session.flush({endings[2].callback()}));
  must(put({&ends.local, kib, &ends.key, kib, kib}));
  EXPECT_THAT(wait(endings[1]), FailsWith(Errc::timed_out, "not delivered"));
  EXPECT_FALSE(endings[0].status || endings[2].status);
  stream.open();
  must(wait(endings[2]));
  EXPECT_THAT(*endings[0].status, Succeeds());
  EXPECT_TRUE(same(ends.far.bytes().first(kib), Data(kib, std::byte{9})));
  CU(cuEventDestroy, event);
}

TEST_P(GpuTransfers, AGetThatHasEndedLeavesItsBufferAlone) {
  start_and_connect();
  Ends ends(*this, Kind::plain, Kind::plain, 2 * mib);
  for (int polls = 0; polls < 200; polls += 1 + polls / 3) {
    Ending ending;
    const OperationId id = must(session.get(ends.whole(), {ending.callback()}));
    until([left = polls]() mutable { return left-- == 0; });
    session.cancel(id);
    std::ignore = wait(ending);
    // No copy is left that could overtake this.
    CU(cuMemsetD8, ends.near.address(), 0, ends.here.size());
    must(session.flush_and_wait(after(patience)));
    CU(cuCtxSynchronize);
    ASSERT_TRUE(ends.near.read() == Data(ends.here.size())) << polls;
  }
}

TEST_P(GpuTransfers, NothingIsWrittenThroughAKeyOnceItIsRevoked) {
  start_and_connect();
  Ends ends(*this, Kind::plain, Kind::plain, 2 * mib);
  int refused = 0;
  for (int polls = 0; polls < 200; polls += 1 + polls / 3) {
    const Key key = must(ends.remote.issue_key(0, ends.here.size(), Rights::write));
    Ending ending;
    must(session.put({&ends.local, 0, &key, 0, ends.here.size()}, {ending.callback()}));
    until([left = polls]() mutable { return left-- == 0; });
    must(ends.remote.revoke_and_wait(key));
    CU(cuMemsetD8, ends.far.address(), 0, ends.here.size());
    const Status ended = wait(ending);
    EXPECT_TRUE(ended || ended.error().code() == Errc::bad_key) << ended.error().message();
    refused += ended ? 0 : 1;
    CU(cuCtxSynchronize);
    ASSERT_TRUE(ends.far.read() == Data(ends.here.size())) << polls;
  }
  EXPECT_GT(refused, 0);
}

TEST_P(GpuTransfers, SurviveTheLossOfEachRailInTurn) {
  const bool two_rails = GetParam().client.find(',') != std::string::npos;
  APPLIES_IF(two_rails);
  start_and_connect();
  const auto rails = must(client->node.status()).rails;
  ASSERT_EQ(rails.size(), 2U);
  Ends out(*this, Kind::plain, Kind::plain, 3 * mib);
  Ends in(*this, Kind::plain, Kind::plain, 3 * mib);
  for (std::size_t round = 0; round < 6; ++round) {
    out.far.write(out.there);
    in.near.write(in.here);
    std::array<Ending, 3> endings;
    must(session.put(out.whole(), {endings[0].callback()}));
    must(session.get(in.whole(), {endings[1].callback()}));
    must(session.send(inbox, out.near.bytes(), {endings[2].callback()}));
    until([left = 3 + 5 * round]() mutable { return left-- == 0; });
    const std::string& nid = rails.at(round % rails.size()).nid;
    must(client->node.change_rails(
        {.kind = round < 4 ? RailChange::Kind::fail : RailChange::Kind::drop, .rails = nid}));
    for (const Ending& ending : endings) {
      must(wait(ending));
    }
    must(client->node.change_rails({.kind = RailChange::Kind::clear, .rails = nid}));
    EXPECT_TRUE(out.far.read() == out.here);
    EXPECT_TRUE(in.near.read() == in.there);
    EXPECT_TRUE(std::exchange(server->received, {}) == std::vector<Data>(1, out.here));
  }
}

TEST_P(GpuTransfers, RegistrationTriesDmaBufThenPeermemThenStaging) {
  APPLIES_IF(has_gpudirect());
  start_and_connect();
  for (const auto& [mapping, next_off] :
       {std::pair{"dma-buf", "dma_buf"}, {"peermem", "peermem"}, {"staged", "peermem"}}) {
    Ends ends(*this, Kind::plain, Kind::plain, 100 * kib);
    expect_round_trip(ends);
    must(put({&ends.local, 0, &ends.key, 0, 1}));
    for (const End* const end : {&*client, &*server}) {
      EXPECT_EQ(gpu_of(*end).rails.at(0).mapping, mapping);
      EXPECT_EQ(gpu_of(*end).staged_bytes != 0, mapping == std::string("staged"));
    }
    stand_in()->set(next_off, "0");
  }
}

TEST_P(GpuTransfers, AChosenMappingIsTheOnlyOneTried) {
  APPLIES_IF(has_gpudirect());
  start_and_connect({{"gpu-mapping", "peermem"}});
  for (const char* const mapping : {"peermem", "staged"}) {
    Ends ends(*this, Kind::plain, Kind::plain, 100 * kib);
    expect_round_trip(ends);
    EXPECT_EQ(gpu_of(*client).rails.at(0).mapping, mapping);
    stand_in()->set("peermem", "0");
  }
}

TEST_P(GpuTransfers, StagingCanBeMadeAnErrorAtEitherEnd) {
  start({{"gpu-memory", "direct"}}, {{"gpu-memory", "direct"}});
  connect();
  if (has_gpudirect()) {
    const Allocation managed(Kind::managed, kib);
    EXPECT_THAT(client->node.register_memory(managed.bytes()),
                FailsWith(Errc::mapping_failed, "managed"));
    stand_in()->set("dma_buf", "0");
    stand_in()->set("peermem", "0");
    const Allocation plain(Kind::plain, kib);
    EXPECT_THAT(client->node.register_memory(plain.bytes()),
                FailsWith(Errc::mapping_failed, "gpu-memory=auto"));
    EXPECT_THAT(session.send_and_wait(inbox, Allocation(Kind::plain, mib).bytes(), after(patience)),
                FailsWith(Errc::mapping_failed, "by peermem"));
  } else if (!on_rdma()) {
    for (const auto& [near, far] :
         {std::pair{Kind::plain, Kind::host}, {Kind::host, Kind::plain}}) {
      const Ends ends(*this, near, far, 100 * kib);
      EXPECT_THAT(put(ends.whole()), FailsWith(Errc::mapping_failed, "gpu-memory"));
      EXPECT_THAT(get(ends.whole()), FailsWith(Errc::mapping_failed, "gpu-memory"));
    }
  }
  EXPECT_EQ(gpu_of(*client).staged_bytes + gpu_of(*server).staged_bytes, 0);
  expect_full_health();
}

TEST_P(GpuTransfers, AFailureOfAnyCallInMidTransferEndsOnlyThatTransfer) {
  APPLIES_IF(stand_in());
  start_and_connect({{"gpu-memory", "staged"}});
  for (const auto& [near, far] : {std::pair{Kind::plain, Kind::host}, {Kind::host, Kind::plain}}) {
    Ends ends(*this, near, far, 2 * mib);
    for (const char* const call :
         {"cuMemcpyAsync", "cuEventRecord", "cuEventQuery", "cuCtxPushCurrent", "completion"}) {
      for (const bool puts : {true, false}) {
        SCOPED_TRACE(
            fmt::format("{} from {} in a {}", call, kind_name(near), puts ? "put" : "get"));
        must(puts ? put(ends.whole()) : get(ends.whole()));
        stand_in()->fail(call, 1, cuda_stand_in::forever, CUDA_ERROR_UNKNOWN);
        EXPECT_THAT(puts ? put(ends.whole()) : get(ends.whole()), FailsWith(Errc::mapping_failed));
        must(session.flush_and_wait(after(patience)));
        stand_in()->heal();
        ends.near.write(ends.here);
        expect_round_trip(ends);
      }
    }
  }
  expect_full_health();
}

TEST_P(GpuTransfers, OneCopyThatFailsTakesNoOtherTransferWithIt) {
  APPLIES_IF(stand_in());
  start_and_connect({{"gpu-memory", "staged"}});
  Ends ends(*this, Kind::host, Kind::plain, 8 * kib);
  must(put(ends.whole()));
  std::array<Ending, 4> endings;
  stand_in()->fail("cuMemcpyAsync", 1, 1, CUDA_ERROR_UNKNOWN);
  for (std::size_t offset = 0; Ending & ending : endings) {
    must(session.put({&ends.local, offset, &ends.key, offset, kib}, {ending.callback()}));
    offset += 2 * kib;
  }
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(std::ranges::count_if(endings, [&](const Ending& one) { return wait(one).failed(); }),
            1);
}

TEST_P(GpuTransfers, AFailedPutThatIsStillBeingStagedNeverLandsOnALaterOne) {
  APPLIES_IF(has_gpudirect());
  start_and_connect();
  Ends ends(*this, Kind::plain, Kind::plain, 4 * kib);
  expect_round_trip(ends);
  const Allocation managed(Kind::managed, pattern(4 * kib, 3));
  const Region staged = must(client->node.register_memory(managed.bytes()));
  std::array<Ending, 2> endings;
  const std::uint64_t before = stand_in()->count("bytes_device_to_host");
  const OperationId id =
      must(session.put({&staged, 0, &ends.key, 0, 4 * kib}, {endings[0].callback()}));
  alone_until([&] { return stand_in()->count("bytes_device_to_host") > before; });
  stand_in()->hold(true);
  until([&] { return gpu_of(*server).staged_bytes != 0; });
  session.cancel(id);
  must(session.put(ends.whole(), {endings[1].callback()}));
  for (int count = 0; count < 20; ++count) {
    must(session.call_and_wait(echo, {}, after(patience)));
  }
  EXPECT_FALSE(endings[1].status);
  stand_in()->hold(false);
  must(wait(endings[1]));
  EXPECT_TRUE(ends.far.read() == ends.here);
}

TEST_P(GpuTransfers, AMappingThatFaultsIsFinalAndNoRailsFault) {
  APPLIES_IF(has_gpudirect());
  start_and_connect();
  for (const bool at_peer : {false, true}) {
    for (const bool puts : {true, false}) {
      SCOPED_TRACE(fmt::format("at the peer: {}, put: {}", at_peer, puts));
      Ends ends(*this, Kind::plain, Kind::plain, 4 * kib);
      expect_round_trip(ends);
      stand_in()->break_mappings((at_peer ? ends.far : ends.near).address());
      EXPECT_THAT(puts ? put(ends.whole()) : get(ends.whole()), FailsWith(Errc::mapping_failed));
      must(session.call_and_wait(echo, {}, after(patience)));
      expect_full_health();
    }
  }
  EXPECT_EQ(gpu_of(*client).staged_bytes + gpu_of(*server).staged_bytes, 0);
}

TEST_P(GpuTransfers, AFlushThatFailsFailsTheTransfer) {
  APPLIES_IF(has_gpudirect());
  start_and_connect();
  const Ends ends(*this, Kind::plain, Kind::plain, 4 * kib);
  stand_in()->fail("cuFlushGPUDirectRDMAWrites", 0, cuda_stand_in::forever, CUDA_ERROR_UNKNOWN);
  EXPECT_THAT(put(ends.whole()), FailsWith(Errc::mapping_failed));
  EXPECT_THAT(get(ends.whole()), FailsWith(Errc::mapping_failed, "flush"));
}

TEST_P(GpuTransfers, OverC2cEachNicThatWroteReadsFromTheGpu) {
  APPLIES_IF(has_gpudirect());
  start_and_connect();
  const Warnings warnings;
  stand_in()->set("c2c", "1");
  const int gpu = unused_gpu();
  const std::uint64_t by_cuda = stand_in()->count("cuFlushGPUDirectRDMAWrites");
  const std::uint64_t by_nic = stand_in()->count("flushes_by_nic");
  for (const std::size_t size : {4 * kib, 600 * kib}) {
    Ends ends(*this, Kind::plain, Kind::plain, size, gpu);
    for (int round = 0; round < 5; ++round) {
      expect_round_trip(ends);
    }
  }
  EXPECT_EQ(stand_in()->count("cuFlushGPUDirectRDMAWrites"), by_cuda);
  EXPECT_GT(stand_in()->count("flushes_by_nic"), by_nic);
  EXPECT_EQ(gpu_of(*client).staged_bytes, 0);
  flush_log();
  EXPECT_FALSE(warnings.have("into GPU memory wait"));
}

TEST_P(GpuTransfers, TheCacheIsBoundedAndGivesWayToARegistration) {
  APPLIES_IF(has_gpudirect());
  start_and_connect();
  const std::size_t rails = must(client->node.status()).rails.size();
  std::deque<Allocation> buffers;
  const auto register_new = [&] {
    return must(client->node.register_memory(buffers.emplace_back(Kind::plain, 64 * kib).bytes()));
  };
  for (int count = 0; count < 260; ++count) {
    register_new();
  }
  EXPECT_EQ(stand_in()->count("nic_mappings"), 256 * rails);
  const std::uint64_t before = stand_in()->count("nic_map");
  must(client->node.register_memory(buffers.back().bytes()));
  EXPECT_EQ(stand_in()->count("nic_map"), before);

  stand_in()->fail("nic_map", 0, 2 * rails, ENOMEM);
  const Region region = register_new();
  EXPECT_LE(stand_in()->count("nic_mappings"), rails);
  EXPECT_GE(stand_in()->count("nic_mappings"), 1);
}

TEST_P(GpuTransfers, AGpuThatIsNotThereIsNamed) {
  start();
  EXPECT_THAT(client->node.allocate_on("cuda:99", 1), FailsWith(Errc::no_device, "no GPU cuda:99"));
  EXPECT_THAT(client->node.allocate_on("rocm:0", 1), FailsWith(Errc::no_device, "rocm"));
  EXPECT_THAT(client->node.allocate_on("cuda", 1), FailsWith(Errc::invalid_argument, "cuda:0"));
  EXPECT_THAT(client->node.allocate_on("cuda:0", SIZE_MAX / 4), FailsWith(Errc::no_memory));
}

}  // namespace
}  // namespace railyard::test
