// railyardd's service for railyard-perf, given requests that the program would never make, and the
// programs' clients, given a node that is no railyardd.

#include <future>

#include <railyard/railyard.hpp>

#include "files/client.hpp"
#include "perf/client.hpp"
#include "perf/job.hpp"
#include "perf/pattern.hpp"
#include "perf/protocol.hpp"
#include "perf/server.hpp"
#include "support/expect.hpp"

namespace railyard {
namespace {

using test::FailsWith;
using test::must;
using test::Succeeds;

Deadline soon() { return after(std::chrono::minutes(1)); }
auto refused(const char* text) { return FailsWith(Errc::application, text); }

Config loopback_config() {
  Config config;
  must(config.set("no-auth", "true"));
  must(config.set("net", "tcp0(lo)"));
  return config;
}

Node start_node() { return must(Node::start(loopback_config())); }

class Services : public testing::Test {
 protected:
  Services() {
    must(server.launch([this](const Worker& launched) { perf_server.install(launched); }));
  }
  void TearDown() override {
    (void)client.shutdown(Clock::now());
    (void)server.shutdown(Clock::now());
  }

  Result<Payload> call(HandlerId handler, Bytes request) {
    return session.call_and_wait(handler, request, soon());
  }
  Result<Payload> prepare(const perf::Plan& plan) {
    return call(perf::handler::prepare, encode(perf::Setup{plan, {}, {}}));
  }
  perf::Faults faults_after(std::uint64_t issued) {
    return must(perf::decode_account(must(call(perf::handler::account, bytes_of(issued))).bytes()))
        .faults;
  }

  Node server = start_node();
  perf::Server perf_server{server};
  Node client = start_node();
  Worker worker = must(client.attach(Pinning::leave));
  Session session = must(worker.connect(server.address()));
};

TEST_F(Services, RefuseEveryRequestThatIsCutShort) {
  const std::vector<std::pair<HandlerId, Buffer>> requests = {
      {perf::handler::prepare, encode(perf::Setup{{.bidirectional = true}, {}, {}})},
      {perf::handler::run, encode(perf::Limit{.messages = 0})},
      {perf::handler::account, Encoder().put(std::uint64_t{0}).take()}};
  for (auto [handler, request] : requests) {
    for (std::size_t size = 0; size < request.size(); ++size) {
      ASSERT_THAT(call(handler, Bytes(request).first(size)), refused("malformed")) << handler;
    }
    request.resize(request.size() + 5);  // the fields of a later release
    EXPECT_THAT(call(handler, request), Succeeds()) << handler;
  }
}

TEST_F(Services, RefuseAnUnknownKindOfMemoryAndAGpuWithNoNumber) {
  const auto setup = [](perf::MemoryKind kind) { return encode(perf::Setup{{}, {kind}, {}}); };
  EXPECT_THAT(call(perf::handler::prepare, setup(perf::MemoryKind{3})), refused("upgrade"));
  Buffer request = setup(perf::MemoryKind::cuda);
  request.pop_back();
  EXPECT_THAT(call(perf::handler::prepare, request), refused("malformed"));
}

TEST_F(Services, RefuseFlagsOfALaterRelease) {
  const std::uint32_t flags = 0x100;
  EXPECT_THAT(call(perf::handler::prepare, bytes_of(flags)), refused("upgrade"));
}

TEST_F(Services, RefusePlansBeyondTheLimits) {
  EXPECT_THAT(prepare({.size = UINT64_MAX}), refused("at most 1 GiB"));
  EXPECT_THAT(prepare({.pages = 0}), refused("out of range"));
  EXPECT_THAT(prepare({.depth = 0}), refused("out of range"));
  EXPECT_THAT(prepare({.op = perf::Op::put, .verify = true, .size = gib, .depth = 64}),
              refused("set aside"));
  EXPECT_THAT(call(perf::handler::run, encode(perf::Limit())), refused("no plan"));
  EXPECT_THAT(prepare({}), Succeeds());
  EXPECT_THAT(prepare({}), refused("already"));
  EXPECT_THAT(call(perf::handler::run, encode(perf::Limit())), refused("no run"));
}

TEST_F(Services, ReportWrongMessages) {
  must(prepare({.test = perf::Test::rate, .verify = true, .size = 64}));
  Buffer payload(64);
  for (const std::uint64_t number : {2U, 1U, 1U, 3U}) {
    perf::fill_page(payload, number, 0);
    payload.back() ^= std::byte(number == 3);
    must(session.send_and_wait(perf::handler::data, payload, soon()));
  }
  EXPECT_EQ(faults_after(4), (perf::Faults{1, 1, 1, 1}));
}

TEST_F(Services, ReportAPutThatDidNotLand) {
  must(prepare({.op = perf::Op::put, .verify = true, .size = 64}));
  must(session.send_and_wait(perf::handler::moved, bytes_of(std::uint64_t{1}), soon()));
  EXPECT_EQ(faults_after(1), perf::Faults{.corrupt = 1});
}

TEST_F(Services, ReportWhatStripingCouldGetWrong) {
  constexpr std::size_t page = 256;
  constexpr std::size_t half = page / 2;
  const perf::Plan plan{
      .test = perf::Test::pages, .op = perf::Op::put, .verify = true, .size = page, .pages = 2};
  const Key key = must(perf::decode_key(must(prepare(plan)).bytes()));
  const Region source = must(client.allocate(page));
  // Each put is four slices. Slice `n` is half of page `n / 2`.
  const auto land = [&](std::uint64_t number, std::size_t slice, std::size_t place) {
    perf::fill_page(source.bytes().first(page), number, slice / 2);
    const std::size_t offset = plan.remote_offset(0, place / 2) + place % 2 * half;
    must(session.put_and_wait({&source, slice % 2 * half, &key, offset, half}, soon()));
  };
  const auto land_all = [&](std::uint64_t number, std::size_t slices = 4) {
    for (std::size_t slice = 0; slice < slices; ++slice) {
      land(number, slice, slice);
    }
  };
  const auto notify = [&](std::uint64_t number) {
    must(session.send_and_wait(perf::handler::moved, bytes_of(number), soon()));
    return faults_after(number);
  };
  land_all(1);
  EXPECT_EQ(notify(1), perf::Faults());
  land_all(2, 3);
  EXPECT_EQ(notify(2), perf::Faults{.corrupt = 1}) << "a slice is lost, or comes too late";
  land_all(3);
  land(2, 3, 3);
  EXPECT_EQ(notify(3), perf::Faults{.corrupt = 2}) << "a slice of an earlier put lands late";
  land_all(4);
  land(4, 0, 1);
  EXPECT_EQ(notify(4), perf::Faults{.corrupt = 3}) << "a slice lands at another offset";
  land_all(5);
  land(5, 0, 2);
  EXPECT_EQ(notify(5), perf::Faults{.corrupt = 4}) << "a slice lands in another page";
  land_all(7);
  EXPECT_EQ(notify(7), (perf::Faults{.lost = 1, .corrupt = 4}));
  EXPECT_EQ(notify(7), (perf::Faults{.lost = 1, .duplicated = 1, .corrupt = 4}));
}

/// An application whose handlers have the numbers of the services.
class ForeignService : public Services {
 protected:
  ForeignService() {
    must(application.launch([this](const Worker& launched) {
      for (HandlerId id = 0; id < 2 * apps::file_handlers; ++id) {
        launched.on_message(id, [this](const Message&) { ++handled; });
        launched.on_call(id, [this](const Message&, Responder) { ++handled; });
      }
    }));
    request.peer = application.address();
  }
  void TearDown() override {
    Services::TearDown();
    EXPECT_EQ(handled, 0);
  }

