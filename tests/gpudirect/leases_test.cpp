// Leases and atomics on GPU memory.

#include <algorithm>

#include "gpudirect/application.hpp"
#include "memory/key.hpp"

namespace railyard::test {
namespace {

class GpuLeases : public GpuPair {};
INSTANTIATE_TEST_SUITE_P(On, GpuLeases, testing::ValuesIn(all_nets()), name_of);

TEST_P(GpuLeases, ReachExactlyTheirPages) {
  constexpr std::size_t page = 5000;
  constexpr std::size_t per_layer = 200;
  start_and_connect();
  std::array contents = {pattern(per_layer * page, 1), pattern(per_layer * page, 2)};
  const std::array<Allocation, 2> far = {Allocation(Kind::plain, contents[0]),
                                         Allocation(Kind::plain, contents[1])};
  const std::array layers = {must(server->node.register_memory(far[0].bytes())),
                             must(server->node.register_memory(far[1].bytes()))};
  const PageList pages = must(PageList::create(std::array{
      PageRun{layers.data(), 0, page, per_layer}, PageRun{&layers[1], 0, page, per_layer}}));
  std::vector<PageIndex> lent(300);
  for (PageIndex step = 0; step < lent.size(); ++step) {
    lent[step] = static_cast<PageIndex>(step * 37 % (2 * per_layer));
  }
  const Lease lease = must(pages.lease(lent, Rights::read_write));
  const Key key = lease.key();

  for (const Kind kind : {Kind::plain, Kind::host}) {
    SCOPED_TRACE(kind_name(kind));
    const Data sent = pattern(key.size(), 3 + static_cast<unsigned>(kind));
    const Allocation near(kind, sent);
    const Region local = must(client->node.register_memory(near.bytes()));
    const Range all{&local, 0, &key, 0, key.size()};
    const std::uint64_t staged = gpu_of(*server).staged_bytes;
    must(session.put_and_wait(all, after(patience)));
    if (has_gpudirect()) {
      EXPECT_EQ(gpu_of(*server).staged_bytes, staged);
    }
    for (std::size_t place = 0; place < lent.size(); ++place) {
      std::copy_n(&sent[place * page], page,
                  &contents.at(lent[place] / per_layer)[lent[place] % per_layer * page]);
    }
    EXPECT_TRUE(far[0].read() == contents[0] && far[1].read() == contents[1]);

    near.write(Data(key.size()));
    must(session.get_and_wait(all, after(patience)));
    EXPECT_TRUE(near.read() == sent);
    EXPECT_TRUE(!has_gpudirect() || gpu_of(*server).staged_bytes == staged);
  }
  must(lease.revoke_and_wait());
}

TEST_P(GpuLeases, NeitherMixMemoriesNorTakeAtomics) {
  start_and_connect();
  const Region device = must(server->node.allocate_on("cuda:0", 64));
  const Region host = must(server->node.allocate(64));
  const PageList pages =
      must(PageList::create(std::array{PageRun{&device, 0, 64}, PageRun{&host, 0, 64}}));
  EXPECT_THAT(pages.lease(std::array<PageIndex, 2>{0, 1}, Rights::read),
              FailsWith(Errc::invalid_argument, "one device"));

  // The owner refuses too, whatever the key says of its memory.
  KeyFields disguised = fields_of(device.key());
  disguised.device = {};
  for (const Key& key : {device.key(), must(Key::decode(bytes_of(disguised)))}) {
    EXPECT_THAT(session.atomic_and_wait({AtomicOp::add, &key, 0, 1}, after(patience)),
                FailsWith(Errc::mapping_failed, "only on host memory"));
  }
}

}  // namespace
}  // namespace railyard::test
