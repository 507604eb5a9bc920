// Tagged messages from and to GPU memory.

#include "gpudirect/application.hpp"

namespace railyard::test {
namespace {

class GpuTags : public GpuPair {};
INSTANTIATE_TEST_SUITE_P(On, GpuTags, testing::ValuesIn(all_nets()), name_of);

TEST_P(GpuTags, LandWhereverEitherBufferLies) {
  start_and_connect();
  for (const auto& [from, to] : {std::pair(Kind::host, Kind::plain),
                                 {Kind::plain, Kind::host},
                                 {Kind::plain, Kind::plain}}) {
    for (const std::size_t size : {8UL, 8 * kib + 1, 100 * kib, mib + 3}) {
      SCOPED_TRACE(fmt::format("{} to {}, {} bytes", kind_name(from), kind_name(to), size));
      Data contents = pattern(size, size);
      const Allocation source(from, contents);
      const Allocation buffer(to, Data(size + 1));
      Ending sent;
      must(session.send_tagged({1, source.bytes()}, {sent.callback()}));
      EXPECT_THAT(server->worker.receive_and_wait({1}, buffer.bytes(), after(patience)),
                  Succeeds());
      EXPECT_THAT(wait(sent), Succeeds());
      contents.emplace_back();
      EXPECT_TRUE(same(buffer.read(), contents));
    }
  }
}

}  // namespace
}  // namespace railyard::test
