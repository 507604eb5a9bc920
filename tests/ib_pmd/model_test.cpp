// The ib driver on the mlx5 model: conformance, ports, and paths.

#include <set>

#include <nlohmann/json.hpp>

#include "ib_pmd/modelled.hpp"
#include "lcore/eal.hpp"
#include "path_cache/path_records.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

class Model : public testing::Environment {
  void SetUp() override {
    ASSERT_EQ(verbs::list_devices(IBV_TRANSPORT_IB).size(), 4U) << "run this under on-model";
    must(start_eal());
  }
};
const testing::Environment* const model = testing::AddGlobalTestEnvironment(new Model);

INSTANTIATE_TEST_SUITE_P(Mlx5, Conformance, every_way());
INSTANTIATE_TEST_SUITE_P(NoIp, Conformance, testing::Values(mlx5("qp=xrc", "path=verbs")));

ib::Metadata metadata_of(const Host& host) {
  return ib::Metadata::decode(host.rail->describe().metadata).value();
}

/// Has the four paths that LMC 2 gives, and hands them out in turn.
class FourPaths final : public path_cache::PathRecords {
 public:
  explicit FourPaths(const Rig& rig)
      : from_(metadata_of(rig.connector)), to_(metadata_of(rig.acceptor)) {}

  Result<PathRecord> find(const Gid& source, const Gid& destination, std::uint16_t pkey) override {
    if (source != from_.gid || destination != to_.gid) {
      return Error(Errc::unreachable);
    }
    const auto turn = static_cast<std::uint16_t>(turns_++ % 4);
    return PathRecord{.sgid = source,
                      .dgid = destination,
                      .slid = static_cast<std::uint16_t>(from_.lid + turn),
                      .dlid = static_cast<std::uint16_t>(to_.lid + turn + misdirection),
                      .pkey = pkey,
                      .mtu = 2048,
                      .sl = 3,
                      .lifetime = 12};
  }
  void report_failure(const PathRecord& path) override { blamed.push_back(path.dlid); }
  void on_port_event(std::string /*port*/) override {}

  std::uint16_t misdirection = 0;
  std::vector<std::uint16_t> blamed;

 private:
  ib::Metadata from_;
  ib::Metadata to_;
  unsigned turns_ = 0;
};

void expect_paths_used_and_spread(std::size_t queue_pairs_per_lane) {
  Rig rig(mlx5("qp=rc"));
  const auto paths = std::make_shared<FourPaths>(rig);
  rig.connector.context.state<ib::Hooks>().path_records = paths.get();
  const std::uint64_t resolved = counter("mlx5_0", "routes_resolved");
  constexpr std::size_t lanes = 8;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    expect_working(rig, rig.link());
  }
  EXPECT_EQ(counter("mlx5_0", "routes_resolved"), resolved);
  const auto seen = nlohmann::json::parse(control("--stats")).at("mlx5_0").at("paths");
  std::multiset<unsigned> offsets;
  for (std::size_t index = seen.size() - lanes * queue_pairs_per_lane; index < seen.size();
       index += queue_pairs_per_lane) {
    offsets.insert(seen.at(index).at("dlid").get<unsigned>() - metadata_of(rig.acceptor).lid);
    EXPECT_EQ(seen.at(index).at("sl"), 3);
  }
  EXPECT_THAT(offsets, testing::ElementsAre(0, 0, 1, 1, 2, 2, 3, 3));
}

TEST(Mlx5Paths, CachedRecordsAreUsedAndSpread) { expect_paths_used_and_spread(1); }
TEST(NoIp, CachedRecordsAreUsedAndSpread) { expect_paths_used_and_spread(2); }  // with a scout

TEST(Mlx5Paths, ARecordThatLeadsNowhereIsBlamed) {
  Rig rig(mlx5("qp=rc;timeout=14"));
  const auto paths = std::make_shared<FourPaths>(rig);
  paths->misdirection = 0x4000;
  rig.connector.context.state<ib::Hooks>().path_records = paths.get();
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable));
  // rdma_cm has tried the first record, and a scout the next.
  const unsigned first = metadata_of(rig.acceptor).lid + 0x4000U;
  EXPECT_THAT(paths->blamed, testing::ElementsAre(first, first + 1));
}

TEST(NoIp, APortIsNamedByItsGidAndUsesNoConnectionManager) {
  Rig rig(mlx5("qp=auto"));
  const pmd::RailInfo info = rig.acceptor.rail->describe();
  EXPECT_EQ(info.nid.to_string(), metadata_of(rig.acceptor).gid.to_string() + "@o2ib");
  EXPECT_THAT(info.nid.address, testing::StartsWith("fe80::"));
  expect_working(rig, rig.link());
  EXPECT_EQ(counter("mlx5_1", "cm_ids") + counter("mlx5_0", "cm_requests"), 0U);
}

