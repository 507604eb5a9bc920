// Messages from GPU memory register nothing in steady state, at either end.

#include <deque>

#include "gpudirect/application.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

class GpuRegistrations : public GpuPair {
 protected:
  static constexpr std::size_t size = 300 * kib;

  /// With one rail a side, no later message can be the first on its NIC.
  void start_on_one_rail(Overrides both = {}) {
    const auto with_first_rail = [&](const std::string& net) {
      both["net"] = net.substr(0, net.find(',')) + ")";
      return both;
    };
    const Overrides near = with_first_rail(GetParam().client);
    start(near, with_first_rail(GetParam().server));
    connect();
  }

  /// Both nodes are on one host of the model.
  static std::uint64_t model_total(const char* name) {
    std::uint64_t total = 0;
    for (const auto& device : nlohmann::json::parse(control("--stats"))) {
      total += device.at(name).get<std::uint64_t>();
    }
    return total;
  }
  static std::uint64_t registrations() {
    return model_total("host_registrations") + stand_in()->count("nic_map");
  }

  /// Sends so many pieces of the source at once, from `offset` on.
  void expect_arrival(const Allocation& source, std::size_t offset, std::size_t count) {
    const Data contents = pattern(count * size, ++seed);
    source.write(contents, offset);
    std::deque<Ending> endings;
    for (std::size_t index = 0; index < count; ++index) {
      must(session.send(inbox, source.bytes().subspan(offset + index * size, size),
                        {endings.emplace_back().callback()}));
    }
    for (const Ending& ending : endings) {
      must(wait(ending));
    }
    const std::vector<Data> received = std::exchange(server->received, {});
    ASSERT_EQ(received.size(), count);
    for (std::size_t index = 0; index < count; ++index) {
      EXPECT_TRUE(same(received[index], Bytes(contents).subspan(index * size, size)));
    }
  }

  /// Retains each message, as well as noting it.
  void retain_into(std::deque<Payload>& kept) {
    server->worker.on_message(inbox, [&](const Message& message) {
      server->received.emplace_back(message.payload().begin(), message.payload().end());
      kept.push_back(must(message.retain()));
    });
  }

  std::uint64_t seed = 0;
};
INSTANTIATE_TEST_SUITE_P(On, GpuRegistrations, testing::Values(all_nets().front()), name_of);

TEST_P(GpuRegistrations, NoneInSteadyStateThoughMessagesOverlapAndAreRetained) {
  APPLIES_IF(has_gpudirect());
  // More credits would grow the driver's own receive pool, which is a registration too.
  start_on_one_rail({{"credit-pool", "16"}});
  std::deque<Payload> kept;
  retain_into(kept);
  for (const Kind kind : {Kind::plain, Kind::vmm}) {
    SCOPED_TRACE(kind_name(kind));
    const Allocation source(kind, 2 * mib);
    const std::uint64_t at_first = registrations();
    for (int count = 0; count < 4; ++count) {
      expect_arrival(source, 0, 1);
    }
    const std::uint64_t warm = registrations();
    EXPECT_GT(warm, at_first);
    for (std::size_t round = 0; round < 4; ++round) {
      kept.clear();
      EXPECT_EQ(server->counters().receive_budget_bytes, 0);
      expect_arrival(source, round * 999, 4);
    }
    EXPECT_EQ(registrations(), warm);
    kept.clear();
  }
  EXPECT_EQ(gpu_of(*client).staged_bytes, 0);
}

TEST_P(GpuRegistrations, OfAChunkThatHasBeenReplacedAreNotUsed) {
  APPLIES_IF(has_gpudirect());
  start_on_one_rail();
  const Allocation source(Kind::vmm, size);
  for (int round = 0; round < 3; ++round) {
    expect_arrival(source, 0, 1);
    EXPECT_EQ(stand_in()->count("nic_mappings"), 1);
    source.replace_last_chunk();
  }
}

TEST_P(GpuRegistrations, ThatANicRefusesAreNotTriedForEachMessage) {
  APPLIES_IF(has_gpudirect());
  start_on_one_rail();
  const Allocation source(Kind::plain, size);
  stand_in()->fail("nic_map", 0, cuda_stand_in::forever, EFAULT);
  // The next attempt is due only after some seconds, so one of these must go without.
  bool spared = false;
  for (int round = 0; round < 8 && !spared; ++round) {
    const std::uint64_t before = registrations();
    expect_arrival(source, 0, 1);
    spared = registrations() == before;
  }
  EXPECT_TRUE(spared);
}

TEST_P(GpuRegistrations, OfReceiveBuffersAreBoundedAndEndWithTheirSession) {
  APPLIES_IF(has_gpudirect());
  start_on_one_rail({{"receive-budget", "512K"}});
  const Allocation source(Kind::plain, pattern(2 * mib, 1));
  const auto send = [&](std::size_t length) {
    must(session.send_and_wait(inbox, source.bytes().first(length), after(patience)));
  };
  send(mib);
  const std::uint64_t with_one = model_total("mrs");
  send(2 * mib);
  std::deque<Payload> kept;
  retain_into(kept);
  send(size);
  EXPECT_EQ(model_total("mrs"), with_one);

  session.close();
  until([&] { return model_total("mrs") < with_one; });
  EXPECT_TRUE(same(kept.at(0).bytes(), Bytes(source.read()).first(size)));
}

}  // namespace
}  // namespace railyard::test
