// How `railyard doctor` judges a matrix, and lays out its report.

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/judge.hpp"
#include "doctor/report.hpp"
#include "support/expect.hpp"

namespace railyard::doctor {
namespace {

using namespace std::chrono_literals;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Le;
using testing::Not;
using testing::SizeIs;

/// `cells` has a letter for each pair, row by row. A NID that begins with `!` is down.
Matrix matrix_of(const std::vector<std::string>& ours, const std::vector<std::string>& theirs,
                 std::string_view cells) {
  constexpr std::string_view letters = "o.ndxms";  // in the order of PairState
  const auto end_of = [](const std::string& nid) {
    return RailEnd{nid.substr(nid.starts_with('!') ? 1 : 0), !nid.starts_with('!')};
  };
  Matrix matrix{.address = "far", .name = "p"};
  std::ranges::transform(ours, std::back_inserter(matrix.local_rails), end_of);
  std::ranges::transform(theirs, std::back_inserter(matrix.peer_rails), end_of);
  for (std::size_t index = 0; index < cells.size(); ++index) {
    matrix.pairs.push_back({index / theirs.size(), index % theirs.size(),
                            static_cast<PairState>(letters.find(cells[index])), 12us});
  }
  return matrix;
}

std::vector<std::string> complaints_of(const Matrix& matrix) {
  std::vector<std::string> lines;
  for (const Finding& finding : judge(matrix)) {
    if (finding.verdict >= Verdict::warning) {
      lines.push_back(fmt::format("{} {}: {}; {}", finding.verdict == Verdict::failure ? 'F' : 'W',
                                  join(finding.subjects), finding.summary, finding.fix));
    }
  }
  return lines;
}

testing::Matcher<std::string> says(const char* start, const char* later = "") {
  return testing::AllOf(testing::StartsWith(start), HasSubstr(later));
}

TEST(Peer, AnotherHostsSharedMemoryIsNoFault) {
  EXPECT_THAT(complaints_of(matrix_of({"0@shm", "a@tcp"}, {"0@shm", "x@tcp"}, "n..o")), SizeIs(0));
}

TEST(Peer, APairFailsOnlyIfARailIsLeftWithoutAPartner) {
  EXPECT_THAT(complaints_of(matrix_of({"a@o2ib", "b@o2ib"}, {"x@o2ib", "y@o2ib"}, "oxxo")),
              ElementsAre(says("W a@o2ib to y@o2ib, b@o2ib to x@o2ib", "different nets")));
  EXPECT_THAT(complaints_of(matrix_of({"a@efa", "b@efa"}, {"x@efa", "y@efa"}, "oxox")),
              ElementsAre(says("F to y@efa: no answer", "security group")));
}

TEST(Peer, TheDriversReasonAndRemedyAreKept) {
  Matrix matrix = matrix_of({"a@o2ib"}, {"x@o2ib"}, "x");
  matrix.pairs[0].error = Error(Errc::no_memory, "cannot connect to far: x@o2ib: low; raise it");
  EXPECT_THAT(complaints_of(matrix), ElementsAre("F a@o2ib to x@o2ib: low; raise it"));
}

TEST(Peer, AStallIsBlamedOnTheWorkerTooOnlyIfNoPairAnswers) {
  EXPECT_THAT(complaints_of(matrix_of({"a@tcp"}, {"x@tcp"}, "m")),
              ElementsAre(says("F a@tcp to x@tcp", "not being polled")));
  EXPECT_THAT(complaints_of(matrix_of({"a@tcp"}, {"x@tcp", "y@tcp"}, "mo")),
              ElementsAre(testing::AllOf(says("F to x@tcp", "MTU"), Not(HasSubstr("polled")))));
}

TEST(Peer, ARailThatIsDownFailsOnlyIfItsNetHasNoOther) {
  EXPECT_THAT(complaints_of(matrix_of({"a@o2ib"}, {"x@o2ib", "!y@o2ib"}, "od")),
              ElementsAre(says("W y@o2ib: down at the peer")));
  EXPECT_THAT(complaints_of(matrix_of({"!a@o2ib", "b@tcp"}, {"x@o2ib", "y@tcp"}, "d..o")),
              ElementsAre(says("F a@o2ib: down here")));
}

TEST(Peer, NetsThatDoNotMeet) {
  EXPECT_THAT(complaints_of(matrix_of({"a@o2ib", "b@tcp"}, {"x@o2ib1", "y@tcp"}, "...o")),
              ElementsAre(says("W o2ib: the peer has no"), says("W o2ib1: only the peer")));
  EXPECT_THAT(complaints_of(matrix_of({"a@o2ib"}, {"x@o2ib"}, "n")),
              ElementsAre(says("F o2ib: both have", "RoCE version")));
  EXPECT_THAT(complaints_of(matrix_of({"0@shm"}, {"0@shm"}, "n")),
              ElementsAre(says("F : no rail")));
}

TEST(Report, ALargeMatrixFitsEightyColumnsAndLosesNoCell) {
  std::vector<std::string> nids;
  for (unsigned rail = 100; rail < 132; ++rail) {
    nids.push_back(fmt::format("123.104.{}.79@efa", rail));
  }
  const Matrix matrix = matrix_of(nids, nids, std::string(992, 'o') + std::string(32, 'x'));
  const std::vector<std::string> lines = to_lines({judge(matrix), matrix}, false);
  EXPECT_THAT(lines, Each(SizeIs(Le(80))));
  EXPECT_THAT(lines, Contains(HasSubstr("#32 123.104.131.79@efa")));
  const std::string text = join(lines, " ");
  EXPECT_EQ(std::ranges::count(split(text, ' '), "us"), 992);
}

TEST(Report, ACommandIsNeverBrokenAndForeignTextStaysText) {
  const std::string command = "`sudo ip link set eth2 mtu 4200`";
  const Finding finding{
      Verdict::failure, "\x1b[2J", std::string(60, 'x') + " " + command, {"a\nb"}};
  const std::vector<std::string> lines = to_lines({{finding}, {}}, false);
  EXPECT_THAT(lines, Contains(testing::EndsWith(command)));
  EXPECT_EQ(join(lines).find_first_of("\x1b\n"), std::string::npos);
}

}  // namespace
}  // namespace railyard::doctor
