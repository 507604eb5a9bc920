// railyardd's services, given requests that the programs would never make.

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <railyard/railyard.hpp>

#include "files/server.hpp"
#include "perf/protocol.hpp"
#include "perf/server.hpp"
#include "support/expect.hpp"

namespace railyard {
namespace {

namespace fs = std::filesystem;
using files::Extent;
using test::FailsWith;
using test::must;
using test::Succeeds;

Deadline soon() { return after(std::chrono::minutes(1)); }
auto refused(const char* text) { return FailsWith(Errc::application, text); }

Node start_node() {
  Config config;
  must(config.set("no-auth", "true"));
  must(config.set("net", "tcp0(lo)"));
  return must(Node::start(config));
}

fs::path make_directory() {
  std::string path = fs::temp_directory_path() / "railyard-XXXXXX";
  return must(::mkdtemp(path.data()) != nullptr ? Result<fs::path>(path) : system_error("mkdtemp"));
}

class Services : public testing::Test {
 protected:
  Services() {
    std::ofstream(directory / "old") << "0123456789";
    must(exports.add("dir=" + directory.string() + ",rw"));
    must(server.launch([this](const Worker& launched) {
      perf_server.install(launched);
      file_server.install(launched);
    }));
  }
  void TearDown() override {
    (void)client.shutdown(Clock::now());
    (void)server.shutdown(Clock::now());
    fs::remove_all(directory);
  }

  Result<Payload> call(HandlerId handler, Bytes request) {
    return session.call_and_wait(handler, request, soon());
  }
  files::Handle open(const files::Open& request) {
    return must(files::decode_opened(must(call(files::handler::open, encode(request))).bytes()))
        .handle;
  }
  Result<Payload> write(const Extent& extent, std::string_view data) {
    return call(files::handler::write, Encoder().put(extent).append(as_bytes(data)).bytes());
  }
  Result<Payload> prepare(const perf::Plan& plan) {
    return call(perf::handler::prepare, encode(perf::Setup{plan, {}, {}}));
  }
  perf::Faults faults_after(std::uint64_t issued) {
    return must(perf::decode_account(must(call(perf::handler::account, bytes_of(issued))).bytes()))
        .faults;
  }

  fs::path directory = make_directory();
  files::Exports exports;
  Node server = start_node();
  perf::Server perf_server{server};
  files::Server file_server{exports};
  Node client = start_node();
  Worker worker = must(client.attach(Pinning::leave));
  Session session = must(worker.connect(server.address()));
};

TEST_F(Services, RefuseEveryRequestThatIsCutShort) {
  const files::Handle handle = open({false, "dir", "old"});
  const std::vector<std::pair<HandlerId, Buffer>> requests = {
      {files::handler::open, encode(files::Open{false, "dir", "old"})},
      {files::handler::read, Encoder().put(Extent{handle, 4, 0}).take()},
      {files::handler::finish, Encoder().put(handle).take()},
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
  EXPECT_THAT(call(files::handler::open, bytes_of(flags)), refused("upgrade"));
  EXPECT_THAT(call(perf::handler::prepare, bytes_of(flags)), refused("upgrade"));
}

TEST_F(Services, RefuseOddNames) {
  const auto try_open = [&](const files::Open& request) {
    return call(files::handler::open, encode(request));
  };
  EXPECT_THAT(try_open({false, "dir", std::string("old\0er", 6)}), refused("malformed"));
  EXPECT_THAT(try_open({true, "dir", "", "../new"}), refused("malformed"));
  EXPECT_THAT(try_open({true, "dir", "", ""}), refused("malformed"));
  EXPECT_THAT(try_open({true, "dir", "", ".."}), refused("leads out"));
  EXPECT_THAT(try_open({true, "dir", "", "."}), refused("directory"));
}

TEST_F(Services, KeepReadsWithinTheFile) {
  const files::Handle handle = open({false, "dir", "old"});
  const auto read = [&](const Extent& extent) {
    return call(files::handler::read, bytes_of(extent));
  };
  EXPECT_EQ(must(read({handle, 3, 7})).text(), "789");
  EXPECT_THAT(read({handle, 4, 7}), refused("outside"));
  EXPECT_THAT(read({handle, 2, UINT64_MAX}), refused("outside"));
  EXPECT_THAT(read({handle, UINT32_MAX, 0}), refused("malformed"));
  EXPECT_THAT(read({handle + 1, 1, 0}), refused("malformed"));
  EXPECT_THAT(write({handle, 1, 0}, "x"), refused("not open for writing"));
}

TEST_F(Services, KeepTheOldFileUnlessTheNewOneIsWhole) {
  const files::Handle handle = open({true, "dir", "old", "", {4, 0644}});
  EXPECT_THAT(write({handle, 2, 0}, "ab"), Succeeds());
  EXPECT_THAT(write({handle, 1, 3}, "d"), refused("where 2 was due"));
  EXPECT_THAT(write({handle, 3, 2}, "cde"), refused("outside"));
  EXPECT_THAT(write({handle, 2, 2}, "c"), refused("malformed"));
  EXPECT_THAT(call(files::handler::finish, bytes_of(handle)), refused("only 2 of the 4"));
  EXPECT_EQ(fs::file_size(directory / "old"), 10);
}

TEST_F(Services, DropSetUserId) {
  const files::Handle handle = open({true, "dir", "new", "", {0, 06755}});
  must(call(files::handler::finish, bytes_of(handle)));
  EXPECT_EQ(static_cast<int>(fs::status(directory / "new").permissions()), 0755);
}

TEST_F(Services, LimitOpenFiles) {
  for (std::size_t count = 0; count < files::max_open_files; ++count) {
    open({false, "dir", "old"});
  }
  EXPECT_THAT(call(files::handler::open, encode(files::Open{false, "dir", "old"})),
              refused("files are open"));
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

}  // namespace
}  // namespace railyard
