#include "base/units.hpp"

#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

TEST(Units, ReadsSizesAsPeopleWriteThem) {
  EXPECT_EQ(must(parse_size("0")), 0);
  EXPECT_EQ(must(parse_size("512B")), 512);
  for (const char* text : {"4K", "4k", "4KiB", "4 kB", " 4096 "}) {
    EXPECT_EQ(must(parse_size(text)), 4096) << text;
  }
  EXPECT_EQ(must(parse_size("1.5M")), 1536 * kib);
}

TEST(Units, RefusesWhatIsNotASize) {
  for (const char* text : {"", "K", "-1", "1.5", "4X", "1e3", "nan", "inf", "99999999999T"}) {
    EXPECT_THAT(parse_size(text), FailsWith(Errc::bad_config, "is not a size")) << text;
  }
}

TEST(Units, DurationsNeedAUnitUnlessZero) {
  EXPECT_EQ(must(parse_duration("10ms")), 10ms);
  EXPECT_EQ(must(parse_duration("1.5 S")), 1500ms);
  EXPECT_EQ(must(parse_duration("0")), 0s);
  for (const char* text : {"10", "-1s", "s", "9999999999h"}) {
    EXPECT_THAT(parse_duration(text), FailsWith(Errc::bad_config, "give it a unit")) << text;
  }
}

TEST(Units, NumbersStayInRange) {
  EXPECT_EQ(must(parse_number("0xffff", 0, 65535)), 65535);
  for (const char* text : {"", "0", "8", "3x", "-1", "18446744073709551617"}) {
    EXPECT_THAT(parse_number(text, 1, 7), FailsWith(Errc::bad_config, "from 1 to 7")) << text;
  }
}

TEST(Units, FormatsWithTheLargestUnit) {
  EXPECT_EQ(format_size(0), "0 B");
  EXPECT_EQ(format_size(1536 * kib), "1.5 MiB");
  EXPECT_EQ(format_duration(90s), "90 s");
  EXPECT_EQ(format_duration(250us), "250 us");
}

}  // namespace
}  // namespace railyard::test
