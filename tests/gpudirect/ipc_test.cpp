// GPU to GPU between two processes of one host.

#include "gpudirect/application.hpp"
#include "node/server_process.hpp"

namespace railyard::test {
namespace {

class Ipc : public testing::Test {
 protected:
  static constexpr std::size_t size = mib;

  /// By default nothing may be staged, not even on a machine that is slow to open a handle.
  explicit Ipc(const std::string& mode = "direct")
      : peer({"--net=shm", "--gpu-memory=" + mode}),
        end(Overrides{{"net", "shm"}, {"gpu-memory", mode}}) {}

  /// The last test's handles are closed after it has ended.
  void SetUp() override {
    until([] { return !stand_in() || stand_in()->count("ipc_mappings") == 0; });
  }
  void TearDown() override {
    if (stand_in()) {
      stand_in()->heal();
      EXPECT_EQ(stand_in()->count("misuse"), 0);
    }
  }
  void until(const std::function<bool()>& condition) { poll_until({&end}, condition); }

  /// The peer frees its last GPU region, and makes another.
  Key new_region() {
    return must(
        Key::decode(must(session.call_and_wait(4, as_bytes("cuda:0"), after(patience))).bytes()));
  }
  Data peers_contents() {
    const Payload reply = must(session.call_and_wait(5, {}, after(patience)));
    return {reply.bytes().begin(), reply.bytes().end()};
  }
  [[nodiscard]] NodeStatus::Gpu gpu() const { return must(end.node.status()).gpus.at(0); }

