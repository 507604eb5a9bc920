// The SA's datagrams, and the record that rdma_cm gets.

#include "path_cache/mad.hpp"

#include "ib_pmd/cached_path.hpp"
#include "path_cache/report.hpp"
#include "path_cache/sa_bytes.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace path_cache;

const Buffer table_request = ask_for_paths(7, host_gid(0), {}, 127);
const PathRecord unusual_path{.sgid = host_gid(0),
                              .dgid = host_gid(5),
                              .flow_label = 0xabcde,
                              .slid = 0x0102,
                              .dlid = 0xbfff,
                              .pkey = 0x8010,
                              .qos_class = 0x123,
                              .mtu = 4096,
                              .sl = 9,
                              .rate = 16,
                              .lifetime = 20,
                              .hop_limit = 64,
                              .traffic_class = 106,
                              .preference = 2};

auto read_table(Bytes mad) { return read_paths(mad, host_gid(0), {}); }

Buffer table_with(std::size_t offset, std::size_t size, std::uint64_t value) {
  Buffer mad = table_answer(table_request, paths_to_hosts(1, 2, 3));
  put_big(mad, offset, size, value);
  return mad;
}

TEST(Gid, IsWrittenAsAnIpv6Address) {
  EXPECT_EQ(host_gid(1).to_string(), "fe80::2:c903:0:3");
  EXPECT_EQ(must(Gid::parse(" FE80:0000:0000:0000:0002:C903:0000:0003\n")), host_gid(1));
  for (const std::string_view text : {"", "10.0.0.1", "0x0002c90300000003", "fe80::1%ib0"}) {
    EXPECT_THAT(Gid::parse(text), FailsWith(Errc::bad_config, "not a GID"));
  }
}

TEST(SaMad, AsksForReversiblePathsBySourceAndPerhapsDestination) {
  EXPECT_EQ(get_big(table_request, 0, 4), 0x01030212);
  EXPECT_EQ(get_big(table_request, 16, 2), 0x35);
  EXPECT_EQ(get_big(table_request, 48, 8), 0x1808);
  EXPECT_EQ(load<Gid>(&table_request[sa_data + 24]), host_gid(0));
  EXPECT_EQ(get_big(table_request, sa_data + 49, 1), 0xff);
  const Buffer single = ask_for_paths(8, host_gid(0), host_gid(3), 4);
  EXPECT_EQ(get_big(single, 48, 8), 0x180c);
  EXPECT_EQ(load<Gid>(&single[sa_data + 8]), host_gid(3));
  EXPECT_EQ(get_big(single, sa_data + 49, 1), 0x84);
}

TEST(SaMad, ReadsEveryFieldAtTheStatedOffset) {
  const std::vector paths{unusual_path, paths_to_hosts(1, 2).front(), unusual_path};
  for (const std::size_t stride : {64U, 72U, 200U}) {
    EXPECT_EQ(must(read_table(table_answer(table_request, paths, stride))), paths) << stride;
  }
}

TEST(SaMad, ATableCutInsideARecordIsAFailure) {
  const Buffer whole = table_answer(table_request, paths_to_hosts(1, 3));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    const bool between_records = size > sa_data && (size - sa_data) % 64 == 0;
    EXPECT_EQ(read_table(Bytes(whole).first(size)).has_value(), between_records) << size;
  }
}

TEST(SaMad, NamesWhatIsWrongWithATable) {
  const std::size_t third = sa_data + 128;
  const std::vector<std::pair<Buffer, const char*>> cases = {
      {table_with(3, 1, 0x81), "not the kind"},
      {table_with(16, 2, 0x11), "not the kind"},
      {table_with(44, 2, 0), "have 0 bytes"},
      {table_with(44, 2, 6), "have 48 bytes"},
      {table_with(44, 2, 9), "cut short after 2"},
      {table_with(third + 39, 1, 0x77), "record 3"},
      {table_with(third + 40, 2, 0), "record 3"},
      {table_with(third + 42, 2, 0xc000), "record 3"},
      {table_with(third + 50, 2, 0x8000), "record 3"},
      {table_with(third + 54, 1, 0x86), "record 3"},
      {table_answer(table_request, {}), "empty"}};
  for (const auto& [mad, complaint] : cases) {
    EXPECT_THAT(read_table(mad), FailsWith(Errc::protocol, complaint));
  }
  EXPECT_THAT(read_table(table_with(4, 2, 0x0001)), FailsWith(Errc::in_use, "busy"));
  EXPECT_THAT(read_table(table_with(4, 2, 0x0700)), FailsWith(Errc::rejected, "0x0700"));
  EXPECT_THAT(read_paths(table_with(4, 2, 0), host_gid(0), host_gid(2)),
              FailsWith(Errc::protocol, "another port"));
}

TEST(SaMad, LeavesOutAPathThatIsNotReversible) {
  EXPECT_EQ(must(read_table(table_with(sa_data + 49, 1, 0))).size(), 2);
}

TEST(SaMad, AnUnknownDestinationHasNoPaths) {
  for (const Buffer& mad : {table_answer(table_request, {}), answer_to(table_request, 200, 0x0300),
                            answer_to(table_request, 200, 0x0500)}) {
    EXPECT_THAT(must(read_paths(mad, host_gid(0), host_gid(2))), testing::IsEmpty());
  }
}

TEST(SaMad, AcknowledgesEveryReportAndReadsOnlyItsOwnTraps) {
  const Buffer report = report_of(65, host_gid(4));
  EXPECT_EQ(read_notice(report).value().trap, Trap::out_of_service);
  EXPECT_EQ(read_notice(report).value().gid, host_gid(4));
  EXPECT_FALSE(read_notice(report_of(66, host_gid(4))));
  const Buffer answer = acknowledge_report(report_of(66, host_gid(4))).value();
  EXPECT_EQ(get_big(answer, 3, 1), 0x86);
  EXPECT_EQ(get_big(answer, 8, 8), get_big(report, 8, 8));
  EXPECT_FALSE(acknowledge_report(table_request));
}

TEST(CachedPath, GivesRdmaCmTheRecordAsTheSaSentIt) {
  const ibv_path_data data = ib::path_data_of(unusual_path);
  const Bytes bytes = bytes_of(data);
  ASSERT_EQ(bytes.size(), 72);
  EXPECT_EQ(load<std::uint32_t>(bytes.data()), 0x2b);
  EXPECT_EQ(load<std::uint32_t>(&bytes[4]), 0);
  const Buffer sent = table_answer(table_request, {&unusual_path, 1});
  EXPECT_TRUE(std::ranges::equal(bytes.subspan(8), Bytes(sent).subspan(sa_data)));
}

TEST(PathCacheReport, CrossesTheControlSocketWholeOrNotAtAll) {
  PathCacheReport report{.lookup = PathLookup::random, .paths_per_dest = 5};
  report.ports.push_back({.device = "mlx5_0:1", .gid = host_gid(0), .paths = {unusual_path}});
  const Buffer bytes = encode_report(report);
  EXPECT_EQ(must(decode_report(bytes)).ports.at(0).paths, report.ports[0].paths);
  EXPECT_THAT(decode_report(Bytes(bytes).first(bytes.size() - 1)), FailsWith(Errc::protocol));
  EXPECT_THAT(decode_report({}), FailsWith(Errc::protocol));
}

}  // namespace
}  // namespace railyard::test
