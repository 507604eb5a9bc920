// Messages from GPU memory.

#include <deque>

#include "gpudirect/application.hpp"

namespace railyard::test {
namespace {

class GpuMessages : public GpuPair {};
INSTANTIATE_TEST_SUITE_P(On, GpuMessages, testing::ValuesIn(all_nets()), name_of);

TEST_P(GpuMessages, OfEverySizeAndKindArriveInOrderAmongOthers) {
  start_and_connect();
  for (const Kind kind : {Kind::plain, Kind::vmm, Kind::managed, Kind::pinned}) {
    SCOPED_TRACE(kind_name(kind));
    const Data contents = pattern(2 * mib + 77, static_cast<unsigned>(kind));
    const Allocation source(kind, contents);
    std::vector<Data> expected;
    std::deque<Ending> endings;
    for (const std::size_t size : {1UL, 8UL, 8 * kib, 8 * kib + 1, 100 * kib, 300 * kib, 2 * mib}) {
      const Bytes payload = source.bytes().subspan(3, size);
      const Data copy(contents.begin() + 3,
                      contents.begin() + 3 + static_cast<std::ptrdiff_t>(size));
      must(session.send(inbox, payload));
      must(session.send(inbox, payload, {endings.emplace_back().callback()}));
      must(session.send(inbox, pattern(5, size)));
      expected.insert(expected.end(), {copy, copy, pattern(5, size)});
    }
    for (const Ending& ending : endings) {
      EXPECT_THAT(wait(ending), Succeeds());
    }
    must(session.flush_and_wait(after(patience)));
    EXPECT_TRUE(std::exchange(server->received, {}) == expected);
  }
}

TEST_P(GpuMessages, ThoseThatAreCopiedMayChangeOnceTheCallReturns) {
  start_and_connect();
  const Data contents = pattern(20 * kib, 1);
  const Allocation source(Kind::plain, contents);
  const Bytes small = source.bytes().first(9);
  const std::array<Bytes, 3> parts{small, as_bytes("between"), small};
  const std::array<OutgoingMessage, 3> burst{
      {{inbox, as_bytes("a")}, {inbox, small}, {inbox, as_bytes("b")}}};
  Ending ending;
  must(session.send(inbox, source.bytes()));
  must(session.send_gather(inbox, parts));
  EXPECT_EQ(must(session.send_burst(burst)), 3);
  must(session.put(std::span<const Range>(),
                   {ending.callback(), no_deadline, Notification{inbox, small}}));
  source.write(pattern(20 * kib, 2));
  must(wait(ending));

  const std::string nine(as_text(Bytes(contents).first(9)));
  std::vector<std::string> texts;
  std::ranges::transform(server->received, std::back_inserter(texts),
                         [](const Data& data) { return std::string(as_text(data)); });
  EXPECT_TRUE(texts == std::vector<std::string>({std::string(as_text(contents)),
                                                 nine + "between" + nine, "a", nine, "b", nine}));
}

TEST_P(GpuMessages, CallsAndRepliesGoBothWaysAtOnceWithFewCredits) {
  start_and_connect({{"credits", "8"}, {"credit-reserve", "4"}});
  const Data contents = pattern(300 * kib, 1);
  const Allocation source(Kind::plain, contents);
  for (const End* const end : {&*client, &*server}) {
    end->worker.on_call(echo, [&](const Message& request, Responder responder) {
      EXPECT_TRUE(same(request.payload(), Bytes(contents).first(request.payload().size())));
      must(responder.reply(source.bytes(), {[](const Status& sent) { must(sent); }}));
    });
  }
  std::deque<Ending> endings;
  for (std::size_t index = 0; index < 24; ++index) {
    const Session& from = index % 2 == 0 ? session : server->latest;
    must(from.call(echo, source.bytes().first(index % 3 == 0 ? 10 : 12 * kib * index),
                   endings.emplace_back().reply_handler()));
  }
  for (const Ending& ending : endings) {
    must(wait(ending));
    EXPECT_TRUE(ending.reply == contents);
  }
  must(session.flush_and_wait(after(patience)));
  must(server->latest.flush_and_wait(after(patience)));
}

TEST_P(GpuMessages, OneAfterAStreamWaitsForItAndHoldsUpOnlyItsOwnSession) {
  start_and_connect();
  const Session other = must(client->worker.connect(server->node.address()));
  for (const std::size_t size : {1UL, 300 * kib}) {
    const Allocation source(Kind::plain, Data(size));
    const HeldStream stream;
    CU(cuMemsetD8Async, source.address(), 7, size, stream.get());
    Ending ending;
    must(session.send(inbox, source.bytes(),
                      {ending.callback(), no_deadline, must(cuda::after_stream(stream.get()))}));
    must(session.send(inbox, pattern(3, 1)));
    for (int count = 0; count < 20; ++count) {
      must(other.call_and_wait(echo, {}, after(patience)));
    }
    EXPECT_THAT(server->received, testing::IsEmpty());
    stream.open();
    must(session.flush_and_wait(after(patience)));
    EXPECT_THAT(wait(ending), Succeeds());
    EXPECT_TRUE(std::exchange(server->received, {}) ==
                std::vector({Data(size, std::byte{7}), pattern(3, 1)}));
  }
}

TEST_P(GpuMessages, OneThatIsCancelledAtAnyPointLeavesTheSessionWorking) {
  start_and_connect();
  const Data contents = pattern(mib, 1);
  for (int polls = 0; polls < 120; polls += 1 + polls / 6) {
    const Allocation source(polls % 2 == 0 ? Kind::plain : Kind::vmm, contents);
    Ending ending;
    const OperationId id = must(session.send(inbox, source.bytes(), {ending.callback()}));
    until([left = polls]() mutable { return left-- == 0; });
    session.cancel(id);
    const Status ended = wait(ending);
    source.write(pattern(mib, 2));
    must(session.flush_and_wait(after(patience)));
    EXPECT_TRUE(ended || ended.error().code() == Errc::cancelled);
    const auto received = std::exchange(server->received, {});
    EXPECT_TRUE(received == std::vector<Data>(1, contents) || (!ended && received.empty()));
  }
}

TEST_P(GpuMessages, CancelledOnesCannotTakeTheCreditsThatAnEarlierOneNeeds) {
  start_and_connect({{"credits", "8"}, {"receive-budget", "0"}});
  std::vector<Payload> kept;
  server->worker.on_message(
      inbox, [&](const Message& message) { kept.push_back(must(message.retain())); });
  must(session.send_and_wait(inbox, pattern(20 * kib, 1), after(patience)));
  const Allocation source(Kind::plain, pattern(20 * kib, 2));
  Ending first;
  must(session.send(inbox, source.bytes(), {first.callback()}));
  for (int count = 0; count < 20; ++count) {
    Ending later;
    const OperationId queued = must(session.send(inbox, source.bytes(), {later.callback()}));
    until([left = 20]() mutable { return left-- == 0; });
    session.cancel(queued);
    EXPECT_THAT(wait(later), FailsWith(Errc::cancelled));
  }
  EXPECT_FALSE(first.status);
  kept.clear();
  EXPECT_THAT(wait(first), Succeeds());
}

TEST_P(GpuMessages, GoOnWhileAnotherThreadCapturesAGraph) {
  APPLIES_IF(stand_in());
  start_and_connect();
  const Allocation source(Kind::plain, pattern(100 * kib, 1));
  Precondition ready = must(cuda::after_stream(nullptr));
  Ending ending;
  stand_in()->set("capturing", "1");
  EXPECT_THAT(session.send(inbox, source.bytes()), Succeeds());
  must(session.send(inbox, source.bytes(), {ending.callback(), no_deadline, std::move(ready)}));
  EXPECT_THAT(wait(ending), Succeeds());
  stand_in()->set("capturing", "0");
}

TEST_P(GpuMessages, PastTheEndOfTheAllocationIsRefused) {
  start_and_connect();
  const Allocation source(Kind::plain, 2 * mib);
  const MutableBytes too_long(source.bytes().data() + 1, 2 * mib);
  EXPECT_THAT(session.send(inbox, too_long),
              FailsWith(Errc::out_of_range, "past their allocation"));
  EXPECT_THAT(client->node.register_memory(too_long), FailsWith(Errc::out_of_range));
}

TEST_P(GpuMessages, LargeOnesGoStraightFromTheGpuAndFindTheirMappingCached) {
  APPLIES_IF(has_gpudirect());
  start_and_connect({{"gpu-memory", "direct"}});
  const std::uint64_t before = stand_in()->count("nic_map");
  std::uint64_t first = 0;
  CUdeviceptr address = 0;
  for (std::uint64_t round = 1; round <= 3; ++round) {
    const Data contents = pattern(mib, round);
    const Allocation source(Kind::plain, contents);
    EXPECT_TRUE(std::exchange(address, source.address()) == source.address() || round == 1);
    for (const std::size_t offset : {0UL, 1000UL, 900 * kib}) {
      must(
          session.send_and_wait(inbox, source.bytes().subspan(offset, 100 * kib), after(patience)));
      EXPECT_TRUE(same(server->received.back(), Bytes(contents).subspan(offset, 100 * kib)));
    }
    first = round == 1 ? stand_in()->count("nic_map") - before : first;
  }
  // Once for each allocation and rail, though all had one address; and the stale ones have gone.
  const std::size_t rails = must(client->node.status()).rails.size();
  EXPECT_THAT(first, testing::AllOf(testing::Ge(1), testing::Le(rails)));
  EXPECT_THAT(stand_in()->count("nic_map") - before,
              testing::AllOf(testing::Ge(3), testing::Le(3 * rails)));
  EXPECT_LE(stand_in()->count("nic_mappings"), rails);
  EXPECT_EQ(gpu_of(*client).staged_bytes, 0);
}

TEST_P(GpuMessages, AReplyThatCannotBeCopiedFailsAtBothEnds) {
  APPLIES_IF(stand_in());
  start_and_connect({{"gpu-memory", "staged"}});
  const Allocation source(Kind::plain, pattern(3 * mib, 1));
  for (const std::size_t size : {1UL, 3 * mib}) {
    Ending replied;
    server->worker.on_call(echo, [&](const Message&, Responder responder) {
      stand_in()->fail("cuMemcpyAsync", size / mib, 1, CUDA_ERROR_UNKNOWN);
      if (const auto sent = responder.reply(source.bytes().first(size), {replied.callback()});
          !sent) {
        replied.status = sent.error();
      }
    });
    EXPECT_THAT(session.call_and_wait(echo, {}, after(patience)), FailsWith(Errc::mapping_failed));
    EXPECT_THAT(wait(replied), FailsWith(Errc::mapping_failed, "CUDA_ERROR_UNKNOWN"));
  }
  EXPECT_THAT(session.send_and_wait(inbox, source.bytes(), after(patience)), Succeeds());
}

}  // namespace
}  // namespace railyard::test