  ServerProcess peer;
  End end;
  Session session = must(end.worker.connect(peer.address()));
};

class IpcOrStaging : public Ipc {
 protected:
  IpcOrStaging() : Ipc("auto") {}
};

// With gpu-memory=direct, what would be staged fails instead.
TEST_F(Ipc, ALeaseTakesPutsDirectlyButGivesOutNoHandle) {
  const Data contents = pattern(size / 2, 1);
  const Allocation near(Kind::plain, contents);
  const Region local = must(end.node.register_memory(near.bytes()));
  new_region();
  const Key key = must(Key::decode(must(session.call_and_wait(8, {}, after(patience))).bytes()));
  const Range all{&local, 0, &key, 0, key.size()};
  must(session.put_and_wait(all, after(patience)));
  const Data there = peers_contents();
  EXPECT_TRUE(same(Bytes(there).subspan(size / 4, size / 4), Bytes(contents).first(size / 4)));
  EXPECT_TRUE(same(Bytes(there).first(size / 4), Bytes(contents).last(size / 4)));
  EXPECT_THAT(session.get_and_wait(all, after(patience)),
              FailsWith(Errc::mapping_failed, "staged"));
  EXPECT_EQ(gpu().ipc_bytes, 0);
}

TEST_F(Ipc, PutsAndGetsNeverPassThroughTheHostAndOpenEachHandleOnce) {
  const std::uint64_t opens = stand_in() ? stand_in()->count("cuIpcOpenMemHandle") : 0;
  const Allocation near(Kind::plain, size + 100);
  const Region local = must(end.node.register_memory(near.bytes().subspan(100)));
  const Key key = new_region();
  std::vector<Range> pages;
  for (std::size_t offset = 0; offset < size; offset += 4 * kib) {
    pages.push_back({&local, offset, &key, size - offset - 4 * kib, 4 * kib});
  }
  for (std::uint64_t round = 0; round < 3; ++round) {
    const Data contents = pattern(size, round);
    near.write(contents, 100);
    must(session.put_and_wait({&local, 0, &key, 0, size}, after(patience)));
    EXPECT_TRUE(peers_contents() == contents);
    must(session.put_and_wait(pages, after(patience)));
    EXPECT_TRUE(same(Bytes(peers_contents()).first(4 * kib), Bytes(contents).last(4 * kib)));
    near.write(Data(size), 100);
    must(session.get_and_wait(pages, after(patience)));
    EXPECT_TRUE(same(Bytes(near.read()).subspan(100), contents));
  }
  EXPECT_EQ(gpu().staged_bytes, 0);
  EXPECT_EQ(gpu().ipc_bytes, 3 * size);
  EXPECT_EQ(gpu().rails.at(0).mapping, "ipc");
  if (stand_in()) {
    EXPECT_EQ(stand_in()->count("cuIpcOpenMemHandle") - opens, 1);
  }
}

TEST_F(IpcOrStaging, MemoryThatIsFreedAndAllocatedAgainIsNeverServedStale) {
  std::optional<Key> old;
  for (std::uint64_t round = 0; round < 4; ++round) {
    const Key key = new_region();
    const Data contents = pattern(size, round);
    const Allocation near(Kind::plain, contents);
    const Region local = must(end.node.register_memory(near.bytes()));
    must(session.put_and_wait({&local, 0, &key, 0, size}, after(patience)));
    EXPECT_TRUE(peers_contents() == contents);
    if (old) {
      EXPECT_THAT(session.get_and_wait({&local, 0, &*old, 0, size}, after(patience)),
                  FailsWith(Errc::bad_key));
      EXPECT_THAT(session.put_and_wait({&local, 0, &*old, 0, size}, after(patience)),
                  FailsWith(Errc::bad_key));
    }
    near.write(Data(size));
    must(session.get_and_wait({&local, 0, &key, 0, size}, after(patience)));
    EXPECT_TRUE(near.read() == contents);
    until([] { return !stand_in() || stand_in()->count("ipc_mappings") == 1; });
    old = key;
  }
}

TEST_F(IpcOrStaging, AGetFailsIfItsKeyIsRevokedWhileTheCopyIsUnderWay) {
  APPLIES_IF(stand_in());
  const Allocation near(Kind::plain, pattern(size, 1));
  const Region local = must(end.node.register_memory(near.bytes()));
  new_region();
  const Key key = must(Key::decode(must(session.call_and_wait(6, {}, after(patience))).bytes()));
  until([&] {
    must(session.get_and_wait({&local, 0, &key, 0, size}, after(patience)));
    return gpu().ipc_bytes == size;
  });
  Ending ending;
  stand_in()->hold(true);
  must(session.get({&local, 0, &key, 0, size}, {ending.callback()}));
  until([&] { return gpu().ipc_bytes == 2 * size; });
  must(session.call_and_wait(7, key.encoded(), after(patience)));
  stand_in()->hold(false);
  poll_until({&end}, [&] { return ending.status.has_value(); });
  EXPECT_THAT(*ending.status, FailsWith(Errc::bad_key));
  EXPECT_TRUE(near.read() == Data(size)) << "what it read after the revocation must be wiped";
}

TEST_F(Ipc, APutThatHasEndedIsNotReadAndItsNeighbourIsSharedAgain) {
  const Data contents = pattern(size, 1);
  const Allocation near(Kind::plain, contents);
  const Region local = must(end.node.register_memory(near.bytes()));
  const Key key = new_region();
  Data expected = peers_contents();
  std::array<Ending, 2> endings;
  peer.stop();
  const OperationId id = must(session.put({&local, 0, &key, 0, kib}, {endings[0].callback()}));
  must(session.put({&local, kib, &key, kib, kib}, {endings[1].callback()}));
  session.cancel(id);
  poll_until({&end}, [&] { return endings[0].status.has_value(); });
  peer.resume();
  must(session.flush_and_wait(after(patience)));
  EXPECT_THAT(*endings[1].status, Succeeds());
  std::copy_n(contents.begin() + kib, kib, expected.begin() + kib);
  EXPECT_TRUE(peers_contents() == expected);
  EXPECT_EQ(gpu().staged_bytes, 0);
}

TEST_F(IpcOrStaging, MemoryThatCannotBeSharedIsStaged) {
  const Warnings warnings;
  const Data contents = pattern(size, 1);
  const Allocation near(Kind::vmm, contents);
  const Region local = must(end.node.register_memory(near.bytes()));
  const Key key = new_region();
  must(session.put_and_wait({&local, 0, &key, 0, size}, after(patience)));
  EXPECT_TRUE(peers_contents() == contents);
  EXPECT_EQ(gpu().staged_bytes, size);
  until([&] { return warnings.have("only memory from cudaMalloc"); });
}

TEST_F(Ipc, TheWorkerServesWhileOpeningAndClosingWaitForAKernel) {
  APPLIES_IF(stand_in());
  const auto expect_service = [&] {
    until([] { return stand_in()->count("calls_behind_kernels") == 1; });
    peers_contents();
  };
  const Allocation near(Kind::plain, pattern(size, 1));
  const Region local = must(end.node.register_memory(near.bytes()));
  const Key key = new_region();
  Ending ending;
  std::optional<HeldStream> kernel(std::in_place);
  must(session.get({&local, 0, &key, 0, size}, {ending.callback()}));
  expect_service();
  EXPECT_FALSE(ending.status);
  kernel->open();
  until([&] { return ending.status.has_value(); });
  EXPECT_THAT(*ending.status, Succeeds());
  EXPECT_TRUE(near.read() == peers_contents());

  kernel.emplace();
  new_region();
  expect_service();
  EXPECT_EQ(stand_in()->count("ipc_mappings"), 1);
  kernel->open();
  until([] { return stand_in()->count("ipc_mappings") == 0; });
}

TEST_F(IpcOrStaging, AKernelThatWaitsForTheBytesGetsThemStaged) {
  APPLIES_IF(stand_in());
  const Allocation near(Kind::plain, pattern(size, 1));
  const Region local = must(end.node.register_memory(near.bytes()));
  const Key key = new_region();
  const HeldStream kernel;
  must(session.get_and_wait({&local, 0, &key, 0, size}, after(patience)));
  EXPECT_TRUE(near.read() == peers_contents());
  EXPECT_EQ(gpu().staged_bytes, size);
}

TEST_F(IpcOrStaging, AHandleThatCannotBeOpenedIsStagedAndTheErrorLogged) {
  APPLIES_IF(stand_in());
  const Warnings warnings;
  const Allocation near(Kind::plain, size, unused_gpu());
  const Region local = must(end.node.register_memory(near.bytes()));
  const Key key = new_region();
  stand_in()->fail("cuIpcOpenMemHandle", 0, 1, CUDA_ERROR_MAP_FAILED);
  must(session.get_and_wait({&local, 0, &key, 0, size}, after(patience)));
  EXPECT_TRUE(near.read() == peers_contents());
  until([&] { return warnings.have("cannot open the peer's GPU memory: CUDA_ERROR_MAP_FAILED"); });
}

}  // namespace
}  // namespace railyard::test