  std::atomic<int> handled = 0;
  Node application = start_node();
  perf::Request request{};
};

TEST_F(ForeignService, IsNotMeasured) {
  const std::atomic<bool> interrupted = false;
  const auto measure = [&] { return perf::measure(client, worker, request, interrupted); };
  EXPECT_THAT(measure(), FailsWith(Errc::unknown_handler, "is no railyardd"));
  for (const bool replies : {true, false}) {
    application.worker(0).on_call(apps::echo_handler, [=](const Message&, Responder responder) {
      must(replies ? responder.reply(as_bytes("something else")) : OperationId::none);
    });
    EXPECT_THAT(measure(), FailsWith(Errc::unknown_handler, "is no railyardd"));
  }
}

TEST_F(ForeignService, IsNotMeasuredByADaemon) {
  EXPECT_THAT(call(perf::handler::measure, encode(request)), refused("is no railyardd"));
}

TEST_F(ForeignService, IsNoHostOfAPattern) {
  const std::vector<std::string> hosts = {server.address(), application.address()};
  EXPECT_THAT(measure_pattern(worker, perf::Pattern::all_to_all, hosts, {&request, 1}, {{}, true}),
              FailsWith(Errc::application, "is no railyardd"));
}

TEST_F(ForeignService, IsNoRendezvous) {
  const perf::Job job{1, 2, must(Endpoint::parse(application.address(), 0))};
  // On a thread of its own, since a rank pins itself.
  auto rank = std::async(std::launch::async, [&] { return run_job(job, loopback_config(), {}); });
  EXPECT_THAT(rank.get(), FailsWith(Errc::unknown_handler, "is not rank 0"));
}

TEST_F(ForeignService, IsNoEndOfACopy) {
  const files::Job job{{false, false, "export"},
                       {true, false, "", "unwritten", "name"},
                       [](const files::Progress&) { return Status(); }};
  EXPECT_THAT(files::copy(worker, must(worker.connect(application.address())), job),
              FailsWith(Errc::unknown_handler));
}

}  // namespace
}  // namespace railyard
