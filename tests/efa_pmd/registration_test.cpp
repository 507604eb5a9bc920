// Regions at the limits of modelled devices, which leave pages untouched. `on-model` gives four,
// and efa_3 holds only 16 MiB of pages.

#include <sys/mman.h>

#include "base/codec.hpp"
#include "base/immovable.hpp"
#include "node/rig.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

/// Address space that costs memory only where it is touched.
class Sparse : Immovable {
 public:
  explicit Sparse(std::size_t size)
      : bytes(static_cast<std::byte*>(::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
              size) {}
  ~Sparse() { ::munmap(bytes.data(), bytes.size()); }

  const MutableBytes bytes;
};

class Limits : public testing::Test {
 protected:
  void start(const std::string& server_devices) {
    server.emplace(Overrides{{"net", "efa0(" + server_devices + ")"}});
    client.emplace(Overrides{{"net", "efa0(efa_0;nid=large)"}});
    session = must(client->worker.connect(server->node.address()));
  }

  /// Puts a range, and gets it back. `target` is what the key stands for.
  void expect_round_trip(const Range& range, Bytes target) {
    const MutableBytes local = range.local->bytes().subspan(range.local_offset, range.size);
    const Data data = pattern(range.size, range.remote_offset);
    copy_bytes(local.data(), data);
    Ending put;
    must(session.put(range, {.on_done = put.callback()}));
    wait(put);
    EXPECT_TRUE(same(target.subspan(range.remote_offset, range.size), data));
    std::ranges::fill(local, std::byte{});
    Ending get;
    must(session.get(range, {.on_done = get.callback()}));
    wait(get);
    EXPECT_TRUE(same(local, data));
  }
  void wait(const Ending& ending) {
    poll_until({&*client, &*server}, [&] { return ending.status.has_value(); });
    must(*ending.status);
  }

  std::optional<End> server;
  std::optional<End> client;
  Session session;
};

TEST_F(Limits, ARegionOfMorePagesThanOneRegistrationTakesIsCopiedOneSided) {
  const auto piece = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)) << 19U;
  const Sparse near(3 * piece);
  const Sparse far(3 * piece);
  start("efa_1;nid=large");
  const Region local = must(client->node.register_memory(near.bytes));
  const Region remote = must(server->node.register_memory(far.bytes.subspan(1)));
  const Key whole = remote.key();
  const Key part = must(remote.issue_key(piece - 1000, piece + mib, Rights::read_write));
  const std::uint64_t before = counter("efa_0", "writes");

  // Each crosses from piece to piece, and at another point on each side.
  constexpr std::size_t size = mib;
  const Bytes partial = remote.bytes().subspan(piece - 1000);
  expect_round_trip({&local, piece - 7, &whole, 2 * piece - size / 2, size}, remote.bytes());
  expect_round_trip({&local, 2 * piece - size + 1, &part, 1, size}, partial);
  expect_round_trip({&local, 5, &part, piece, size}, partial);
  // The first two are split at both ends, and the last at one. None goes in frames.
  EXPECT_GE(counter("efa_0", "writes") - before, 3U + 3U + 2U);
  EXPECT_EQ(counter("efa_0", "7") + counter("efa_0", "5"), 0U);
}

TEST_F(Limits, ARegionThatOneDeviceRefusesIsServedAllTheSame) {
  const Sparse far(64 * mib);
  start("efa_2;nid=large,efa_3;nid=large");
  const Region local = must(client->node.allocate(4 * mib));
  const std::uint64_t before = counter("efa_2", "pages");
  const Region remote = must(server->node.register_memory(far.bytes));
  EXPECT_GT(counter("efa_2", "pages"), before);
  const Key key = remote.key();
  expect_round_trip({&local, 0, &key, 0, 4 * mib}, far.bytes);
  must(server->node.change_rails({.kind = RailChange::Kind::fail, .rails = "efa_2"}));
  expect_round_trip({&local, 0, &key, 9, 4 * mib}, far.bytes);
}

TEST_F(Limits, ADeviceThatIsOutOfPagesSaysWhatHelps) {
  const Sparse memory(2 * mib);
  start("efa_3;nid=large");
  std::vector<Region> regions;
  Result<Region> next = Region();
  while (next && regions.size() <= 8) {
    regions.push_back(std::move(*next));
    next = server->node.register_memory(memory.bytes);
  }
  EXPECT_THAT(next, FailsWith(Errc::no_memory, "use huge pages"));
}

}  // namespace
}  // namespace railyard::test