TEST(NoIp, APartitionThatThePortLacksIsNamed) {
  Rig rig(mlx5("pkey=0x123", "qp=rc"));
  EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "not in partition 0x123"));
}

class Ports : public Conformance {};
INSTANTIATE_TEST_SUITE_P(Mlx5, Ports, every_way());

TEST_P(Ports, ASilentCutFailsEveryLane) {
  const std::array links{rig.link(), rig.link()};
  const Cut cut("mlx5_1");
  for (const Link& link : links) {
    rig.send(link.near, "lost");
  }
  for (const Link& link : links) {
    EXPECT_THAT(await_close(rig, link.near).message(), HasSubstr("stopped answering on mlx5_0"));
  }
}

TEST_P(Ports, OneThatGoesDownFailsItsLanesAndComesBack) {
  const Link link = rig.link();
  control("--port-down mlx5_1");
  const Error reason = await_close(rig, link.far);
  control("--port-up mlx5_1");
  EXPECT_THAT(reason.message(), HasSubstr("mlx5_1:1 is down"));
  rig.until("the rail to come up", [&] { return rig.acceptor.rail->describe().up; });
  if (!link.near.closed) {
    std::ignore = link.near.try_send("are you there?");
  }
  await_close(rig, link.near);
  expect_working(rig, rig.link());
}

// On a device with no XRC, no thread domains and four queue pairs.

TEST(PlainDevice, FallsBackToVerbsAndSaysSo) {
  testing::internal::CaptureStderr();
  Rig rig(mlx5("path=direct", "qp=auto"));
  const Link link = rig.link();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("mlx5_1 falls back to verbs"));
  EXPECT_FALSE(pair_of(link.near).sends().direct());
  expect_working(rig, link);
}

TEST(PlainDevice, RefusesToBeToldToUseXrc) {
  Rig rig(mlx5("path=verbs"));
  EXPECT_THAT(ib::open_rails(must(parse_net_spec("o2ib(;qp=xrc)")).at(0), rig.connector.context),
              FailsWith(Errc::bad_config, "has no XRC"));
}

TEST(PlainDevice, SaysWhenItHasNoMoreQueuePairs) {
  Rig rig(mlx5("path=verbs"));
  const std::array links{rig.link(), rig.link(), rig.link(), rig.link()};
  EXPECT_THAT(rig.connect(), FailsWith(Errc::no_memory, "use qp=xrc"));
  expect_working(rig, links.back());
}

TEST(PlainDevice, AnAcceptorWithNoMoreQueuePairsTellsItsNodeAndStaysUp) {
  const Driver driver = mlx5("path=verbs");
  Rig rig(driver);
  const std::array links{rig.link(), rig.link(), rig.link(), rig.link()};
  Host third(*rig.loop, driver, "o2ib0(mlx5_2;path=verbs)");
  std::vector<Errc> failures;
  rig.acceptor.context.admit = [&](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return pmd::Admission{rig.acceptor.port, {}, {}, {}, [&](const Error& failure) {
                            failures.push_back(failure.code());
                            return Error(Errc::try_again, "room is being made");
                          }};
  };
  third.context.state<ib::Hooks>().send_note =
      std::move(rig.connector.context.state<ib::Hooks>().send_note);
  rig.acceptor.context.state<ib::Hooks>().send_note = [&](std::uint64_t peer, Bytes note) {
    ib::on_note(*third.rail, peer, note);
  };
  pmd::RailInfo peer = rig.acceptor.rail->describe();
  for (const char* const carrier : {"rdma_cm", "notes"}) {
    std::optional<Result<pmd::Connection>> result;
    const auto attempt = third.rail->connect(third.port, peer, {}, {},
                                             [&](auto made) { result.emplace(std::move(made)); });
    rig.until("the answer", [&] { return result.has_value(); });
    EXPECT_THAT(*result, FailsWith(Errc::try_again, "room is being made")) << carrier;
    ib::Metadata without_cm = metadata_of(rig.acceptor);
    without_cm.port = 0;
    peer.metadata = without_cm.encode();
  }
  EXPECT_THAT(failures, testing::ElementsAre(Errc::no_memory, Errc::no_memory));
  EXPECT_TRUE(rig.acceptor.rail->describe().up);
  expect_working(rig, links.back());
}

}  // namespace
}  // namespace railyard::test
